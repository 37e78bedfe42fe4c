"""How much time a rank spends on each activity."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from time import perf_counter

ACTIVITIES = (
    *("env", "acting", "waiting", "sending", "sampling", "learning"),
    *("evaluating", "saving", "other"),
)


class Stopwatch:
    """Every moment counts towards just one activity, so they add up to the whole.

    Only the thread that made it is timed. So a learner that works beside its env counts only for as
    long as the env waits for it.
    """

    def __init__(self) -> None:
        self._activity, self._outer = "other", list[str]()  # those that `during` will go back to
        self._thread = get_ident()
        self.restart()

    def restart(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._since = perf_counter()

    def switch(self, activity: str) -> str:
        """Returns the activity that has ended."""
        now, ended = perf_counter(), self._activity
        self._seconds[ended] += now - self._since
        self._activity, self._since = activity, now
        return ended

    def during(self, activity: str) -> AbstractContextManager[None]:
        """For a `with` statement. `contextmanager` would cost several times as much on each use."""
        if get_ident() != self._thread:
            return nullcontext()
        self._outer.append(self.switch(activity))
        return self

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.switch(self._outer.pop())

    def seconds_in(self, *activities: str) -> float:
        """The time since the last `switch` is not included."""
        return sum(self._seconds[activity] for activity in activities)

    def read(self) -> dict[str, float]:
        self.switch(self._activity)
        return {name: round(seconds, 4) for name, seconds in self._seconds.items()}
