"""Says what `check` waits for, once it has run past the time that was asked for."""

from __future__ import annotations

import threading
import time

from exarl_lite.console import tell

_SECONDS_OF_GRACE, _SECONDS_BETWEEN_NOTICES = 2.0, 20.0


class WaitNotices:
    """A thread speaks, as a step of the env or the compiler does not return to Python meanwhile."""

    def __init__(self, seconds: float) -> None:
        self.subject = "the env to start"  # the caller keeps it current
        self.seconds, self._started = seconds, time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._print_notices, daemon=True)

    def __enter__(self) -> WaitNotices:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _print_notices(self) -> None:
        pause = self.seconds + _SECONDS_OF_GRACE
        while not self._over.wait(min(pause, threading.TIMEOUT_MAX)):
            tell(f"After {time.monotonic() - self._started:.0f} s, check waits for {self.subject}.")
            pause = _SECONDS_BETWEEN_NOTICES
