"""The process that runs one copy of an FMU. `process.py` is the other end.

It unpacks the FMU once, but never loads it. Each episode runs in a fork, which loads the FMU's
library afresh. So no global variable outlives an episode, and no FMU has to support a reset or a
second instance.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import pickle
import signal
import threading
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from exarl_lite import variables
from exarl_lite.envs.fmu.messages import FAILED, REPLY, REQUEST, RUNNING, STARTING, TERMINATED

if TYPE_CHECKING:
    from exarl_lite.envs.fmu.simulation import Simulation

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.05


class _Pipes:
    """Requests are not read ahead, because this process and its forks take turns at reading."""

    def __init__(self) -> None:
        requests = Path(os.environ["EXARL_TO_SOLVER"])
        self.folder = requests.parent  # the supervisor removes it, however the run ends
        self._requests = os.open(requests, os.O_RDONLY)
        self._replies = Path(os.environ["EXARL_FROM_SOLVER"]).open("wb")  # noqa: SIM115

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := os.read(self._requests, size - len(data))):
                raise EOFError
            data += piece
        return data

    def receive(self) -> Any:
        """Returns None too if the env has closed."""
        try:
            return pickle.loads(self._read(*REQUEST.unpack(self._read(REQUEST.size))))
        except EOFError:
            return None

    def reply(self, status: int, data: bytes = b"") -> None:
        self._replies.write(REPLY.pack(status, len(data)) + data)
        self._replies.flush()

    def fail(self, problem: str) -> None:
        self.reply(FAILED, problem.rstrip(". \n").encode(errors="replace"))


@contextlib.contextmanager
def _showing_life(pipes: _Pipes) -> Iterator[None]:
    """The env's timeout is meant for the model's calls, and may be shorter than unpacking takes."""

    def repeat() -> None:
        while not done.is_set():
            pipes.reply(STARTING)
            done.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE)

    done, thread = threading.Event(), threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def serve(path: str) -> None:
    # A scheduler sends these to every process of a job. The run then finishes its step and saves.
    for name in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU"):
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    pipes = _Pipes()
    unpacked, work = pipes.folder / "fmu", pipes.folder / "work"
    try:
        # NumPy's threads would only cost time here.
        with _showing_life(pipes), variables.set_to({"OPENBLAS_NUM_THREADS": "1"}):
            import fmpy

            from exarl_lite.envs.fmu.simulation import simulation_of

            fmpy.extract(path, unpacked)
    except OSError as error:
        raise SystemExit(f"It cannot be unpacked in {pipes.folder}: {error.strerror}.") from None
    except Exception as error:
        return pipes.fail(str(error))
    work.mkdir()
    os.chdir(work)  # so that copies do not overwrite each other's files
    pipes.reply(RUNNING)
    is_over = mmap.mmap(-1, 1)  # set by the fork, as an FMU may itself exit with any status
    while (experiment := pipes.receive()) is not None:
        is_over[0] = False
        if (fork := os.fork()) == 0:
            try:
                _run_episode(pipes, functools.partial(simulation_of, unpacked, experiment), is_over)
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        if not is_over[0]:
            _exit_with(code)
    return None


def _run_episode(pipes: _Pipes, start: Callable[[], Simulation], is_over: mmap.mmap) -> None:
    simulation, status = None, RUNNING
    try:
        simulation = start()
        while True:
            pipes.reply(status, array("d", simulation.read()).tobytes())
            if (inputs := pipes.receive()) is None:
                break
            status = TERMINATED if simulation.step(inputs) else RUNNING
    except Exception as error:
        when = f"at time {simulation.time:g}" if simulation else "at the start of an episode"
        return pipes.fail(f"failed {when}: {error}")
    is_over[0] = True  # the episode is complete, even if the FMU fails to clean up
    return simulation.end()


def _exit_with(code: int) -> NoReturn:
    """End as the fork did, so that the env reports its status or its signal."""
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
