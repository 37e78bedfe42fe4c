"""The `evaluate` command: scores a saved policy or a controller."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from exarl_lite import storage
from exarl_lite.config.settings import Settings
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.control.batched import controlled
from exarl_lite.envs.opening import batch_envs
from exarl_lite.errors import RunError
from exarl_lite.run.output.scores import (
    comparison_lines,
    figures,
    info_of,
    measure_lines,
    measures_of,
    number,
)
from exarl_lite.tools.paired_episodes import OF_THE_RUN, Baseline, PairedEpisodes
from exarl_lite.tools.recording import RecordingEnvs, save_recording
from exarl_lite.tools.stopping import StopHandler, stoppable
from exarl_lite.tools.trained import Trained, check_flags, open_envs, open_trained
from exarl_lite.tools.video import video_writer
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.coordination.candidates import FinalEpisodes
from exarl_lite.workflows.stepping import Episodes, crashes_of, returns_of

_SHARE_FOR_SAVING = 0.01  # of the time between episodes
_COMPARISON_KEYS = ("baseline_return", "baseline_difference", "baseline_difference_interval")


class Files(NamedTuple):
    """What `evaluate` is to write, by flag."""

    output: Path | None = None
    record: Path | None = None
    video: Path | None = None


class Scores(NamedTuple):
    episodes: list[Episode]
    lines: list[str]
    failure: BaseException | None  # the caller raises it after printing the lines


class _Evaluation:
    """Plays the episodes, and keeps the files up to date."""

    def __init__(
        self,
        stop: StopHandler,
        env: EnvAdapter,
        settings: Settings,
        trained: Trained | None,  # None for a controller
        baseline: Baseline,
        files: Files,
        add_frame: Callable[[], None] | None,
    ) -> None:
        self._stop, self._env, self._settings = stop, env, settings
        self._files, self._add_frame, self._next_save = files, add_frame, 0.0
        envs = batch_envs([env])
        self._sides: list[Any] = [
            RecordingEnvs(envs, env) if files.record else envs for _ in range(2)
        ]
        own, others = (controlled(x, env.control) for x in self._sides)
        self.envs: BatchedEnv = own if trained is None else trained.under_control(self._sides[0])
        self.paired = PairedEpisodes(
            stop, self.envs, baseline, others, self._film, self._save_now_and_then
        )

    def _film(self, turn: Episodes) -> None:
        if self._add_frame is not None and not self._env.crash:
            self._add_frame()
        if 0 in turn.finished:
            self._add_frame = None

    def _save_now_and_then(self) -> None:
        """Saves between episodes, because a kill leaves no time to save."""
        if (began := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = began + (time.monotonic() - began) / _SHARE_FOR_SAVING

    def save(self) -> None:
        (own, others), files = self.paired.episodes(), self._files
        if files.record is not None and own:
            arrays = (x.arrays(len(y)) for x, y in zip(self._sides, (own, others), strict=True))
            save_recording(files.record, self._env, self._settings, *arrays)
        if files.output is not None and (own or self._stop.failure is None):
            storage.write_report(files.output, _as_json(own, others, self._env.meter.steps))


def evaluate(
    path: Path | None,
    episodes: int,
    overrides: Mapping[str, Any],
    files: Files = Files(),  # noqa: B008
    controller: str | None = None,
    baseline: str | None = OF_THE_RUN,
) -> Scores:
    """Scores the policy of the run at `path`, or else `controller`."""
    check_flags("evaluate", overrides, "episodes", "controller", "baseline", *Files._fields)
    if controller is None:
        assert path is not None
        trained = open_trained(path, overrides)
        source, network, config = trained.source, trained.network, trained.config
    else:
        trained, source, network, config = None, open_envs(path, overrides), None, {}
    if files.output is not None:
        storage.check_report_path(files.output, "returns")
    if files.record is not None:
        storage.prepare_output_path(files.record)

    seeds, rendering = source.seeds(episodes), {"render_mode": "rgb_array"} if files.video else {}
    user = None if controller is None else Controller(controller, "controller")
    other = Baseline(baseline, config)
    with stoppable() as (stop, stack):
        with stop.caught():
            (env,) = stack.enter_context(source.envs(1, network, **rendering))
        if stop.failure is not None:
            raise stop.failure
        video = video_writer(files.video, env) if files.video else contextlib.nullcontext()
        with video as add_frame:
            playing = _Evaluation(stop, env, source.settings, trained, other, files, add_frame)
            paired = playing.paired
            with stop.caught(playing.save):
                if trained is not None:
                    paired.play(trained.as_deployed(seeds[0]), seeds)
                elif user is not None:
                    paired.play(user.on(playing.envs), seeds)
            if stop.failure is not None and not source.meter.steps:
                raise stop.failure
            playing.save()
        was_stopped = stop.failure is not None  # a failure to close the env comes later
    (own, others), failure = paired.episodes(), stop.failure
    label = "policy" if user is None else "controller"
    sampled = bool(network and network.samples)
    lines = list(_lines(own, others, label, source.settings.limit_share, sampled=sampled))
    if len(own) < episodes:
        which = "Only these" if own else "There is no score: no"
        cause = "it was stopped" if was_stopped else "step_budget was spent"
        lines.append(f"{which} episodes ended before {cause}.")
    if 0 < crashes_of(own) == len(own) and not source.settings.env_restarts:
        failure = failure or RunError("every episode crashed the env.")
    return Scores(own, [*lines, f"Spent {source.meter.steps:,} simulator steps."], failure)


def _lines(
    own: list[Episode], others: list[Episode], label: str, limit_share: float, *, sampled: bool
) -> Iterator[str]:
    if returns := returns_of(own):
        yield (
            f"Mean return {fmean(returns):.6g} +- {pstdev(returns):.3g} (standard deviation) "
            f"over {len(returns)} episodes; min {min(returns):.6g}, max {max(returns):.6g}"
        )
        way = " Its actions were sampled." * sampled
        yield (
            f"Mean length {fmean(x.length for x in own):.4g}; "
            f"{sum(x.terminated for x in own)} terminated.{way}"
        )
    if crashes := [x.crash for x in own if x.crash is not None]:
        yield f"{len(crashes)} of {len(returns)} episodes crashed the env. The first:"
        yield f"  {crashes[0]}"
    for key, values in info_of(own).items():
        mean, last, least, most = (f"{values[x]:.4g}" for x in ("mean", "last", "min", "max"))
        yield f"  {key}: mean {mean} over all steps, {last} at an episode's end; {least} to {most}"
    if others:
        compared = _compared(own, others) | {"limit_share": limit_share}
        if (count := len(others)) < len(returns):
            score = number(compared["eval_return"])
            yield f"The baseline played only the first {count}, where the mean is {score}."
        yield from comparison_lines(compared, label)
    measures = measures_of(own, "eval_") | measures_of(others, "baseline_")
    yield from measure_lines(measures | {"limit_share": limit_share}, label)


def _compared(own: Sequence[Episode], others: Sequence[Episode]) -> dict[str, Any]:
    return figures(FinalEpisodes(own[: len(others)], others))


def _as_json(own: Sequence[Episode], others: Sequence[Episode], spent: int) -> dict[str, Any]:
    def by_episode(episodes: Sequence[Episode]) -> dict[str, Any]:
        return {
            "returns": returns_of(episodes),
            "lengths": [x.length for x in episodes],
            "terminated": [x.terminated for x in episodes],
            "crashed": [x.crash is not None for x in episodes],
            "info": info_of(episodes),
            **measures_of(episodes),
        }

    content = by_episode(own) | {"simulator_steps": spent}
    if others:
        compared = _compared(own, others)
        content["baseline"] = by_episode(others)
        content |= {key: compared[key] for key in _COMPARISON_KEYS}
    return content
