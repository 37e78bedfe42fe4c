"""Which ranks have sent no heartbeat for too long."""

from __future__ import annotations

import time
from collections.abc import Iterable

# Seconds added to actor_timeout, for work during which a rank cannot send a heartbeat.
LEARNER_GRACE = 60.0  # compiling, a long update, writing a checkpoint
IMPORT_GRACE = 300.0  # TensorFlow from a busy file system
_START_GRACE = 30.0


def heartbeat_interval(timeout: float) -> float:
    return max(timeout / 10, 0.05)


class Heartbeats:
    """The clock advances only in `overdue`, so a job that was suspended finds no rank stuck."""

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self.timeout = timeout
        self._tick = heartbeat_interval(timeout)
        self._clock, self._consulted = 0.0, time.monotonic()
        self._deadlines = dict.fromkeys(ranks, timeout + _START_GRACE)

    def record(self, rank: int, grace: float) -> None:
        if rank in self._deadlines:
            # A call of the env may begin just before the next heartbeat was due.
            self._deadlines[rank] = self._clock + self.timeout + 2 * self._tick + grace

    def forget(self, rank: int) -> None:
        self._deadlines.pop(rank, None)

    def overdue(self) -> list[int]:
        """Includes ranks that are about to be overdue, as an env's ranks get stuck together."""
        now = time.monotonic()
        self._clock += min(now - self._consulted, self.timeout / 4)
        self._consulted = now
        if min(self._deadlines.values(), default=self._clock) >= self._clock:
            return []
        ranks = [rank for rank, due in self._deadlines.items() if due < self._clock + self._tick]
        for rank in ranks:
            self.forget(rank)
        return ranks
