"""The closing lines that say what a run's result means, and what to try next."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from exarl_lite import intervals
from exarl_lite.agents.rules import target_notices
from exarl_lite.agents.settings import agent_settings
from exarl_lite.config.settings import STOP_RULES, Settings
from exarl_lite.console import program
from exarl_lite.errors import UsageError
from exarl_lite.paths import for_display
from exarl_lite.run.output import folder
from exarl_lite.run.output.logs import read_columns
from exarl_lite.run.output.scores import broken_limits, loses_to_baseline, number
from exarl_lite.workflows.coordination.counters import Counters

_FEWEST_FOR_A_TREND, _MOST_RECENT = 10, 50  # episodes
_MUCH_SHORTER = 0.75


def on_the_ending(
    s: Settings, counters: Counters, reason: str, *, was_over: bool, replays: bool
) -> Iterator[str]:
    if was_over and reason in STOP_RULES:
        yield f"The run had reached its {reason} already. To go on, give resume a higher one."
    elif not counters.updates and s.learns:
        yield (
            f"The run ended after {counters.env_steps:,} env steps, before learning began, so its "
            f"policy is {'unchanged' if s.warm_start else 'untrained'}. Run for longer."
        )
    elif replays and s.training_steps is None:  # with total_steps, it was said at the start
        yield from target_notices(agent_settings(s), counters.updates)


def on_the_score(s: Settings, summary: Mapping[str, Any]) -> Iterator[str]:
    if not s.learns:
        return
    has_score, has_baseline = (summary[f"{x}_return"] is not None for x in ("eval", "baseline"))
    if summary["eval_from_earlier_start"]:
        yield (
            "That score is from before this resume, as step_budget leaves no room for another. "
            "It does not show changes that the plant has had since."
        )
    if summary["policy_imitates"]:
        yield "The saved policy only imitates: no policy that learned from rewards has beaten it."
    if s.step_budget and s.eval_episodes and not has_score:
        yield (
            f"There is no score: no whole episode fits in what eval_share ({s.eval_share:g}) "
            "leaves for evaluation. Raise that or step_budget, or set eval_max_steps."
        )
    elif has_score and s.baseline is not None and not has_baseline:
        yield (
            "There is no comparison with this baseline, as eval_share leaves no room for an "
            "episode of it. `evaluate` compares them, in steps beyond the budget."
        )
    elif has_baseline:
        yield from on_the_baseline(s, summary)
    if broken := broken_limits(summary):
        yield (
            f"No policy was found that keeps the limit on {' and on '.join(broken)}. Do not deploy "
            "this one. Train for longer, or check that any controller can keep that limit."
        )
    if has_score:
        run = shlex.quote(str(for_display(Path(summary["run_dir"]))))
        yield (
            "That score is of the simulator as it is. To see how the policy copes when the plant "
            f"differs: {program()} robustness {run}"
        )
    with contextlib.suppress(UsageError):
        path = Path(summary["run_dir"], folder.EPISODES)
        steps, returns, lengths = read_columns(path, "env_steps", "return", "length").tolist()
        yield from on_shorter_episodes(returns, lengths)
        are_alike = max(lengths, default=0) <= s.evaluation_cap and not summary["eval_horizon"]
        if s.eval_actions == "greedy" and summary["eval_each"] and are_alike:
            greedy = [episode["return"] for episode in summary["eval_each"]]
            yield from on_sampling(_sampled_returns(s, summary, steps, returns), greedy)


def _sampled_returns(
    s: Settings, summary: Mapping[str, Any], steps: Sequence[float], returns: Sequence[float]
) -> list[float]:
    """The training returns that show how the saved policy does when it samples its actions.

    The list is empty if sampling would not beat the baseline either.
    """
    pairs = zip(steps, returns, strict=True)
    own = [x for at, x in pairs if 2 * s.driven_steps < at <= summary["policy_env_steps"]]
    baseline = summary["baseline_return"]
    loses = own and baseline is not None and fmean(own[-_FEWEST_FOR_A_TREND:]) <= baseline
    return [] if loses or summary["policy_imitates"] else own


def on_the_baseline(s: Settings, summary: Mapping[str, Any]) -> Iterator[str]:
    name = "teacher" if s.has_teacher_as_baseline or s.baseline == s.teacher else "baseline"
    bounds = summary["baseline_difference_interval"]
    is_level = summary["eval_crashes"] == summary["baseline_crashes"]
    is_level &= not broken_limits(summary, "baseline")
    if loses_to_baseline(summary):
        limit = "step_budget" if s.step_budget else "total_steps"
        ways = [f"more steps (resume with a higher {limit})"]
        if not s.is_taught:
            ways.append("a new run that starts from the baseline (give it as teacher)")
        if s.model_type == "MLP":
            ways.append("a model with memory (--model_type LSTM), if a reading hides the state")
        yield f"The saved policy does not beat the {name}. Keep the {name}."
        yield f"What may help: {'; '.join(ways)}."
    elif is_level and (not bounds or bounds[0] <= 0):
        yield f"The saved policy does not clearly beat the {name}. Its lead may be chance."


def on_sampling(training: Sequence[float], greedy: Sequence[float]) -> Iterator[str]:
    """Both are returns. Those of `training` end where the policy was saved."""
    recent = training[-max(_FEWEST_FOR_A_TREND, min(_MOST_RECENT, len(training) // 4)) :]
    if len(recent) >= _FEWEST_FOR_A_TREND and intervals.is_clearly_above(recent, greedy):
        yield (
            f"Greedy play scores clearly less than {len(recent)} episodes of training before it, "
            f"which sample their actions and average {number(fmean(recent))}. Try --eval_actions "
            "auto or sample; resume takes it too."
        )


def on_shorter_episodes(returns: Sequence[float], lengths: Sequence[float]) -> Iterator[str]:
    if len(returns) < _FEWEST_FOR_A_TREND:
        return
    count = max(_FEWEST_FOR_A_TREND // 2, min(_MOST_RECENT, len(returns) // 10))
    (before, after), (long, short) = (
        (fmean(x[:count]), fmean(x[-count:])) for x in (returns, lengths)
    )
    by_length = (short - long) * before / long
    if short < _MUCH_SHORTER * long and 0 < after - before < 2 * by_length:
        yield (
            f"Returns rose from {number(before)} to {number(after)} mainly because episodes got "
            f"shorter, from {number(long)} steps to {number(short)}. If an early end is a failure, "
            "the agent is learning to fail: make that cost more than going on."
        )
