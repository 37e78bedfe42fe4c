"""Finds out which launcher started this process, and starts the MPI library that goes with it.

With the wrong library, ranks either abort inside MPI_Init or each run alone and report success.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.errors import UsageError

_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
_OPEN_MPI, _MPICH = "Open MPI", "MPICH"
_LIBRARIES = {_OPEN_MPI: ("libmpi.so.40",), _MPICH: ("libmpi.so.12", "libmpich.so.12")}
_PROGRAMS = ("mpiexec", "mpirun", "hydra_", "pmi_proxy", "prte", "orte")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/release")


class Launcher(NamedTuple):
    name: str
    size: int | None  # None where only MPI can tell
    suits: str | None  # the kind of library, if that is known


def find_launcher() -> Launcher | None:
    """None for a lone process. Under `salloc ... mpiexec`, Slurm's variables are not about us."""
    slurm_size = _number("SLURM_STEP_NUM_TASKS")
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        launcher = Launcher("Open MPI's mpiexec", size, _OPEN_MPI)
    elif size := _number("PMI_SIZE", "MV2_COMM_WORLD_SIZE"):
        launcher = Launcher("MPICH's mpiexec or srun --mpi=pmi2", size, _MPICH)
    elif _number("PMIX_RANK") is not None:
        launcher = Launcher("PMIx (as in srun --mpi=pmix)", slurm_size, _OPEN_MPI)
    elif _number("PALS_RANKID") is not None:
        launcher = Launcher("Cray's mpiexec", None, None)
    else:
        launcher = Launcher("srun", slurm_size or 1, None)
    return None if launcher.size == 1 else launcher


def launcher_rank() -> int:
    """Known without MPI, so that just one rank speaks even where MPI cannot start."""
    return _number(*_RANK_VARIABLES) or 0


def start_mpi(launcher: Launcher | None) -> Any:
    """Returns mpi4py's `MPI`, started."""
    try:
        return _start(launcher or Launcher("no launcher", 1, None))
    except UsageError:
        if launcher_rank():
            time.sleep(3)  # or the launcher may end rank 0 before it has said why
        raise


def _start(launcher: Launcher) -> Any:
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        if launcher.suits and (library := _find_library(launcher.suits)):
            os.environ.setdefault("MPI4PY_LIBMPI", library)
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"This needs MPI, but no MPI library loads: {str(error).splitlines()[0]}. "
            "Load your site's MPI, or install the mpich package and use its mpiexec."
        ) from None
    vendor, version = MPI.get_vendor()[0], MPI.Get_library_version().lower()
    if not MPI.Is_initialized():
        if launcher.suits == _OPEN_MPI and vendor == _MPICH and "pmix" not in version:
            raise _mismatch(launcher, vendor)
        MPI.Init_thread()
    if launcher.size not in (None, MPI.COMM_WORLD.size):
        raise _mismatch(launcher, vendor)
    return MPI


def _mismatch(launcher: Launcher, vendor: str) -> UsageError:
    plugin = "pmix" if vendor == _OPEN_MPI else "pmi2"
    return UsageError(
        f"{launcher.name} started {launcher.size or 'several'} ranks, but they cannot find each "
        f"other with the MPI library that loads here, {vendor}. Start with that library's own "
        f"mpiexec or with srun --mpi={plugin}, or set MPI4PY_LIBMPI to the launcher's libmpi."
    )


def _find_library(kind: str) -> str | None:
    """The launcher's own, or else this venv's, or else one that the system can load."""
    for prefix in (*_launcher_prefixes(), Path(sys.prefix)):
        for folder in _LIBRARY_FOLDERS:
            for name in _LIBRARIES[kind]:
                if (path := prefix / folder / name).is_file():
                    return str(path)
    for name in _LIBRARIES[kind]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_LAZY | os.RTLD_LOCAL)
            return name
    return None


def _launcher_prefixes() -> Iterator[Path]:
    """Where the launcher is installed, going by the programs that this process descends from."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            program = Path(f"/proc/{pid}/exe").readlink()
            if program.name.startswith(_PROGRAMS):
                yield from program.parents[1:4]
                return
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdigit()), None)
