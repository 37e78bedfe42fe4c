"""The `evaluate` command: scores a saved policy or a controller."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from exarl_lite import storage
from exarl_lite.config.values import THE_TEACHER
from exarl_lite.console import tell
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.opening import batch_envs
from exarl_lite.envs.restarts import cause_of
from exarl_lite.errors import RunError, UsageError
from exarl_lite.run.output.scores import comparison_lines, figures, info_of, number
from exarl_lite.seeding import global_generators_restored
from exarl_lite.tools.recording import RecordingEnvs
from exarl_lite.tools.stopping import StopHandler, stoppable
from exarl_lite.tools.trained import check_flags, open_envs, open_trained
from exarl_lite.tools.video import video_writer
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.coordination.candidates import FinalEpisodes
from exarl_lite.workflows.stepping import ActingPolicy, Episodes, crashes_of, returns_of

OF_THE_RUN = "the run's"  # the default of --baseline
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


class _Baseline:
    """The controller to compare with. If the run's own fails, the policy plays on without it."""

    def __init__(self, given: str | None, config: Mapping[str, Any]) -> None:
        self.controller: Controller | None = None
        self.turns: list[Episodes] = []
        self._is_optional = given == OF_THE_RUN
        reference = config.get("baseline") if self._is_optional else given
        if reference == THE_TEACHER and (reference := config.get("teacher")) is None:
            raise UsageError(
                "--baseline teacher is for the policy of a run with a teacher. Name the "
                "controller, as file.py:name."
            )
        if reference is not None:
            with self.may_fail():
                self.controller = Controller(reference, "baseline")

    @contextlib.contextmanager
    def may_fail(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, UsageError):  # it is unfit, so its score says nothing
                self.turns.clear()
            if not self._is_optional:
                raise
            self.controller = None
            cause = str(error) if isinstance(error, UsageError) else cause_of(error)
            tell(
                f"The policy plays on without the run's baseline; --baseline names another. {cause}"
            )


class _PairedEpisodes:
    """The policy and the baseline take turns, so that a stop leaves both with the same episodes."""

    def __init__(
        self,
        stop: StopHandler,
        env: EnvAdapter,
        baseline: _Baseline,
        files: Files,
        add_frame: Callable[[], None] | None,
    ) -> None:
        self._stop, self._env, self._files, self._add_frame = stop, env, files, add_frame
        self._baseline, self._untried = baseline, baseline.controller
        self._envs = batch_envs([env])
        self.recorded: Any = RecordingEnvs(self._envs, env) if files.record else self._envs
        self._own: list[Episodes] = []
        self._next_save = 0.0

    def episodes(self) -> tuple[list[Episode], list[Episode]]:
        """The policy's finished episodes, and the baseline's."""
        own, others = (
            [x for y in side for x in y.in_order()] for side in (self._own, self._baseline.turns)
        )
        return own, others

    def play(self, policy: ActingPolicy, seeds: Sequence[int]) -> None:
        """Plays until all episodes have ended, or step_budget is spent."""
        for first in range(0, len(seeds), self._envs.copies):
            turn = seeds[first : first + self._envs.copies]
            if not self._take_turn(self._own, policy, self.recorded, turn):
                return
            self._save_now_and_then()
            if (baseline := self._baseline).controller is not None:
                with baseline.may_fail():
                    self._take_turn(baseline.turns, baseline.controller, self._envs, turn)

    def _take_turn(
        self, turns: list[Episodes], policy: ActingPolicy, envs: BatchedEnv, seeds: Sequence[int]
    ) -> bool:
        def watch() -> None:
            if controller := self._untried:  # after the first reset, and before any step
                self._untried = None
                with self._baseline.may_fail(), global_generators_restored():
                    controller.try_on(self._envs)
            if self._add_frame is not None and not self._env.crash:
                self._add_frame()
            if 0 in turn.finished:
                self._add_frame = None

        turn = self._stop.episodes(policy, envs, seeds, one_at_a_time=True, watch=watch)
        turns.append(turn)
        if turn.play().done and isinstance(policy, Controller):
            policy.check_clipping()
        return turn.done

    def _save_now_and_then(self) -> None:
        """Saves between episodes, because a kill leaves no time to save."""
        if (began := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = began + (time.monotonic() - began) / _SHARE_FOR_SAVING

    def save(self) -> None:
        own, others = self.episodes()
        if self._files.record is not None and own:
            self.recorded.save(self._files.record, len(own))
        if self._files.output is not None and (own or self._stop.failure is None):
            storage.write_report(self._files.output, _as_json(own, others, self._env.meter.steps))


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
        source, network, config = open_envs(path, overrides), None, {}
    if files.output is not None:
        storage.check_report_path(files.output, "returns")
    if files.record is not None:
        storage.prepare_output_path(files.record)

    seeds, rendering = source.seeds(episodes), {"render_mode": "rgb_array"} if files.video else {}
    user = None if controller is None else Controller(controller, "controller")
    other = _Baseline(baseline, config)
    with stoppable() as (stop, stack):
        with stop.caught():
            (env,) = stack.enter_context(source.envs(1, network, **rendering))
        if stop.failure is not None:
            raise stop.failure
        video = video_writer(files.video, env) if files.video else contextlib.nullcontext()
        with video as add_frame:
            paired = _PairedEpisodes(stop, env, other, files, add_frame)
            with stop.caught(paired.save):
                if user is not None:
                    paired.play(user.on(paired.recorded), seeds)
                else:
                    paired.play(trained.acting(trained.network, seeds[0]), seeds)
            if stop.failure is not None and not source.meter.steps:
                raise stop.failure
            paired.save()
        was_stopped = stop.failure is not None  # a failure to close the env comes later
    (own, others), failure = paired.episodes(), stop.failure
    label = "policy" if user is None else "controller"
    lines = list(_lines(own, others, label, bool(network and network.samples)))
    if len(own) < episodes:
        which = "Only these" if own else "There is no score: no"
        cause = "it was stopped" if was_stopped else "step_budget was spent"
        lines.append(f"{which} episodes ended before {cause}.")
    if 0 < crashes_of(own) == len(own) and not source.settings.env_restarts:
        failure = failure or RunError("every episode crashed the env.")
    return Scores(own, [*lines, f"Spent {source.meter.steps:,} simulator steps."], failure)


def _lines(own: list[Episode], others: list[Episode], label: str, sampled: bool) -> Iterator[str]:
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
        mean, last = values["mean"], values["last"]
        yield f"  {key}: mean {mean:.4g} over all steps, {last:.4g} at an episode's end"
    if others:
        compared = _compared(own, others)
        if (count := len(others)) < len(returns):
            score = number(compared["eval_return"])
            yield f"The baseline played only the first {count}, where the mean is {score}."
        yield from comparison_lines(compared, label)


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
        }

    content = by_episode(own) | {"simulator_steps": spent}
    if others:
        compared = _compared(own, others)
        content["baseline"] = by_episode(others)
        content |= {key: compared[key] for key in _COMPARISON_KEYS}
    return content
