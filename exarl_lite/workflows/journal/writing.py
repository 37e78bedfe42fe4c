"""An actor's side of the journal: it counts steps before it takes them, and then writes them down.

A slow env's steps are always written. A fast env's are written for as long as that takes a small
share of the actor's time, and else not at all until the next checkpoint, or until the env is slow.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from exarl_lite import storage
from exarl_lite.envs.meter import Meter
from exarl_lite.workflows.collector import Collected
from exarl_lite.workflows.journal import files

SECONDS_BETWEEN_WRITES = 0.25  # at most, apart from the step that is under way
SLOW_STEP = 0.01  # seconds
_MOST_COPIES = 3  # a step of many copies is slow if it takes this multiple of SLOW_STEP
# The time that writing may take: seconds, plus a share of the time since the file was opened.
# Within the first limit each rollout is written at once. Beyond the second, writing pauses.
_AT_ONCE, _AT_ALL = (0.02, 0.002), (0.05, 0.005)
_BYTES_PER_SECOND = 100e6  # an estimate of the disk's work, which the thread's time leaves out
_LEAST_SECONDS_BETWEEN_SYNCS, _SYNC_SHARE = 0.5, 0.01
_SECONDS_AHEAD = 0.4  # the count runs this far ahead of the steps
_BUDGET_SHARE_AHEAD, _FEWEST_AHEAD = 0.01, 16  # under a budget, these limit it too


class EnvSpeed:
    """Whether an actor's envs are slow, on average or lately. `read_seconds` gives their time."""

    def __init__(self, meter: Meter, copies: int, read_seconds: Callable[[], float]) -> None:
        self._meter, self._read_seconds = meter, read_seconds
        self._slow_step = SLOW_STEP * min(copies, _MOST_COPIES) / copies
        self._seconds, self._steps, self._was_slow = 0.0, 0, False  # at the last reading

    def is_slow(self) -> bool:
        seconds, steps = self._read_seconds(), self._meter.steps
        if seconds - self._seconds >= SECONDS_BETWEEN_WRITES:
            self._was_slow = seconds - self._seconds >= self._slow_step * (steps - self._steps)
            self._seconds, self._steps = seconds, steps
        return self._was_slow or seconds >= self._slow_step * steps


class StepWriter:
    """`on_error` is told of the first failure to write. The run goes on without its journal."""

    def __init__(
        self, actor: int, is_slow: Callable[[], bool], on_error: Callable[[OSError], None]
    ) -> None:
        self.rollouts = 0  # that have ended
        self._actor, self._is_slow, self._on_error = actor, is_slow, on_error
        self._episodes = self._bytes = 0
        self._file: BinaryIO | None = None
        self._held: list[files.Entry] = []
        self._has_failed = False
        self.is_paused = False  # if True, the current rollout's start is not written
        self._next_sync = self._next_check = 0.0

    def wants_steps(self) -> bool:
        if self._file is None or not self.is_paused:
            return self._file is not None
        if (now := time.monotonic()) < self._next_check:
            return False
        self._next_check = now + SECONDS_BETWEEN_WRITES / 2
        return self._is_slow()

    def open(self, run_dir: Path) -> None:
        """Starts a new file between two rollouts, so that a checkpoint can remove the old one."""
        self.close()
        self._opened_at = self._written_at = time.monotonic()
        self._cost, self.is_paused = 0.0, False
        try:
            self._file = files.steps_path(run_dir, self._actor, self.rollouts).open("ab")
        except OSError as error:
            self._fail(error)

    def add_part(self, part: Collected) -> None:
        """Writes the newest steps of an unfinished rollout at once."""
        self.is_paused = False
        if not part.is_empty:
            self._held.append(files.Entry(self.rollouts, self._episodes, False, part))
        self._write_if_cheap()

    def add_rest(self, rest: Collected) -> None:
        """Adds the unwritten steps of a rollout that has ended."""
        if self.wants_steps():
            self.is_paused = False
            self._held.append(files.Entry(self.rollouts, self._episodes, True, rest))
            waited = time.monotonic() - self._written_at
            if waited >= SECONDS_BETWEEN_WRITES or self._may_spend(*_AT_ONCE) or self._is_slow():
                self._write_if_cheap()
        self.rollouts += 1
        self._episodes += rest.first_episode + len(rest.episodes)

    def take_bytes(self) -> int:
        """The bytes written since the last call."""
        written, self._bytes = self._bytes, 0
        return written

    def close(self) -> None:
        self._write_if_cheap()
        self._stop()

    def _may_spend(self, seconds: float, share: float) -> bool:
        return self._cost < seconds + share * (time.monotonic() - self._opened_at)

    def _write_if_cheap(self) -> None:
        if self._file is None or not self._held:
            return
        if not ((is_slow := self._is_slow()) or self._may_spend(*_AT_ALL)):
            self.is_paused = True
            self._held.clear()
            return
        began, record = time.thread_time(), files.as_record(self._held)
        self._held.clear()
        try:
            self._file.write(record)
            self._file.flush()
            if is_slow and (now := time.monotonic()) >= self._next_sync:  # for a power cut
                os.fsync(self._file.fileno())
                pause = (time.monotonic() - now) / _SYNC_SHARE
                self._next_sync = now + max(_LEAST_SECONDS_BETWEEN_SYNCS, pause)
        except OSError as error:
            self._fail(error)
        self._bytes, self._written_at = self._bytes + len(record), time.monotonic()
        self._cost += time.thread_time() - began + len(record) / _BYTES_PER_SECOND

    def _stop(self) -> None:
        file, self._file = self._file, None
        self._held.clear()
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _fail(self, error: OSError) -> None:
        self._stop()
        if not self._has_failed:
            self._has_failed = True
            self._on_error(error)


