"""An env that is built anew when it fails, as often as `env_restarts` allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from exarl_lite.envs.adapter import EnvAdapter, cause_of
from exarl_lite.envs.single import Outcome, SingleEnvAdapter
from exarl_lite.errors import UnrecoverableEnvError, UsageError
from exarl_lite.seeding import Stream, derive_seed

T = TypeVar("T")


class Restarts:
    """What becomes of one env when it fails, and what is left of its allowance.

    With a `penalty`, or in an env that `scores` a policy, a step that fails terminates its episode.
    A crash that is scored uses no restart, as evaluation has only so many episodes.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        allowed: int,
        label: str,
        report: Callable[[str], None],
        *,
        penalty: float | None = None,
        scores: bool = False,
    ) -> None:
        self._make, self._allowed, self._label, self._report = make, allowed, label, report
        self._penalty, self._scores = penalty, scores
        self._used = self._seed = 0

    def build(self) -> Any:
        while True:
            try:
                return self._make()
            except (Exception, SystemExit) as error:
                self._spend_on(error)

    def reset(self, guard: EnvAdapter, reset: Callable[[int | None], T], seed: int | None) -> T:
        """On a new env if it has crashed, and again whenever that fails."""
        self._seed = self._seed if seed is None else seed
        if guard.crash is not None:
            self._rebuild(guard)
            seed = self._new_seed() if seed is None else seed
        while True:
            try:
                return reset(seed)
            except (Exception, SystemExit) as error:
                self._spend_on(error)
                self._rebuild(guard)
                seed = self._new_seed()

    def after_failed_step(self, guard: EnvAdapter, error: BaseException) -> float | None:
        """The reward that terminates the episode, or None if it is dropped with no ending."""
        if not self._scores or isinstance(error, UsageError | UnrecoverableEnvError):
            self._spend_on(error)
        guard.crash = cause_of(error)
        return self._penalty or 0.0 if self._scores else self._penalty

    def _spend_on(self, error: BaseException) -> None:
        """Raises `error` if a restart cannot help, or none is left."""
        if isinstance(error, UsageError | UnrecoverableEnvError) or not self._allowed:
            raise error
        if self._used == self._allowed:
            error.add_note(f"The env had used up its env_restarts ({self._allowed}).")
            raise error
        self._used += 1
        self._report(
            f"{self._label}, restart {self._used} of {self._allowed}, after {cause_of(error)}"
        )

    def _rebuild(self, guard: EnvAdapter) -> None:
        with contextlib.suppress(Exception, SystemExit):  # it is known to be broken
            guard.close()
        guard.env = None
        guard.env = self.build()

    def _new_seed(self) -> int:
        """The old one may lead to the same fault."""
        return derive_seed(self._seed, Stream.RESTART, self._used)


class RestartingEnv(SingleEnvAdapter):
    """A step that fails and ends no episode gives the first outcome of a new one."""

    def __init__(self, restarts: Restarts, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._restarts = restarts

    def reset(self, seed: int | None = None) -> Outcome:
        self._last = self._restarts.reset(self, super().reset, seed)
        return self._last

    def step(self, action: Any) -> Outcome:
        try:
            self._last = super().step(action)
        except (Exception, SystemExit) as error:
            reward, self.info = self._restarts.after_failed_step(self, error), {}
            if reward is None:
                return self.reset()
            self.crashed.clear()  # it has an ending instead
            self.episode_return, self.duration = self.episode_return + reward, None
            return Outcome(*self._last[:2], reward, terminated=True)
        return self._last
