"""Starts a solver under `supervisor.py`, with two pipes to it.

The pipes are named, because a launcher passes variables on to its ranks, but not open files.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from exarl_lite import forks
from exarl_lite.envs.solver.placement import Placement
from exarl_lite.envs.solver.supervisor import SECONDS_TO_FINISH

TO_SOLVER, FROM_SOLVER = "EXARL_TO_SOLVER", "EXARL_FROM_SOLVER"
_SECONDS_TO_CLOSE = 10.0 + SECONDS_TO_FINISH
_UNBUFFERED = "GFORTRAN_UNBUFFERED_PRECONNECTED"  # keeps the last output before a crash


class Launch:
    """The supervisor ends the solver even if this process is killed.

    `to_solver` and `from_solver` are descriptors that do not block. The solver's exit status can
    be read from `status` once it has ended. What it prints goes to the descriptor `output`.
    """

    def __init__(self, placed: Placement, folder: Path, output: int) -> None:
        self._pipes = contextlib.ExitStack()
        private = Path(tempfile.mkdtemp(prefix="exarl-"))
        paths = {TO_SOLVER: private / "to", FROM_SOLVER: private / "from"}
        for path in paths.values():
            os.mkfifo(path, 0o600)
        # With O_RDWR, a write to a solver that has ended raises no SIGPIPE.
        self.to_solver = self._kept(os.open(private / "to", os.O_RDWR | os.O_NONBLOCK))
        self.from_solver = self._kept(os.open(private / "from", os.O_RDONLY | os.O_NONBLOCK))
        (status, its_status), (its_input, to_supervisor) = os.pipe(), os.pipe()
        self.status, self._to_supervisor = self._kept(status), self._kept(to_supervisor)
        self._pipes.enter_context(forks.undone_in_children(self._pipes.close))
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
        values = {**placed.variables, **paths}
        # Popen's `env` argument would bring back the variables that are hidden from children.
        variables = ["env", *(f"-u{name}" for name, x in values.items() if x is None)]
        variables += [f"{name}={x}" for name, x in values.items() if x is not None]
        variables += [f"{_UNBUFFERED}=y"] * (_UNBUFFERED not in os.environ)
        arguments = [str(private), str(its_status), ",".join(map(str, placed.cpus))]
        arguments.append(str(placed.seconds_to_end))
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

    def _kept(self, descriptor: int) -> int:
        self._pipes.callback(os.close, descriptor)
        return descriptor

    def close(self, *, patient: bool) -> None:
        """With `patient`, the solver gets a moment to end by itself."""
        if self.is_open and patient and self.is_running:
            with contextlib.suppress(OSError):
                os.write(self._to_supervisor, b"p")
        with contextlib.ExitStack() as stack, contextlib.suppress(subprocess.TimeoutExpired):
            if self.is_open:  # without a reader, its request for an episode would raise SIGPIPE
                stack.callback(os.close, os.dup(self.from_solver))
            self._to_supervisor = -1
            self._pipes.close()
            self._supervisor.wait(_SECONDS_TO_CLOSE)

    @property
    def is_open(self) -> bool:
        return self._to_supervisor >= 0

    @property
    def is_running(self) -> bool:
        return self._supervisor.poll() is None