class CountWriter:
    """Keeps an upper bound of the meter on disk, only a moment ahead of it.

    Call `advance` before a step if the meter has reached `due`, or the clock `due_at`. Under a
    budget the number is synced before the step is taken, so that it holds after a power cut.
    """

    def __init__(self, actor: int, meter: Meter, step_cost: int) -> None:
        self.due = self.due_at = math.inf
        self._actor, self._meter, self._step_cost = actor, meter, step_cost
        self._descriptor: int | None = None
        self._ahead, self._advanced_at, self._advanced_from = 1.0, -math.inf, 0

    def open(self, run_dir: Path, own_budget: float | None, eval_steps: int) -> None:
        """`own_budget` is this actor's share of `step_budget`."""
        self.close(eval_steps)
        self._path, self._syncs = files.count_path(run_dir, self._actor), own_budget is not None
        self._most_ahead = max(_FEWEST_AHEAD, _BUDGET_SHARE_AHEAD * (own_budget or math.inf))
        with contextlib.suppress(OSError):  # with no count, `resume` goes by the leader's
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            self._write(0, eval_steps)
            if self._syncs:
                storage.flush_to_disk(self._path.parent)

    def advance(self, eval_steps: int, *, evaluating: bool) -> None:
        now = time.monotonic()
        rate = (self._meter.steps - self._advanced_from) / max(now - self._advanced_at, 1e-9)
        most = min(self._most_ahead, 2 * self._ahead)
        self._ahead = max(self._step_cost, min(most, rate * _SECONDS_AHEAD))
        self._advanced_at, self._advanced_from, ahead = now, self._meter.steps, int(self._ahead)
        self.due_at = now + _SECONDS_AHEAD  # the env may slow down
        self._write(ahead, eval_steps + ahead * evaluating)

    def close(self, eval_steps: int) -> None:
        self._write(0, eval_steps)
        self._stop()

    def _write(self, ahead: int, eval_steps: int) -> None:
        if self._descriptor is None:
            return
        steps = self._meter.steps + ahead
        try:
            os.pwrite(self._descriptor, files.framed(files.COUNT.pack(steps, eval_steps)), 0)
            if self._syncs and ahead:
                os.fsync(self._descriptor)
        except OSError:
            self._stop()
            with contextlib.suppress(OSError):  # it would soon be too low
                self._path.unlink()
        else:
            self.due = steps - self._step_cost + 1

    def _stop(self) -> None:
        descriptor, self._descriptor, self.due = self._descriptor, None, math.inf
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
