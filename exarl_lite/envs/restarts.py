"""An env that is built anew when it fails, as often as `env_restarts` allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from exarl_lite.envs.guard import GuardedEnv, Outcome
from exarl_lite.errors import BeyondRepairError, UsageError
from exarl_lite.seeding import Stream, derive_seed


def _cause(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Restarts:
    """What is left of one env's allowance."""

    def __init__(self, allowed: int, label: str, report: Callable[[str], None]) -> None:
        self.used = 0
        self._allowed, self._label, self._report = allowed, label, report

    def spend_on(self, error: BaseException) -> None:
        """Raises `error` if a restart cannot help, or none is left."""
        if isinstance(error, UsageError | BeyondRepairError) or not self._allowed:
            raise error
        if self.used == self._allowed:
            error.add_note(f"The env had used up its env_restarts ({self._allowed}).")
            raise error
        self.used += 1
        self._report(
            f"{self._label}, restart {self.used} of {self._allowed}, after {_cause(error)}"
        )

    def build(self, make: Callable[[], Any]) -> Any:
        while True:
            try:
                return make()
            except (Exception, SystemExit) as error:
                self.spend_on(error)


class RestartingEnv(GuardedEnv):
    """A step that fails gives the first outcome of a new episode, and the broken one never ends.

    With a `penalty`, or in an env that `scores` a policy, that step terminates the episode instead.
    A crash that is scored uses no restart, as evaluation has only so many episodes.
    """

    def __init__(
        self,
        restarts: Restarts,
        make: Callable[[], Any],
        *arguments: Any,
        penalty: float | None = None,
        scores: bool = False,
    ) -> None:
        super().__init__(*arguments)
        self._restarts, self._make = restarts, make
        self._penalty, self._scores = penalty, scores
        self._seed = 0

    def reset(self, seed: int | None = None) -> Outcome:
        self._seed = self._seed if seed is None else seed
        if self.crash is not None:
            self._rebuild()
            seed = self._new_seed() if seed is None else seed
        while True:
            try:
                self._last = super().reset(seed)
            except (Exception, SystemExit) as error:
                self._restarts.spend_on(error)
                self._rebuild()
                seed = self._new_seed()
            else:
                return self._last

    def step(self, action: Any) -> Outcome:
        try:
            self._last = super().step(action)
        except (Exception, SystemExit) as error:
            if not self._scores or isinstance(error, UsageError | BeyondRepairError):
                self._restarts.spend_on(error)
            self.crash, self.info = _cause(error), {}
            if self._penalty is None and not self._scores:
                return self.reset()
            self.episode_return += (reward := self._penalty or 0.0)
            return Outcome(*self._last[:2], reward, terminated=True)
        return self._last

    def _rebuild(self) -> None:
        with contextlib.suppress(Exception, SystemExit):  # it is known to be broken
            self.close()
        self.env = None
        self.env = self._restarts.build(self._make)

    def _new_seed(self) -> int:
        """The old one may lead to the same fault."""
        return derive_seed(self._seed, Stream.RESTART, self._restarts.used)
