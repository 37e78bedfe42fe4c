"""An env that is built anew when it fails, as often as `env_restarts` allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from exarl_lite.envs.guard import GuardedEnv, Outcome
from exarl_lite.errors import BeyondRepairError, UsageError
from exarl_lite.seeding import Stream, derive_seed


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
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        self._report(f"{self._label}, restart {self.used} of {self._allowed}, after {cause}")

    def build(self, make: Callable[[], Any]) -> Any:
        while True:
            try:
                return make()
            except (Exception, SystemExit) as error:
                self.spend_on(error)


class RestartingEnv(GuardedEnv):
    """A step that fails gives the first outcome of a new episode, and the broken one never ends."""

    def __init__(self, restarts: Restarts, make: Callable[[], Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._restarts, self._make = restarts, make
        self._seed = 0

    def reset(self, seed: int | None = None) -> Outcome:
        self._seed = self._seed if seed is None else seed
        try:
            return super().reset(seed)
        except (Exception, SystemExit) as error:
            return self._restart(error)

    def step(self, action: Any) -> Outcome:
        try:
            return super().step(action)
        except (Exception, SystemExit) as error:
            return self._restart(error)

    def _restart(self, error: BaseException) -> Outcome:
        while True:
            self._restarts.spend_on(error)
            with contextlib.suppress(Exception, SystemExit):  # it is known to be broken
                self.close()
            self.env = None
            self.env = self._restarts.build(self._make)
            try:  # with another seed, as the old one may lead to the same fault
                return super().reset(derive_seed(self._seed, Stream.RESTART, self._restarts.used))
            except (Exception, SystemExit) as again:
                error = again
