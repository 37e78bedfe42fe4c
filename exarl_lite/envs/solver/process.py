"""A running solver: the bytes to and from it, and what the user is told when it fails."""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

from exarl_lite.envs.solver import relay
from exarl_lite.envs.solver.cores import Reservation
from exarl_lite.envs.solver.launch import Launch
from exarl_lite.envs.solver.placement import place
from exarl_lite.errors import EnvOutputError

_LAST_LINES, _LAST_BYTES = 10, 2000
_SECONDS_TO_EXIT = 5.0  # after the solver has closed its pipe
_LONGEST_POLL = 2e6  # seconds, about 23 days. A longer timeout counts as none
_CHUNK = 1 << 16


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"ended with status {code}"


class EndedError(EnvOutputError):
    """The solver has ended. The end is `clean` if it had status 0 and came between messages."""

    clean = False


class SolverProcess:
    """It runs on `host` if that is given, and else here.

    It reserves its cores in `cores` if that is given, and else for as long as it runs.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        log: Path,
        timeout: float | None,
        host: str | None = None,
        cores: Reservation | None = None,
    ) -> None:
        self._name = f"`{shlex.join(command)}`" + (f" on {host}" if host else "")
        self._log, self._timeout, self._own_cores = log, timeout, Reservation()
        self._milliseconds = 1000 * timeout if timeout and timeout < _LONGEST_POLL else None
        self._unread = b""
        placed = relay.on_host(host, command) if host else place(command, cores or self._own_cores)
        with log.open("a+b") as output:
            self._earlier_output = output.tell()  # bytes
            self._launch = launch = Launch(placed, folder, output.fileno())
        self._in, self._out, self._status = launch.from_solver, launch.to_solver, launch.status
        self._readable = self._poll(self._in, select.POLLIN)
        self._writable = self._poll(self._out, select.POLLOUT)

    def _poll(self, descriptor: int, event: int) -> select.poll:
        poll = select.poll()
        poll.register(descriptor, event)
        poll.register(self._status, select.POLLIN)
        return poll

    def send(self, data: bytes) -> None:
        while True:
            try:
                sent = os.write(self._out, data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return
            data = data[sent:]
            if not (events := self._writable.poll(self._milliseconds)):
                raise self._stuck("has not read its action")
            if events[0][0] == self._status:
                raise self._ended(mid_message=True)

    def receive(self, size: int, *, mid_message: bool = True) -> bytes:
        """Read exactly `size` bytes. `mid_message` is false if they begin a message."""
        data = self._unread
        if len(data) < size:
            pieces, count = [data], len(data)
            while count < size:
                if not self._readable.poll(self._milliseconds):
                    silence = "sent half a message" if mid_message or count else "has said nothing"
                    raise self._stuck(silence)
                try:
                    piece = os.read(self._in, _CHUNK)
                except BlockingIOError:  # the supervisor's status woke the poll
                    piece = b""
                if not piece:
                    raise self._ended(mid_message=mid_message or bool(count))
                pieces.append(piece)
                count += len(piece)
            data = b"".join(pieces)
        self._unread = data[size:]
        return data[:size]

    def _stuck(self, silence: str) -> EnvOutputError:
        cure = "If it is only slow, raise its timeout in env_kwargs, or actor_timeout"
        return self.fault(f"{silence} for {self._timeout:g} s, and was ended. {cure}", "stuck")

    def _ended(self, *, mid_message: bool) -> EndedError:
        poll, status = select.poll(), b""
        poll.register(self._status, select.POLLIN)
        if poll.poll(1000 * _SECONDS_TO_EXIT):
            status = os.read(self._status, 16)
        how = "closed its pipe" if self._launch.is_running else "ended"
        if status:
            how = describe_exit(int(status))
        problem = how + " in the middle of a message" * mid_message
        error = EndedError(str(self.fault(problem)), "exception")
        error.clean = status == b"0" and not mid_message
        return error

    def fault(self, problem: str, kind: str = "refused") -> EnvOutputError:
        """End the solver, and return an error that quotes its last output."""
        self.close(patient=False)
        lines = []
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = self._earlier_output * (size >= self._earlier_output)  # it may have been cut
            file.seek(max(start, size - _LAST_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        printable = ("".join(x if x.isprintable() else " " for x in line) for line in lines)
        output = f"Its last output, from {self._log}:" if lines else "It has printed nothing."
        said = f"The solver {self._name} {problem}. {output}"
        return EnvOutputError("\n  | ".join([said, *printable]), kind)

    def close(self, *, patient: bool = True) -> None:
        """With `patient`, the solver gets a moment to end by itself."""
        self._launch.close(patient=patient)
        self._own_cores.release()

    @property
    def is_open(self) -> bool:
        return self._launch.is_open
