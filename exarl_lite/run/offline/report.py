"""What a run from logs alone tells its user, in sentences and in a picture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite.agents.offline.excitation import Excitation, shortcomings
from exarl_lite.agents.offline.simulation import Played
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.names import numbered, reading_names
from exarl_lite.run.offline import estimate
from exarl_lite.run.output import folder
from exarl_lite.run.output.scores import counted, number

_MOST_READINGS, _MOST_ACTIONS, _MOST_STEPS = 5, 3, 300
_REASONS = {
    estimate.POOR_MODEL: (
        "The model has not learned all that the log shows of the actions' effects. A longer log "
        "may help, or a higher memory_length, model_dense or updates_per_step."
    ),
    estimate.MEMBERS_DISAGREE: (
        "The policy that was trained in the model goes where the model's members disagree, so the "
        "log does not show what it would do on the plant. A log with a larger dither may help."
    ),
    estimate.MORE_ENDS: (
        "The policy that was trained in the model ends more episodes early than the logged "
        "controller. If those are trips, make their reward cost more than going on."
    ),
    estimate.MORE_VIOLATIONS: (
        "The policy that was trained in the model breaks the limits more often than the logged "
        "controller."
    ),
}


def estimate_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    steps = counted(summary["log_episode_length"], "step")
    yield f"The log's own return is {number(summary['log_return'])}, for an episode of {steps}."
    if summary["estimated_return"] is None:
        return
    value = _with_spread(summary, "estimated_return")
    yield f"The saved policy's return is estimated at {value}. It has never run on the plant."
    if _has_clear_gain(summary):
        gain = _with_spread(summary, "estimated_gain")
        yield f"Its estimated gain over the logged controller is {gain}."
    for name, share in summary["estimated_violations"].items():
        yield (
            f"It is estimated to break the limit on {name} in {share:.2%} of its steps "
            f"(the log: {summary['log_violations'][name]:.2%})."
        )


def hints(summary: Mapping[str, Any], excitation: Sequence[Excitation]) -> Iterator[str]:
    if summary["estimated_return"] is None:
        yield (
            "Training is not complete, so there is no estimate. The saved policy is unfinished, "
            "unless it is from an earlier start that was complete."
        )
        return
    yield from shortcomings(excitation)
    if (reason := summary["no_gain_reason"]) in _REASONS:
        yield _REASONS[reason]
    elif summary["estimated_gain"] is not None and not _has_clear_gain(summary):
        yield (
            f"The policy that was trained in the model has an estimated gain of "
            f"{_with_spread(summary, 'estimated_gain')}, so its return is not clearly better than "
            "the logged controller's. A longer log, or one with a larger dither, may help."
        )
    if summary["policy_imitates"]:
        yield "No gain is claimed. The saved policy only copies your controller, so keep that."
    if broken := limits_at_risk(summary):
        yield f"It is estimated to break the limit on {' and on '.join(broken)}. Do not deploy it."
    elif is_worth_trying(summary):
        yield (
            "The estimate holds only if the log has every signal that the controller used. Try the "
            "policy under watch, and hand back to your controller when policy.unfamiliar is true."
        )


def limits_at_risk(summary: Mapping[str, Any]) -> list[str]:
    return [x for x, y in summary["estimated_violations"].items() if y > summary["limit_share"]]


def is_worth_trying(summary: Mapping[str, Any]) -> bool:
    is_trained = summary["estimated_return"] is not None and not summary["policy_imitates"]
    return is_trained and not limits_at_risk(summary)


def _has_clear_gain(summary: Mapping[str, Any]) -> bool:
    gain, spread = summary["estimated_gain"], summary["estimated_gain_spread"]
    return not summary["policy_imitates"] and gain > spread


def _with_spread(summary: Mapping[str, Any], key: str) -> str:
    spread = summary[f"{key}_spread"]
    return f"{number(summary[key])} +- {number(float(f'{spread:.2g}'))}"


def plot(run_dir: Path, s: Settings, env: EnvDescription, log: Played, played: Played) -> None:
    from exarl_lite.run.output.figures import new_figure, save_figure  # slow to import

    readings = reading_names(env.own_parts, env.names)
    actions = list(env.names.action or numbered("action", log.actions.shape[-1]))
    shown = [("readings", *x) for x in enumerate(readings[:_MOST_READINGS])]
    shown += [("actions", *x) for x in enumerate(actions[:_MOST_ACTIONS])]
    figure, *panels = new_figure("step", *(name for _, _, name in shown))
    for axes, (kind, entry, name) in zip(panels, shown, strict=True):
        real, own = (getattr(x, kind)[:, :_MOST_STEPS, entry] for x in (log, played))
        axes.plot(real[0], color="C0", label="the log")
        axes.plot(np.median(own, axis=0), color="C1", label="the policy, estimated")
        band = np.arange(own.shape[1]), own.min(axis=0), own.max(axis=0)
        axes.fill_between(*band, color="C1", alpha=0.25, linewidth=0, label="range of the models")
        for value in s.limits.get(name, {}).values():
            axes.axhline(value, color="C3", linestyle="--", label="limit")
    heading = (
        "The log's first episode, and an estimate of the saved policy under the same disturbances"
    )
    save_figure(figure, heading, run_dir / folder.ESTIMATE_PLOT, 4)
