"""This process's place among the ranks. Without a launcher, MPI is never loaded."""

from __future__ import annotations

import array
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

from exarl_lite.errors import UsageError

T = TypeVar("T")

LEARNER_RANK = 0
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
_SHORTEST_SLEEP, _LONGEST_SLEEP = 2e-5, 2e-3


class World(NamedTuple):
    """Rank 0 learns and the rest act. A lone process does both."""

    rank: int
    size: int
    threads: int  # this rank's share of the cores
    comm: Any = None

    @property
    def actors(self) -> int:
        return max(1, self.size - 1)

    def leave(self, status: int) -> NoReturn:
        """End this process, with every other rank doing the same. No thread can hold it up."""
        from mpi4py import MPI

        sys.stdout.flush()
        sys.stderr.flush()
        MPI.Finalize()
        os._exit(status)

    def abort(self, status: int) -> NoReturn:
        """End every rank by force. The launcher may then report its own status, though never 0."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        self.comm.Abort(status)
        os._exit(status)


def launcher_rank() -> int:
    """Known without MPI, so that just one rank speaks even where MPI cannot start."""
    return _first_number(_RANK_VARIABLES) or 0


def _first_number(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdigit()), None)


@contextmanager
def joined() -> Iterator[World]:
    cores = sorted(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    launched = _first_number((*_SIZE_VARIABLES, "SLURM_STEP_NUM_TASKS"))
    size_untold = launched is None and _first_number(("PMIX_RANK", "PALS_RANKID")) is not None
    if (launched or 1) == 1 and not size_untold:
        yield World(0, 1, len(cores))
        return
    mpi = _start_mpi(launched)
    comm, request = mpi.COMM_WORLD.Idup()  # our messages cannot then meet a simulator's
    wait_for(request.Test)
    # Ranks that the launcher has bound to cores of their own do not share them.
    node = comm.Split_type(mpi.COMM_TYPE_SHARED)
    first_cores = array.array("i", [0] * node.size)
    node.Allgather(array.array("i", cores[:1]), first_cores)
    node.Free()
    try:
        yield World(comm.rank, comm.size, max(1, len(cores) // first_cores.count(cores[0])), comm)
    finally:
        comm.Free()


def _start_mpi(launched: int | None) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"Started by an MPI launcher, but no MPI library loads: {str(error).splitlines()[0]}. "
            "Load your site's MPI, or install the mpich package and use its mpiexec."
        ) from None
    if launched is not None and MPI.COMM_WORLD.size != launched:
        raise UsageError(
            f"The launcher started {launched} ranks, but {MPI.get_vendor()[0]} sees "
            f"{MPI.COMM_WORLD.size}, so they belong to different MPIs. Use this library's own "
            "mpiexec, or set MPI4PY_LIBMPI to the launcher's libmpi."
        )
    return MPI


def wait_for(poll: Callable[[], T | None], timeout: float | None = None) -> T:
    """Poll until the answer is true, sleeping in between: MPI's own waits spin on a core.

    The sleep grows with the wait, so it adds little to a short wait and costs little in a long one.
    """
    started = time.monotonic()
    # The first poll after a message arrives can say no, having only moved MPI on.
    while not (answer := poll() or poll()):
        waited = time.monotonic() - started
        if timeout is not None and waited > timeout:
            raise TimeoutError
        time.sleep(min(max(waited / 16, _SHORTEST_SLEEP), _LONGEST_SLEEP))
    return answer
