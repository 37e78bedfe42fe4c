"""Runs a solver on another host, and carries its messages there and back.

The near end stands in for the solver on the actor's node. It starts the far end through `srun` in
a Slurm job, and else through `ssh`. The far end starts the solver as an actor would. The two talk
through the standard input and output of that one command, so they open no port. They send lines of
text, because `srun` holds output back until a line ends, and a login script may print lines too.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import resource
import select
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from exarl_lite import variables
from exarl_lite.envs.solver.cores import Reservation
from exarl_lite.envs.solver.launch import FROM_SOLVER, TO_SOLVER, Launch
from exarl_lite.envs.solver.placement import Placement, beside_the_runs_step, place
from exarl_lite.envs.solver.supervisor import SECONDS_TO_END

_MARK = b"exarl-relay:"
_START, _DATA, _EXIT = b"s", b"d", b"x"  # empty data means that the pipe has closed
_CHUNK = 1 << 16
_SECONDS_TO_EXIT = 2.0
_MAIN = (
    "import sys; sys.path.insert(0, sys.argv[1]); from exarl_lite.envs.solver import relay; "
    "getattr(relay, sys.argv[2])(*sys.argv[3:])"
)
# The run sets these to a rank's share of its own node.
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_OF_ONE_HOST = re.compile(r"HOST(NAME)?|DISPLAY|TMPDIR|PWD|(SSH|XDG)_.*|.*_VISIBLE_DEVICES")


def on_host(host: str, command: Sequence[str]) -> Placement:
    """The near end, which is started in place of `command`."""
    changes = {name: variables.original_value(name) for name in _THREADS}
    if "SLURM_JOB_ID" in os.environ:
        changes |= beside_the_runs_step(own_tasks=True) | {"SLURM_LABELIO": None}
    # The far end may wait twice for the solver to end, and then srun has to end its step.
    return Placement(_running("near", host, *command), changes, [], 3 * SECONDS_TO_END)


def _running(end: str, *arguments: str) -> list[str]:
    root = Path(__file__).parents[3]
    return [sys.executable, "-I", "-S", "-c", _MAIN, str(root), end, *arguments]


def _line(kind: bytes, data: bytes) -> bytes:
    return _MARK + kind + base64.b64encode(data) + b"\n"


def _parsed(line: bytes) -> tuple[bytes, bytes]:
    """The kind is empty for a line that is none of ours, or was cut off."""
    _, _, ours = line.partition(_MARK)
    return (ours[:1], base64.b64decode(ours[1:])) if ours.endswith(b"\n") else (b"", b"")


def _write(descriptor: int, data: bytes) -> None:
    """If the reader has gone, the next read finds that out."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def near(host: str, *command: str) -> None:
    """It ends as the solver has ended."""
    from_run = os.open(os.environ.pop(TO_SOLVER), os.O_RDONLY)
    to_run = os.open(os.environ.pop(FROM_SOLVER), os.O_WRONLY)
    shell, given = _remote_shell(host)
    try:
        # In a group of its own, it outlasts SIGTERM and can still tell the far end to clean up.
        link = subprocess.Popen(
            shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
    except OSError as error:
        sys.exit(f"exarl: {host} is reached by {shell[0]}, which does not start: {error.strerror}.")
    assert link.stdin and link.stdout
    to_far, nowhere = link.stdin.fileno(), os.open(os.devnull, os.O_WRONLY)
    signal.signal(signal.SIGTERM, lambda *_: os.dup2(nowhere, to_far))

    def send() -> None:
        _write(to_far, _line(_START, json.dumps([command, str(Path.cwd()), given]).encode()))
        while data := os.read(from_run, _CHUNK):
            _write(to_far, _line(_DATA, data))
        _write(to_far, _line(_DATA, b""))

    threading.Thread(target=send, daemon=True).start()
    status = _receive(link.stdout, to_run)
    os.dup2(nowhere, to_far)
    with contextlib.suppress(subprocess.TimeoutExpired):
        link.wait(_SECONDS_TO_EXIT)
    if status is None:
        _write(2, f"exarl: {shell[0]} did not reach {host}, or has lost it.\n".encode())
        status = link.returncode or 1
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the solver's core file
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _remote_shell(host: str) -> tuple[list[str], Mapping[str, str | None]]:
    """Return the command that starts the far end, and the variables to set there."""
    far_end = _running("far")
    if "SLURM_JOB_ID" in os.environ:
        options = "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--mpi=none", "--job-name=solver"
        streams = "--input=all", "--output=all", "--error=all"
        # srun passes all variables on, but these two would describe the far end's single task.
        return ["srun", *options, *streams, *far_end], {
            "SLURM_MPI_TYPE": os.environ.get("SLURM_MPI_TYPE"),
            "SLURM_TASKS_PER_NODE": os.environ.get("SLURM_JOB_CPUS_PER_NODE"),  # Open MPI's slots
        }
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # Python itself may need them
        far_end = ["env", f"LD_LIBRARY_PATH={libraries}", *far_end]
    given = {name: x for name, x in os.environ.items() if not _OF_ONE_HOST.fullmatch(name)}
    return ["ssh", "-T", "-o", "BatchMode=yes", host, shlex.join(far_end)], given


def _receive(lines: IO[bytes], to_run: int) -> int | None:
    """Return the solver's exit status, or None if the connection has ended first."""
    for line in lines:
        kind, data = _parsed(line)
        if kind == _EXIT:
            return int(data)
        if kind != _DATA:
            _write(2, line)
        elif data:
            _write(to_run, data)
        else:
            os.close(to_run)
    return None


def far() -> None:
    """The solver's output goes to standard error, and from there into the log."""
    # A scheduler sends these to every step of a job. The run acts on them, and closes its solvers.
    for name in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU"):
        signal.signal(getattr(signal, f"SIG{name}"), lambda *_: None)
    incoming = _Incoming()
    while not incoming.messages:
        if not incoming.read():
            return
    command, folder, given = json.loads(incoming.messages.pop(0)[1])
    if not Path(folder).is_dir():
        sys.exit(f"exarl: this host has no folder {folder}. All hosts must see the same files.")
    for name, value in (given | {"PWD": folder}).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _carry(Launch(place(command, Reservation()), Path(folder), output=2), incoming)


class _Incoming:
    """The messages on standard input."""

    def __init__(self) -> None:
        self.messages: list[tuple[bytes, bytes]] = []
        self._rest = b""

    def read(self) -> bool:
        """Return False once the near end has gone."""
        data = os.read(0, _CHUNK)
        *lines, self._rest = (self._rest + data).split(b"\n")
        self.messages += [_parsed(line + b"\n") for line in lines]
        return bool(data)


def _carry(launch: Launch, incoming: _Incoming) -> None:
    """It never waits for the solver, so that it notices the end of the run if the solver hangs."""
    watched, unsent = [0, launch.from_solver, launch.status], bytearray()
    while True:
        while incoming.messages:
            if not (data := incoming.messages.pop(0)[1]):
                launch.close(patient=True)
                return _write(1, _line(_EXIT, b"0"))
            unsent += data
        readable, writable, _ = select.select(watched, [launch.to_solver] * bool(unsent), [])
        if writable:
            with contextlib.suppress(BlockingIOError):
                del unsent[: os.write(launch.to_solver, unsent)]
        if 0 in readable and not incoming.read():
            launch.close(patient=False)
            return _write(1, _line(_EXIT, b"0"))
        if launch.from_solver in readable:
            _write(1, _line(_DATA, data := os.read(launch.from_solver, _CHUNK)))
            if not data:
                watched.remove(launch.from_solver)
        elif launch.status in readable:
            status = os.read(launch.status, 16) or b"1"
            launch.close(patient=False)
            return _write(1, _line(_EXIT, status))
