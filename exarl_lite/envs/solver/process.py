"""A solver's process, and the two pipes to it.

The pipes are named, because a launcher passes variables on to its ranks, but not open files.
"""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from exarl_lite import forks
from exarl_lite.envs.solver.placement import place
from exarl_lite.errors import EnvOutputError

_LAST_LINES, _LAST_BYTES = 10, 2000
_SECONDS_TO_EXIT = 5.0  # after the solver has closed its pipe
_SECONDS_TO_CLOSE = 10.0
_LONGEST_POLL = 2e6  # seconds, about 23 days. A longer timeout counts as none
_CHUNK = 1 << 16
_UNBUFFERED = "GFORTRAN_UNBUFFERED_PRECONNECTED"  # keeps the last output before a crash


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"ended with status {code}"


class EndedError(EnvOutputError):
    """The solver has ended. The end is `clean` if it had status 0 and came between messages."""

    clean = False


class SolverProcess:
    """The solver runs under `supervisor.py`, which ends it even if this process is killed."""

    def __init__(
        self, command: Sequence[str], folder: Path, log: Path, timeout: float | None
    ) -> None:
        self._command, self._log, self._timeout = command, log, timeout
        self._milliseconds = 1000 * timeout if timeout and timeout < _LONGEST_POLL else None
        self._unread = b""
        self._pipes = contextlib.ExitStack()
        private = Path(tempfile.mkdtemp(prefix="exarl-"))
        paths = {"EXARL_TO_SOLVER": private / "to", "EXARL_FROM_SOLVER": private / "from"}
        for path in paths.values():
            os.mkfifo(path, 0o600)
        # With O_RDWR, a write to a solver that has ended raises no SIGPIPE.
        self._out = self._kept(os.open(private / "to", os.O_RDWR | os.O_NONBLOCK))
        self._in = self._kept(os.open(private / "from", os.O_RDONLY | os.O_NONBLOCK))
        (status, its_status), (its_input, to_supervisor) = os.pipe(), os.pipe()
        self._status, self._to_supervisor = self._kept(status), self._kept(to_supervisor)
        self._pipes.enter_context(forks.undone_in_children(self._pipes.close))
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
        placed = place(command, until=self._pipes)
        values = {**placed.variables, **paths}
        # Popen's `env` argument would bring back the variables that are hidden from children.
        variables = ["env", *(f"-u{name}" for name, x in values.items() if x is None)]
        variables += [f"{name}={x}" for name, x in values.items() if x is not None]
        variables += [f"{_UNBUFFERED}=y"] * (_UNBUFFERED not in os.environ)
        arguments = [str(private), str(its_status), ",".join(map(str, placed.cpus))]
        with log.open("a+b") as output:
            self._supervisor = subprocess.Popen(
                [*variables, *supervisor, *arguments, *placed.command],
                stdin=its_input,
                stdout=output,
                stderr=output,
                cwd=folder,
                pass_fds=[its_status],
                start_new_session=True,
            )
        os.close(its_status)
        os.close(its_input)
        self._readable = self._poll(self._in, select.POLLIN)
        self._writable = self._poll(self._out, select.POLLOUT)

    def _kept(self, descriptor: int) -> int:
        self._pipes.callback(os.close, descriptor)
        return descriptor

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
        how = "closed its pipe" if self._supervisor.poll() is None else "ended"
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
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        printable = ("".join(x if x.isprintable() else " " for x in line) for line in lines)
        output = f"Its last output, from {self._log}:" if lines else "It has printed nothing."
        said = f"The solver `{shlex.join(self._command)}` {problem}. {output}"
        return EnvOutputError("\n  | ".join([said, *printable]), kind)

    def close(self, *, patient: bool = True) -> None:
        """With `patient`, the solver gets a moment to end by itself."""
        if self._to_supervisor >= 0 and patient and self._supervisor.poll() is None:
            with contextlib.suppress(OSError):
                os.write(self._to_supervisor, b"p")
        with contextlib.ExitStack() as stack, contextlib.suppress(subprocess.TimeoutExpired):
            if self.is_open:  # without a reader, its request for an episode would raise SIGPIPE
                stack.callback(os.close, os.dup(self._in))
            self._to_supervisor = -1
            self._pipes.close()
            self._supervisor.wait(_SECONDS_TO_CLOSE)

    @property
    def is_open(self) -> bool:
        return self._to_supervisor >= 0
