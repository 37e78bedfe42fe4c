"""This process's place among the ranks. Without a launcher, MPI is never loaded."""

from __future__ import annotations

import array
import ctypes
import faulthandler
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

from exarl_lite.workflows.mpi.launchers import (
    find_launcher,
    hidden_from_children,
    start_mpi,
    without_launcher,
)

T = TypeVar("T")

_SHORTEST_SLEEP, _LONGEST_SLEEP = 2e-5, 0.125
_SECONDS_TO_FINALIZE = 10


class World(NamedTuple):
    rank: int
    size: int
    threads: int  # this rank's share of the cores
    comm: Any = None
    node_rank: int = 0  # among the ranks of this machine
    sharing: tuple[int, ...] = ()  # all ranks on this rank's cores, itself included

    def learners_threads(self, learners: int) -> int:
        """The cores are shared among learners only, as actors wait much of the time."""
        if not self.sharing:
            return self.threads
        return max(1, len(own_cores()) // max(1, sum(rank < learners for rank in self.sharing)))

    def subcommunicator(self, ranks: Sequence[int]) -> Any:
        """A communicator of these ranks. All of them must call this."""
        everyone = self.comm.Get_group()
        group = everyone.Incl(list(ranks))
        comm = self.comm.Create_group(group)
        group.Free()
        everyone.Free()
        return comm

    def on_any_rank(self, holds: bool) -> bool:
        """Whether `holds` is true on any rank. Every rank must call this."""
        if self.size == 1:
            return holds
        count = array.array("i", [0])
        wait_for(self.comm.Iallreduce(own := array.array("i", [holds]), count).Test)
        del own  # MPI needed the buffer until now
        return bool(count[0])

    def from_rank_0(self, value: T) -> T:
        """Returns rank 0's value. Every rank must call this."""
        if self.size == 1:
            return value
        self.on_any_rank(False)  # unlike bcast, this waits without spinning
        shared: T = self.comm.bcast(value)
        return shared

    def abort(self, status: int) -> NoReturn:
        """End every rank by force. The launcher may then report a status of its own."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        self.comm.Abort(status)
        os._exit(status)


def exit_process(status: int) -> NoReturn:
    """Ends this process, whatever its threads do. Every rank must call this."""
    from mpi4py import MPI

    sys.stdout.flush()
    sys.stderr.flush()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)  # MPI may remark on a sum that a failed learner left half done
    faulthandler.dump_traceback_later(_SECONDS_TO_FINALIZE, exit=True, file=nowhere)
    if not MPI.Is_finalized():
        MPI.Finalize()
    # MPICH signs off with its launcher in C's exit. After `_exit` the launcher would kill the other
    # ranks, and report 9. PyDLL keeps the interpreter's lock, so no Python thread runs meanwhile.
    ctypes.PyDLL(None).exit(status)
    os._exit(status)


def own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def lone_comm() -> Any:
    """A communicator of this process alone, for an env that expects one."""
    return start_mpi(find_launcher()).COMM_SELF


@contextmanager
def open_world() -> Iterator[World]:
    cores = own_cores()
    if (launcher := find_launcher()) is None:
        # A shell or a job of one rank may still have a launcher's variables.
        with without_launcher(keep_rank=True):
            yield World(0, 1, len(cores))
        return
    mpi = start_mpi(launcher)
    comm, request = mpi.COMM_WORLD.Idup()  # our messages cannot then meet a simulator's
    wait_for(request.Test)
    comm.Set_errhandler(mpi.ERRORS_RETURN)
    # Ranks that the launcher has bound to cores of their own do not share them.
    node = comm.Split_type(mpi.COMM_TYPE_SHARED, comm.rank)
    places = array.array("i", [0] * 2 * node.size)
    node.Allgather(array.array("i", [comm.rank, cores[0]]), places)
    pairs = zip(places[::2], places[1::2], strict=True)
    sharing = tuple(rank for rank, first_core in pairs if first_core == cores[0])
    threads, node_rank = max(1, len(cores) // len(sharing)), node.rank
    node.Free()
    try:
        with hidden_from_children():
            yield World(comm.rank, comm.size, threads, comm, node_rank, sharing)
    finally:
        comm.Free()


def sleep_after(waited: float) -> float:
    """The sleep grows with the wait, so a short wait stays short and a long one is cheap."""
    return min(max(waited / 16, _SHORTEST_SLEEP), _LONGEST_SLEEP)


def wait_for(
    poll: Callable[[], T | None],
    seconds: float | None = None,
    sleep_for: Callable[[float], float] = sleep_after,
) -> T | None:
    """Poll until the answer is true, sleeping in between: MPI's own waits spin on a core.

    Returns None once `seconds` have passed. `sleep_for` is given the time waited so far.
    """
    started = time.monotonic()
    # The first poll after a message arrives can say no, having only moved MPI on.
    while not (answer := poll() or poll()):
        waited = time.monotonic() - started
        if seconds is not None and waited >= seconds:
            return None
        if pause := sleep_for(waited):
            time.sleep(pause if seconds is None else min(pause, seconds - waited))
        else:
            os.sched_yield()
    return answer
