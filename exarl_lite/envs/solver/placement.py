"""Where a solver's launcher starts its ranks: on the actor's node, and clear of other copies.

Left alone, each launcher acts as if it were the only one. Open MPI binds every copy to the same
first cores, `mpiexec` spreads over a scheduler's whole allocation, and `srun` waits for the CPUs
that the run itself holds. This module changes that through environment variables where it can.
They also reach a launcher inside a script, and the user's own options override them.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from exarl_lite import variables
from exarl_lite.envs.solver import cores

_LAUNCHER = re.compile(r"(mpiexec|mpirun|orterun|prterun|srun)([.-].*)?")
_RANKS = re.compile(r"(?<!\S)(?:--?(?:np?|ntasks)[ =]|-n)(\d+)(?!\S)")
_THREADS = re.compile(r"(?<!\S)OMP_NUM_THREADS[ =](\d+)")
_BINDS = re.compile(r"--?(bind-to|cpu-set|cpu-list|cpus-per-|rankfile|rf$).*|.*:pe[=-].*", re.I)
_NAMES_HOSTS = re.compile(r"--?(hosts?|hostfile|machinefile|H|f|ppn|N|npernode|pernode)(=.*)?")
_NAMES_NODES = re.compile(r"-[NwrxF].*|--(nodes|nodelist|nodefile|relative|exclude|ntasks-per-n).*")

_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",  # Open MPI 4
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # Open MPI 5
    # The run's own launcher passes its options down in these.
    "OMPI_MCA_rmaps_base_mapping_policy": None,
    "OMPI_MCA_hwloc_base_cpu_list": None,
}
_UNLESS_SET = {
    "I_MPI_PIN": "0",
    "MV2_ENABLE_AFFINITY": "0",
    # Otherwise, ranks spin while they wait for an action, and an evaluation env mostly waits.
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
_SCHEDULERS = ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PE_HOSTFILE")
_WITHOUT_THE_ALLOCATION = {
    "HYDRA_RMK": "user",
    "OMPI_MCA_ras": "^slurm,lsf,tm,gridengine",
    "PRTE_MCA_ras": "^slurm,lsf,pbs,gridengine",
}
_BESIDE_THE_RUNS_STEP = {
    "SLURM_OVERLAP": "1",
    "SLURM_EXPORT_ENV": "ALL",  # so that the paths of the pipes get through
    # Steps that overlap would be bound to the same CPUs.
    "SLURM_CPU_BIND": "none",
    **dict.fromkeys(("SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_VERBOSE")),
}
# These describe the run's tasks, and srun would apply them to the solver's.
_OF_THE_RUNS_TASKS = re.compile(r"S(LURM|RUN)_((CPUS|TRES)_PER_TASK|NTASKS_PER_.*|DISTRIBUTION)")


class Placement(NamedTuple):
    command: list[str]
    variables: dict[str, str | None]  # None unsets a variable
    cpus: list[int]  # if empty, the solver inherits this process's


def place(command: Sequence[str], until: contextlib.ExitStack) -> Placement:
    """The cores that it reserves are released when `until` closes."""
    words = list(command)
    at = next((i for i, x in enumerate(words) if _LAUNCHER.fullmatch(Path(x).name)), len(words))
    options = _options(words[at + 1 :])
    ranks = sum(map(int, _RANKS.findall(" ".join(options))))  # 0 if the command does not say
    changes: dict[str, str | None] = {k: x for k, x in _UNLESS_SET.items() if k not in os.environ}
    if "SLURM_JOB_ID" in os.environ:
        changes |= _BESIDE_THE_RUNS_STEP
    is_local = _fits_on_this_node(ranks)

    if at < len(words) and Path(words[at]).name == "srun":
        node = os.environ.get("SLURMD_NODENAME")
        if ranks:
            changes |= dict.fromkeys(filter(_OF_THE_RUNS_TASKS.fullmatch, os.environ))
        if node and ranks and is_local and not any(map(_NAMES_NODES.fullmatch, options)):
            words[at + 1 : at + 1] = "--nodes=1", f"--nodelist={node}"
        return Placement(words, changes, [])

    is_local &= not any(map(_NAMES_HOSTS.fullmatch, options))
    if is_local and any(name in os.environ for name in _SCHEDULERS):
        changes |= _WITHOUT_THE_ALLOCATION
    own, usable = cores.of_this_process(), cores.of_the_run()
    if any(map(_BINDS.fullmatch, options)):
        return Placement(words, changes, _cpus(usable))
    changes |= _UNBOUND
    if ranks and is_local and _is_open_mpi(words[at]):
        threads = _threads(words)
        if reserved := cores.reserve(ranks * threads, usable, until):
            usable = reserved
        changes["OMP_NUM_THREADS"] = variables.original_value("OMP_NUM_THREADS") or str(threads)
    elif len(own) >= max(ranks, 2):  # a script may hide a launcher, and so need several cores
        usable = own
    return Placement(words, changes, [] if usable == own else _cpus(usable))


def _options(words: Sequence[str]) -> list[str]:
    """Return a launcher's options, without the arguments of the programs that it starts."""
    options, in_program = [], False
    for before, word in zip(["", *words], words, strict=False):
        is_value = before.startswith("-") and "=" not in before and os.sep not in word
        in_program = word != ":" and (in_program or (not is_value and bool(shutil.which(word))))
        options += [word] * (not in_program)
    return options


def _fits_on_this_node(ranks: int) -> bool:
    """If it does not fit, its launcher may spread it over the job's nodes."""
    if os.environ.get("SLURM_JOB_NUM_NODES") == "1":
        return True
    if (cpus := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        return ranks <= int(cpus)
    return ranks <= (os.cpu_count() or 1)


def _is_open_mpi(launcher: str) -> bool:
    path = Path(shutil.which(launcher) or launcher)
    return any((x.parent / "ompi_info").exists() for x in (path, path.resolve()))


def _threads(words: Sequence[str]) -> int:
    """Return the threads per rank that the user has asked for, or else 1."""
    given = [*_THREADS.findall(" ".join(words)), variables.original_value("OMP_NUM_THREADS") or ""]
    return next((int(text) for text in given if text.isdigit() and int(text)), 1)


def _cpus(chosen: Sequence[cores.Core]) -> list[int]:
    return sorted(cpu for core in chosen for cpu in core)
