"""`actor_timeout` in a lone process, where there is no other rank to notice a silence."""

from __future__ import annotations

import faulthandler
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from exarl_lite.workflows.silence import LEARNER_GRACE, Silence, pulse_interval

_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGALRM)
_STANDARD_ERROR = 2


class Stuck(BaseException):
    """Raised inside an env that does not return. It is no `Exception`, which an env may catch."""


class Watchdog:
    """Inside `with`, the env must let `tend` be called every `timeout` seconds.

    A thread interrupts it if not. Compiled code cannot be interrupted, so as a last resort the
    process ends with a traceback of where it was.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._silence: Silence | None = None
        self._in_env = False
        self._next_pulse = 0.0

    def __enter__(self) -> None:
        self.tend()
        self._in_env = True

    def __exit__(self, *_: object) -> None:
        self._in_env = False

    def tend(self) -> None:
        if time.monotonic() >= self._next_pulse:
            self.pulse()

    def pulse(self, grace: float = 0.0) -> None:
        if self._silence is None:
            return
        timeout = self._silence.timeout
        self._silence.hear(0, grace)
        self._next_pulse = time.monotonic() + pulse_interval(timeout)
        last_resort = min(1.2 * timeout + max(grace, LEARNER_GRACE), 1e9)
        faulthandler.dump_traceback_later(last_resort, exit=True, file=_STANDARD_ERROR)

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._timeout is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._silence, done = Silence([0], self._timeout), threading.Event()
        handlers = {_SIGNAL: self._interrupt, signal.SIGTSTP: self._suspend}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        thread = threading.Thread(target=self._watch, args=(self._silence, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._silence = None
            faulthandler.cancel_dump_traceback_later()
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _watch(self, silence: Silence, done: threading.Event) -> None:
        while not done.wait(min(pulse_interval(silence.timeout), 1.0)):
            if not self._in_env:
                silence.hear(0, 0.0)
                self._disarm()  # the learner may take as long as it likes
            if silence.overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _disarm(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._next_pulse = 0.0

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
        self._next_pulse = time.monotonic() + 3  # Slurm follows up with SIGSTOP
