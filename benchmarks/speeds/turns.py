"""A worker's side of taking turns: it works for a second when told to, and prints its rate.

Both sides stay alive and alternate, so a machine whose speed drifts treats them alike.
"""

from __future__ import annotations

import sys
import time

SECONDS = 1.0


class Turns:
    """Call it with the count of work done so far. Its first call ends the warm-up."""

    def __init__(self) -> None:
        self._born, self._began, self._done = time.perf_counter(), None, 0

    def __call__(self, done: int) -> None:
        now = time.perf_counter()
        if self._began is None:
            print(now - self._born, flush=True)
        elif now - self._began >= SECONDS:
            print((done - self._done) / (now - self._began), flush=True)
        else:
            return
        if not sys.stdin.readline():
            sys.exit()
        self._began, self._done = time.perf_counter(), done
