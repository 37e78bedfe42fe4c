"""Plays a policy and a baseline on the same episodes, for `evaluate` and `robustness`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exarl_lite.config.values import THE_TEACHER
from exarl_lite.console import tell
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.restarts import cause_of
from exarl_lite.errors import UsageError
from exarl_lite.seeding import global_generators_restored
from exarl_lite.tools.stopping import StopHandler
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.stepping import ActingPolicy, Episodes

OF_THE_RUN = "the run's"  # the default of --baseline


class Baseline:
    """The controller to compare with. If the run's own fails, the policy plays on without it."""

    def __init__(self, given: str | None, config: Mapping[str, Any]) -> None:
        self.controller: Controller | None = None
        self.is_unfit = False  # so its scores say nothing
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
            self.is_unfit = isinstance(error, UsageError)
            if not self._is_optional:
                raise
            self.controller = None
            cause = str(error) if isinstance(error, UsageError) else cause_of(error)
            tell(
                f"The policy plays on without the run's baseline; --baseline names another. {cause}"
            )


class PairedEpisodes:
    """The policy and the baseline take turns, so that a stop leaves both with the same episodes.

    Their `BatchedEnv`s have the same env inside. `watch` is called after each of the policy's
    resets and steps, and `on_turn` after each of its turns.
    """

    def __init__(
        self,
        stop: StopHandler,
        envs: BatchedEnv,
        baseline: Baseline,
        baselines_envs: BatchedEnv,
        watch: Callable[[Episodes], None] = lambda _: None,
        on_turn: Callable[[], None] = lambda: None,
    ) -> None:
        self._stop, self._envs, self._watch, self._on_turn = stop, envs, watch, on_turn
        self._baseline, self._untried = baseline, baseline.controller
        self._baselines_envs = baselines_envs
        self._own: list[Episodes] = []
        self._others: list[Episodes] = []

    def episodes(self) -> tuple[list[Episode], list[Episode]]:
        """The policy's finished episodes, and the baseline's."""
        sides = self._own, [] if self._baseline.is_unfit else self._others
        own, others = ([x for y in side for x in y.in_order()] for side in sides)
        return own, others

    def play(self, policy: ActingPolicy, seeds: Sequence[int]) -> None:
        """Plays until all episodes have ended, or step_budget is spent."""
        for first in range(0, len(seeds), self._envs.copies):
            turn = seeds[first : first + self._envs.copies]
            if not self._take_turn(self._own, policy, self._envs, turn):
                return
            self._on_turn()
            if (controller := self._baseline.controller) is not None:
                with self._baseline.may_fail():
                    envs = self._baselines_envs
                    self._take_turn(self._others, controller.on(envs), envs, turn)

    def _take_turn(
        self, turns: list[Episodes], policy: ActingPolicy, envs: BatchedEnv, seeds: Sequence[int]
    ) -> bool:
        def watch() -> None:
            if controller := self._untried:  # after the first reset, and before any step
                self._untried = None
                with self._baseline.may_fail(), global_generators_restored():
                    controller.try_on(envs)
            if turns is self._own:
                self._watch(turn)

        turn = self._stop.episodes(policy, envs, seeds, one_at_a_time=True, watch=watch)
        turns.append(turn)
        if turn.play().done and isinstance(policy, Controller):
            policy.check_clipping()
        return turn.done
