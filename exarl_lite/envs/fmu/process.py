"""The worker process of one copy of an FMU. It is started, watched and ended as a solver is."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from exarl_lite import paths
from exarl_lite.envs.fmu.archive import Model, damaged
from exarl_lite.envs.fmu.messages import (
    FAILED,
    REPLY,
    REQUEST,
    RUNNING,
    STARTING,
    TERMINATED,
    Experiment,
    Values,
)
from exarl_lite.envs.solver.logs import close_log, new_log
from exarl_lite.envs.solver.process import SolverProcess
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from exarl_lite.envs.fmu import worker; "
    "worker.serve(sys.argv[1])"
)
_spare: ContextVar[list[FMUProcess] | None] = ContextVar("spare_processes", default=None)


class FMUProcess(SolverProcess):
    def __init__(self, model: Model, logs: Path, timeout: float | None) -> None:
        self.model, self.made_from, self.owner = model, (model.path, logs, timeout), os.getpid()
        self._own_log, self._is_in_episode, self._owes_reply = new_log(logs), False, False
        folders = [entry or str(paths.start_folder()) for entry in sys.path]
        # -u turns off C's buffers too, which would lose the FMU's last words in a crash.
        command = [sys.executable, "-u", "-c", _START, str(model.path), *map(str, folders)]
        super().__init__(command, model.path.parent, self._own_log, timeout)
        try:
            while (reply := self._reply())[0] == STARTING:
                pass
            if reply[0] == FAILED:
                raise damaged(model.path, reply[1].decode(errors="replace"))
        except BaseException:
            self.end()
            raise

    @property
    def is_ready(self) -> bool:
        """False after a failure, and after an exception such as Ctrl-C has cut a call short."""
        return self.is_open and not self._owes_reply

    def begin(self, experiment: Experiment) -> Array:
        """Start an episode, and return the values that it reads."""
        self._size = sum(variable.size for variable in experiment.read)
        if self._is_in_episode:
            self._request(None)
        self._is_in_episode = True
        return self._ask(experiment)[0]

    def step(self, inputs: Values) -> tuple[Array, bool]:
        """Also returns whether the model has terminated."""
        return self._ask(inputs)

    def _request(self, request: Experiment | Values | None) -> None:
        self._owes_reply, data = True, pickle.dumps(request)
        self.send(REQUEST.pack(len(data)) + data)

    def _reply(self) -> tuple[int, bytes]:
        status, size = REPLY.unpack(self.receive(REPLY.size, mid_message=False))
        return status, self.receive(size)

    def _ask(self, request: Experiment | Values) -> tuple[Array, bool]:
        self._request(request)
        status, data = self._reply()
        if status == FAILED:
            raise self.fault(data.decode(errors="replace"), "exception")
        if status not in (RUNNING, TERMINATED) or len(data) != 8 * self._size:
            raise self.fault("has written to a file or to memory that is not its own")
        self._owes_reply = False
        return np.frombuffer(data), status == TERMINATED

    def fault(self, problem: str, kind: str = "refused") -> EnvOutputError:
        """The message names the FMU, in place of the worker's command."""
        output = str(super().fault(problem, kind)).partition(f" {problem}")[2]
        return EnvOutputError(f"The FMU {self.model.path} {problem}{output}", kind)

    def end(self) -> None:
        self.close(patient=not self._owes_reply)
        close_log(self._own_log)

    def release(self) -> None:
        """End the process, unless the next `FMU` may take it over."""
        if (spare := _spare.get()) is not None and self.is_ready:
            spare.append(self)
        else:
            self.end()


@contextlib.contextmanager
def reusing_processes() -> Iterator[None]:
    """An `FMU` that is built inside `with` takes over the process of one that was closed there."""
    token = _spare.set(spare := list[FMUProcess]())
    try:
        yield
    finally:
        _spare.reset(token)
        for process in spare:
            process.end()


def spare_process(path: Path, logs: Path, timeout: float | None) -> FMUProcess | None:
    spare = _spare.get() or []
    if found := next((x for x in spare if x.made_from == (path, logs, timeout)), None):
        spare.remove(found)
    return found
