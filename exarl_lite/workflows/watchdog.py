"""Watches the env of a lone process, where no other rank can notice that it is stuck."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from exarl_lite import forks
from exarl_lite.workflows.heartbeat import IMPORT_GRACE
from exarl_lite.workflows.messages import Incident, Progress

_INTERRUPT = getattr(signal, "SIGRTMAX", signal.SIGALRM)
_DUMP_STACKS = _INTERRUPT - 1 if _INTERRUPT != signal.SIGALRM else signal.SIGVTALRM
_TICK = 0.1
# Seconds from a signal until a step is interrupted, and until opening or closing an env is.
_STEP_GRACE, _OPEN_OR_CLOSE_GRACE = 1.0, 10.0
# Seconds from an interrupt that compiled code ignores until the run saves, and until it exits.
_UNTIL_SAVE, _UNTIL_EXIT = 1.0, 30.0


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a run to save and stop. Under `nohup`, SIGHUP stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]
    return numbers + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)


class Stuck(BaseException):
    """Raised inside an env that does not return. An env's `except Exception` cannot catch it."""


class Signalled(BaseException):
    """Cuts an order short, so that a slow env does not hold up the checkpoint."""


class Watchdog:
    """Inside `with`, `poll` must be called every `timeout` seconds.

    If it is not, or if a signal has come, a thread interrupts the env. If compiled code ignores
    that, the thread calls `emergency_save` with the stop reason, and later ends the process. Time
    is counted in the thread's ticks, so a suspended process does not count as stuck.
    """

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self.halted = False
        self.emergency_save: Callable[[str], bool] | None = None
        self._timeout: float | None = None
        self._in_env = self._polled = self._entered = self._is_saved = False
        self._grace = 0.0
        self._pending: BaseException | None = None
        self._saving = threading.Lock()
        self._learning, self._learner_has_failed = threading.Lock(), False

    def __enter__(self) -> None:
        self._pending, self._entered, self._in_env = None, True, True

    def __exit__(self, *_: object) -> None:
        self._pending = None
        with self._saving:
            self._in_env = False

    def heartbeat(self, grace: float = 0.0) -> None:
        self._polled, self._grace = True, grace

    poll = heartbeat

    def report(self, message: Incident | Progress) -> None:
        if isinstance(message, Progress):
            self.on_progress(message)
        else:
            self.incidents.append(message)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """For a learner that works beside the env. If it fails, the env stops, and its weights must
        not replace those of the last checkpoint.
        """
        with self._learning:
            try:
                yield
            except BaseException:
                self.halted = self._learner_has_failed = True
                raise

    @contextmanager
    def running(self, timeout: float | None) -> Iterator[None]:
        self._timeout = timeout
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with (
            forks.handling({_INTERRUPT: self._interrupt}),
            _signals_on_a_socket() as (signals, wake),
            _freeze_monitor(timeout) as ping,
        ):
            thread = threading.Thread(target=self._watch, args=(signals, ping), daemon=True)
            thread.start()
            try:
                yield
            finally:
                wake.send(b"\0")
                thread.join()

    def _watch(self, signals: socket.socket, ping: Callable[[bytes], None]) -> None:
        received: set[int] = set()
        cause: BaseException = Signalled()
        silent = signalled = ignored = 0.0  # seconds of each
        while 0 not in received:
            before, was_signalled = time.monotonic(), bool(received)
            with contextlib.suppress(TimeoutError):
                received |= set(signals.recv(256)) & {0, *stop_signals()}
            tick = min(time.monotonic() - before, 2 * _TICK)
            ping(b".")
            if self._entered or not self._in_env:
                self._entered, silent, signalled, ignored = False, 0.0, 0.0, 0.0
                continue
            silent, self._polled = 0.0 if self._polled else silent + tick, False
            signalled += tick * was_signalled
            allowed = _STEP_GRACE if self.emergency_save else _OPEN_OR_CLOSE_GRACE
            if ignored:
                if ignored < _UNTIL_SAVE <= ignored + tick:
                    self._save(cause)
                ignored += tick
                # Ctrl-C may be a notebook's, whose kernel is not ours to end.
                may_exit = received != {signal.SIGINT} or self._is_stuck(silent)
                if may_exit and ignored > _UNTIL_EXIT:
                    ping(b"q")
                    self._exit(cause)
            elif self._is_stuck(silent) or signalled > allowed:
                self._pending = cause = Signalled() if signalled > allowed else self._stuck()
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                ignored = 1e-9

    def _is_stuck(self, silent: float) -> bool:
        return self._timeout is not None and silent > self._timeout + self._grace

    def _stuck(self) -> Stuck:
        return Stuck(
            f"the env is stuck: silent for longer than actor_timeout ({self._timeout:g} s). "
            "If it is only slow, raise actor_timeout."
        )

    def _interrupt(self, *_: Any) -> None:
        if (pending := self._pending) is not None:
            self._pending = None
            raise pending

    def _save(self, cause: BaseException) -> None:
        """The locks keep the main thread in the env and the learner at rest, so nothing changes."""
        with self._learning, self._saving:
            if self._in_env and self.emergency_save is not None and not self._learner_has_failed:
                reason = "error" if isinstance(cause, Stuck) else "signal"
                self._is_saved = self.emergency_save(reason)

    def _exit(self, cause: BaseException) -> None:
        saved = "The run is saved, but its env" if self._is_saved else "The env"
        print(f"{saved} does not return from compiled code.", file=sys.stderr)
        if isinstance(cause, Stuck):
            print(f"The run failed: {cause}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0 if self._is_saved and isinstance(cause, Signalled) else 1)


@contextmanager
def _signals_on_a_socket() -> Iterator[tuple[socket.socket, socket.socket]]:
    """Signal numbers arrive here at once, while Python's handlers wait for compiled code."""
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.settimeout(_TICK)
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            with forks.undone_in_children(lambda: signal.set_wakeup_fd(-1)):
                yield reader, writer
        finally:
            signal.set_wakeup_fd(before)


@contextmanager
def _freeze_monitor(timeout: float | None) -> Iterator[Callable[[bytes], None]]:
    """Starts a process that ends this one if compiled code holds the GIL, and so our thread."""
    if timeout is None:
        yield lambda _: None
        return
    program = Path(__file__).with_name("freeze_monitor.py")
    arguments = os.getpid(), int(_DUMP_STACKS), timeout + IMPORT_GRACE
    command = [sys.executable, "-I", "-S", str(program), *map(str, arguments)]
    with subprocess.Popen(
        command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as monitor:
        pipe = monitor.stdin
        assert pipe is not None
        os.set_blocking(pipe.fileno(), False)

        def ping(message: bytes) -> None:
            with contextlib.suppress(OSError):
                pipe.write(message)

        faulthandler.register(_DUMP_STACKS, file=2, all_threads=True)
        try:
            yield ping
        finally:
            faulthandler.unregister(_DUMP_STACKS)
            monitor.kill()
