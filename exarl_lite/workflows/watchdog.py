"""`actor_timeout` in a lone process, where there is no other rank to notice a stuck env."""

from __future__ import annotations

import faulthandler
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from exarl_lite.workflows.heartbeat import LEARNER_GRACE, Heartbeats, heartbeat_interval
from exarl_lite.workflows.messages import Incident

_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGALRM)
_STANDARD_ERROR = 2


class Stuck(BaseException):
    """Raised inside an env that does not return. It is no `Exception`, which an env may catch."""


class Watchdog:
    """Inside `with`, the env must let `poll` be called every `timeout` seconds.

    A thread interrupts it if not. Compiled code cannot be interrupted, so as a last resort the
    process ends with a traceback of where it was.
    """

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self._timeout: float | None = None
        self._heartbeats: Heartbeats | None = None
        self._in_env = False
        self._next_heartbeat = 0.0

    def __enter__(self) -> None:
        self.poll()
        self._in_env = True

    def __exit__(self, *_: object) -> None:
        self._in_env = False

    def poll(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self.heartbeat()

    def heartbeat(self, grace: float = 0.0) -> None:
        if self._heartbeats is None:
            return
        timeout = self._heartbeats.timeout
        self._heartbeats.record(0, grace)
        self._next_heartbeat = time.monotonic() + heartbeat_interval(timeout)
        last_resort = min(1.2 * timeout + max(grace, LEARNER_GRACE), 1e9)
        faulthandler.dump_traceback_later(last_resort, exit=True, file=_STANDARD_ERROR)

    def report(self, message: Incident) -> None:
        self.incidents.append(message)

    @contextmanager
    def running(self, timeout: float | None) -> Iterator[None]:
        self._timeout = timeout
        if self._timeout is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._heartbeats, done = Heartbeats([0], self._timeout), threading.Event()
        handlers = {_SIGNAL: self._interrupt, signal.SIGTSTP: self._suspend}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        thread = threading.Thread(target=self._watch, args=(self._heartbeats, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._heartbeats = None
            faulthandler.cancel_dump_traceback_later()
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _watch(self, heartbeats: Heartbeats, done: threading.Event) -> None:
        while not done.wait(min(heartbeat_interval(heartbeats.timeout), 1.0)):
            if not self._in_env:
                heartbeats.record(0, 0.0)
                self._disarm()  # the learner may take as long as it likes
            if heartbeats.overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _disarm(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._next_heartbeat = 0.0

    def _interrupt(self, *_: Any) -> None:
        if self._in_env:
            raise Stuck(
                f"the env is stuck: silent for longer than actor_timeout ({self._timeout:g} s). "
                "If it is only slow, raise actor_timeout."
            )

    def _suspend(self, *_: Any) -> None:
        """Time spent under Ctrl-Z, or suspended by Slurm, must not count."""
        self._disarm()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)
        self._next_heartbeat = time.monotonic() + 3  # Slurm follows up with SIGSTOP
