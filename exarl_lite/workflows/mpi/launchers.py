"""Finds out which launcher started this process, and starts the MPI library that goes with it.

With the wrong library, ranks either abort inside MPI_Init or each run alone and report success.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.ancestors import launcher_above
from exarl_lite.errors import UsageError

_OPEN_MPI, _MPICH = "Open MPI", "MPICH"
_LIBRARIES = {_OPEN_MPI: ("libmpi.so.40",), _MPICH: ("libmpi.so.12", "libmpich.so.12")}
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/release")


# A launcher sets these for its ranks. A program that finds them tries to join the job.
_LAUNCHER_VARIABLE = re.compile(
    r"(PMI|PMI2|PMIX|PALS|ALPS|HYDI|PRTE|MV2_COMM_WORLD)_(?!MCA_).*|MPI_LOCAL(NRANKS|RANKID)"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT|CC$|CXX$|FC$).*"
    r"|OMPI_MCA_(ess|orte|prte|pmix|mpi_oversubscribe|initial_wdir|num_procs|shmem_RUNTIME).*"
)
_RANK_VARIABLE = re.compile(
    r"PMI_(RANK|SIZE)|PMIX_RANK|(OMPI|MV2)_COMM_WORLD_.*|MPI_LOCAL.*|PALS_RANKID|ALPS_APP_PE"
)
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int | None  # None where only MPI can tell
    library: str | None  # the kind of MPI library that it needs, if known
    native: str = ""  # a size of 1 is believed only if the library's version has this word


def find_launcher() -> Launcher | None:
    """None for a lone process."""
    launcher = _launcher()
    return None if launcher.size == 1 else launcher


def launcher_rank() -> int:
    """Needs no MPI, so that just one rank prints even where MPI cannot start."""
    return launcher.rank if (launcher := find_launcher()) else 0


def _launcher() -> Launcher:
    """The innermost launcher. Under `salloc ... mpiexec`, that is mpiexec and not Slurm."""
    slurm_size = _number("SLURM_STEP_NUM_TASKS")
    if _hidden_launchers:
        return _NO_LAUNCHER
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        return Launcher("Open MPI's mpiexec", _number("OMPI_COMM_WORLD_RANK") or 0, size, _OPEN_MPI)
    if _typed_in_sruns_shell() and not any(_launcher_prefixes()):
        return _NO_LAUNCHER
    if size := _number("PMI_SIZE", "MV2_COMM_WORLD_SIZE"):
        rank = _number("PMI_RANK", "MV2_COMM_WORLD_RANK") or 0
        return Launcher("MPICH's mpiexec or srun --mpi=pmi2", rank, size, _MPICH)
    for variable, launcher in {
        "PMI_ID": Launcher("MPICH's mpiexec -pmi-port", 0, None, _MPICH, "mpich"),
        "PMIX_RANK": Launcher("PMIx (as in srun --mpi=pmix)", 0, slurm_size, _OPEN_MPI),
        "PALS_RANKID": Launcher("Cray's mpiexec", 0, None, None),
        "ALPS_APP_PE": Launcher("Cray's aprun", 0, None, None, "cray"),
    }.items():
        if (number := _number(variable)) is not None:
            return launcher._replace(rank=number)
    return Launcher("srun", _number("SLURM_PROCID") or 0, slurm_size or 1, None)


_NO_LAUNCHER = Launcher("no launcher", 0, 1, None)
_hidden_launchers: list[Launcher] = []  # those that `without_launcher` has set aside


def _typed_in_sruns_shell() -> bool:
    """The shell of `srun --pty bash` is the task. It gives each command a process group."""
    if "SLURM_PTY_PORT" not in os.environ:  # the tasks of a nested srun inherit it too
        return False
    try:
        return os.getpgid(_number("SLURM_TASK_PID") or -1) != os.getpgrp()
    except OSError:
        return True


@contextlib.contextmanager
def hidden_from_children(*, keep_rank: bool = True) -> Iterator[None]:
    """Hides the launcher's variables, so that an MPI program that an env starts runs alone.

    With `keep_rank`, `os.environ` still gives the rank, by which envs often name their files.
    """
    launched = any(map(_RANK_VARIABLE.fullmatch, os.environ)) or "PMI_ID" in os.environ
    hidden = {
        name: x for name, x in os.environ.items() if launched and _LAUNCHER_VARIABLE.fullmatch(name)
    }
    for name in hidden:
        if keep_rank and _RANK_VARIABLE.fullmatch(name):
            os.unsetenv(name)
        else:
            del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def without_launcher(*, keep_rank: bool = False) -> Iterator[None]:
    """For work that one rank does alone. If its env starts MPI, that must not wait for the rest."""
    launcher = _launcher()
    _choose_library(launcher)
    _hidden_launchers.append(launcher)
    try:
        with hidden_from_children(keep_rank=keep_rank):
            yield
    finally:
        _hidden_launchers.pop()


def start_mpi(launcher: Launcher | None) -> Any:
    """Returns mpi4py's `MPI`, started."""
    try:
        return _start(launcher or _NO_LAUNCHER)
    except UsageError:
        if launcher_rank():
            time.sleep(3)  # or the launcher may end rank 0 before it has said why
        raise


def _choose_library(launcher: Launcher) -> None:
    wanted = launcher.library and "mpi4py.MPI" not in sys.modules
    if wanted and (library := _find_library(str(launcher.library))):
        os.environ.setdefault("MPI4PY_LIBMPI", library)


def _start(launcher: Launcher) -> Any:
    import mpi4py

    _choose_library(launcher)
    if "mpi4py.MPI" not in sys.modules:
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
        if launcher.library == _OPEN_MPI and vendor == _MPICH and "pmix" not in version:
            raise _mismatch(launcher, vendor)
        MPI.Init_thread(getattr(MPI, f"THREAD_{_thread_level(mpi4py.rc).upper()}"))
    size = MPI.COMM_WORLD.size
    alone_by_mistake = size == 1 and (launcher.rank or launcher.native not in version)
    if launcher is not _NO_LAUNCHER and (launcher.size not in (None, size) or alone_by_mistake):
        raise _mismatch(launcher, vendor)
    return MPI


def _thread_level(options: Any) -> str:
    """The level that mpi4py would choose, had it started MPI itself."""
    threads = os.environ.get("MPI4PY_RC_THREADS", options.threads)
    level = str(os.environ.get("MPI4PY_RC_THREAD_LEVEL") or options.thread_level).lower()
    if level not in _THREAD_LEVELS:
        raise UsageError(f"MPI4PY_RC_THREAD_LEVEL is {level!r}. Use {', '.join(_THREAD_LEVELS)}.")
    return "single" if str(threads).lower() in ("0", "false", "no", "n", "off") else level


def _mismatch(launcher: Launcher, vendor: str) -> UsageError:
    plugin = "pmix" if vendor == _OPEN_MPI else "pmi2"
    return UsageError(
        f"{launcher.name} started {launcher.size or 'several'} ranks, but they cannot find each "
        f"other with the MPI library that loads here, {vendor}. Start with that library's own "
        f"mpiexec or with srun --mpi={plugin}, or set MPI4PY_LIBMPI to the launcher's libmpi."
    )


def _find_library(kind: str) -> str | None:
    """Prefers the launcher's own library, then this venv's, and then the system's."""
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
    if launcher := launcher_above():
        yield from launcher.program.parents[1:4]


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdigit()), None)
