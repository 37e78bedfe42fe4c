"""How often an env that fails may be rebuilt, and what its failure costs the episode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exarl_lite.errors import UnrecoverableEnvError, UsageError
from exarl_lite.seeding import Stream, derive_seed

_FATAL = (UsageError, UnrecoverableEnvError)


def cause_of(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Restarts:
    """The restarts of one env.

    With a `penalty`, a failed step terminates its episode with that reward. Without one, the
    episode is cut off before that step. In an env that `scores` a policy, a failed step always
    terminates the episode. It uses no restart there, because evaluation has few episodes.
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
        self.penalty, self._scores = (penalty or 0.0) if scores else penalty, scores
        self._used = self.first_seed = 0

    def build(self) -> Any:
        while True:
            try:
                return self._make()
            except (Exception, SystemExit) as error:
                if not self.use_one(error):
                    raise

    def survives_step(self, error: BaseException) -> bool:
        return not isinstance(error, _FATAL) if self._scores else self.use_one(error)

    def use_one(self, error: BaseException) -> bool:
        """Return False if a restart cannot help, or none is left."""
        if isinstance(error, _FATAL) or not self._allowed:
            return False
        if self._used == self._allowed:
            error.add_note(f"The env had used up its env_restarts ({self._allowed}).")
            return False
        self._used += 1
        self._report(
            f"{self._label}, restart {self._used} of {self._allowed}, after {cause_of(error)}"
        )
        return True

    def new_seed(self) -> int:
        """A rebuilt env gets another seed, because the old one may lead to the same failure."""
        return derive_seed(self.first_seed, Stream.RESTART, self._used)
