"""The `evaluate` command: a saved policy or a controller on its env, for a score."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from exarl_lite import storage
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.opening import together
from exarl_lite.errors import RunError
from exarl_lite.run.output.scores import info_of
from exarl_lite.tools.recording import RecordingEnvs
from exarl_lite.tools.trained import open_envs, open_trained
from exarl_lite.tools.video import filming
from exarl_lite.workflows.players import Controller
from exarl_lite.workflows.stepping import Episodes, crashes_of, returns_of


class Files(NamedTuple):
    """What `evaluate` is to write, by flag."""

    output: Path | None = None
    record: Path | None = None
    video: Path | None = None


class Scores(NamedTuple):
    episodes: list[Episode]
    spent: int  # simulator steps
    sampled: bool
    cut_short: str | None  # why there are fewer episodes than were asked for
    failure: BaseException | None  # to raise, once the rest has been told

    def lines(self) -> Iterator[str]:
        if returns := returns_of(self.episodes):
            yield (
                f"Mean return {fmean(returns):.6g} +- {pstdev(returns):.3g} (standard deviation) "
                f"over {len(returns)} episodes; min {min(returns):.6g}, max {max(returns):.6g}"
            )
            way = " Its actions were sampled." * self.sampled
            yield (
                f"Mean length {fmean(x.length for x in self.episodes):.4g}; "
                f"{sum(x.terminated for x in self.episodes)} terminated.{way}"
            )
        if crashes := [x.crash for x in self.episodes if x.crash is not None]:
            yield f"{len(crashes)} of {len(returns)} episodes crashed the env. The first:"
            yield f"  {crashes[0]}"
        for key, figures in info_of(self.episodes).items():
            yield f"  {key}: {figures['mean']:.4g} over steps, {figures['last']:.4g} at the end"
        if self.cut_short:
            which = "Only these" if returns else "There is no score: no"
            yield f"{which} episodes ended before {self.cut_short}."
        yield f"Spent {self.spent:,} simulator steps."


def evaluate(
    path: Path | None,
    episodes: int,
    overrides: Mapping[str, Any],
    files: Files = Files(),  # noqa: B008
    controller: str | None = None,
) -> Scores:
    """Of a run's policy, or of a `controller` on that run's env or on any."""
    own_flags = ("episodes", "controller", *Files._fields)
    if controller is None:
        assert path is not None
        trained = open_trained(path, overrides, "evaluate", own_flags)
        source, network = trained.source, trained.network
    else:
        source, network = open_envs(path, overrides, "evaluate", own_flags), None
    if files.output is not None:
        storage.check_report_place(files.output, "returns")
    if files.record is not None:
        storage.prepare_new(files.record)

    seeds, rendering = source.seeds(episodes), {"render_mode": "rgb_array"} if files.video else {}
    user = None if controller is None else Controller(controller, "controller")
    with source.envs(1, network, **rendering) as (env,), contextlib.ExitStack() as stack:
        envs: Any = RecordingEnvs(together([env]), env) if files.record else together([env])
        player = trained.playing(trained.network, seeds[0]) if user is None else user.on(envs)
        add_frame = files.video and stack.enter_context(filming(files.video, env))

        def watch() -> None:
            if add_frame and not filmed and not env.crash:
                add_frame()
            filmed.extend(play.finished.keys() & {0} if not filmed else ())

        filmed: list[int] = []
        play = Episodes(player, envs, seeds, one_at_a_time=True, watch=watch)
        cut_short, failure = None, None
        try:
            cut_short = None if play.play().done else "step_budget was spent"
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if not play.finished:
                raise
            cut_short, failure = "it was stopped", error
    scores = Scores(
        play.in_order(), source.meter.steps, bool(network and network.samples), cut_short, failure
    )
    if files.record is not None and scores.episodes:
        envs.save(files.record, len(scores.episodes))
    if files.output is not None:
        storage.write_report(files.output, _as_json(scores))
    if 0 < crashes_of(scores.episodes) == len(scores.episodes) and not source.settings.env_restarts:
        scores = scores._replace(failure=failure or RunError("every episode crashed the env."))
    return scores


def _as_json(scores: Scores) -> dict[str, Any]:
    episodes = scores.episodes
    return {
        "returns": returns_of(episodes),
        "lengths": [x.length for x in episodes],
        "terminated": [x.terminated for x in episodes],
        "crashed": [x.crash is not None for x in episodes],
        "info": info_of(episodes),
        "simulator_steps": scores.spent,
    }
