"""Where a solver's launcher starts its ranks: on the actor's node, and clear of other copies.

Left alone, each launcher acts as if it were the only one. Open MPI binds every copy to the same
first cores, `mpiexec` spreads over a scheduler's whole allocation, and `srun` waits for the CPUs
that the run itself holds. This module changes that through environment variables where it can.
They also reach a launcher inside a script, and the user's own options override them.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from exarl_lite import variables
from exarl_lite.envs.solver import cores
from exarl_lite.envs.solver.hosts import is_this_host
from exarl_lite.envs.solver.supervisor import SECONDS_TO_END

_LAUNCHER = re.compile(r"(mpiexec|mpirun|orterun|prterun|srun)([.-].*)?")
_MAY_TAKE_A_VALUE = re.compile(r"-(?![a-zA-Z]\d)[^=]*")
_RANKS = re.compile(r"(?<!\S)(?:--?(?:np?|ntasks)[ =]|-n)(\d+)(?!\S)")
_THREADS = re.compile(r"(?<!\S)OMP_NUM_THREADS[ =](\d+)")
_BINDS = re.compile(r"--?(bind|cpu-set|cpu-list|cpus-per-|rankfile|rf$).*|.*:pe[=-].*", re.I)
_BINDERS = ("taskset", "numactl", "hwloc-bind", "likwid-pin")
# With these, a step gets only some of the job's CPUs, and Slurm refuses a mask outside them.
_PICKS_CPUS = re.compile(r"-[cB].*|--(cpu|exact|exclusive|hint|.*-per-(core|socket|task|gpu)).*")
_VARIABLES_THAT_PICK_CPUS = {
    f"SLURM_{x}" for x in ("EXACT", "EXCLUSIVE", "HINT", "THREADS_PER_CORE")
}
_NODE_LIST = re.compile(r"(?<!\S)(?:-w ?|--nodelist[ =])([\w.,-]+)(?!\S)")
_HOST_LIST = re.compile(r"(?<!\S)--?(?:hosts?|H)[ =](\S+)")
_ONE_NODE = re.compile(r"(?<!\S)(?:-N ?|--nodes[ =])1(?!\S)")
_COUNTS_NODES = re.compile(r"-N.*|--(nodes|ntasks-per-n).*")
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
    seconds_to_end: float = SECONDS_TO_END


def place(command: Sequence[str], reservation: cores.Reservation) -> Placement:
    words = list(command)
    at = next((i for i, x in enumerate(words) if _LAUNCHER.fullmatch(Path(x).name)), len(words))
    options = _options(words[at + 1 :])
    ranks = sum(map(int, _RANKS.findall(" ".join(options))))  # 0 if the command does not say
    is_srun = at < len(words) and Path(words[at]).name == "srun"
    changes: dict[str, str | None] = {k: x for k, x in _UNLESS_SET.items() if k not in os.environ}
    if "SLURM_JOB_ID" in os.environ:
        changes |= beside_the_runs_step(own_tasks=is_srun and ranks > 0)
    is_local = _stays_here(options, is_srun=is_srun) and _fits_on_this_node(ranks)
    threads = _threads(words)
    with_threads = {"OMP_NUM_THREADS": variables.original_value("OMP_NUM_THREADS") or str(threads)}
    is_bound = any(Path(x).name in _BINDERS for x in words)

    if is_srun:
        node = os.environ.get("SLURMD_NODENAME", "")
        is_local &= bool(node and ranks)
        words[at + 1 : at + 1] = _nodes_for_srun(options, node if is_local else None)
        is_bound |= any(map(_PICKS_CPUS.fullmatch, options))
        is_bound |= not _VARIABLES_THAT_PICK_CPUS.isdisjoint(os.environ)
        if is_local and not is_bound:
            changes |= with_threads
            if reserved := reservation.take(ranks * threads, cores.of_the_run()):
                changes["SLURM_CPU_BIND"] = f"mask_cpu:{_masks(reserved, threads)}"
        return Placement(words, changes, [])

    if is_local and any(name in os.environ for name in _SCHEDULERS):
        changes |= _WITHOUT_THE_ALLOCATION
    own, usable = cores.of_this_process(), cores.of_the_run()
    if any(map(_BINDS.fullmatch, options)):
        return Placement(words, changes, _cpus(usable))
    changes |= _UNBOUND
    if ranks and is_local and not is_bound:  # unbound ranks inherit the launcher's CPUs
        usable = reservation.take(ranks * threads, usable) or usable
        changes |= with_threads
    elif len(own) >= max(ranks, 2):  # a script may hide a launcher, and so need several cores
        usable = own
    return Placement(words, changes, [] if usable == own else _cpus(usable))


def beside_the_runs_step(*, own_tasks: bool) -> dict[str, str | None]:
    """The variables for an `srun` in the run's job. With `own_tasks`, it says how many it wants."""
    inherited = filter(_OF_THE_RUNS_TASKS.fullmatch, os.environ) if own_tasks else ()
    return _BESIDE_THE_RUNS_STEP | dict.fromkeys(inherited)


def _stays_here(options: Sequence[str], *, is_srun: bool) -> bool:
    """Whether a launcher's options name no host, or only this one, as `{host}` does."""
    named = [x for x in options if (_NAMES_NODES if is_srun else _NAMES_HOSTS).fullmatch(x)]
    found = (_NODE_LIST if is_srun else _HOST_LIST).search(text := " ".join(options))
    if found is None:
        return not named
    names = [x.partition(":")[0] for x in found[1].split(",")]
    return len(named) - len(_ONE_NODE.findall(text)) == 1 and all(map(is_this_host, names))


def _nodes_for_srun(options: Sequence[str], own_node: str | None) -> list[str]:
    """Without `--nodes`, srun adds more of the job's nodes to those that `--nodelist` names."""
    if listed := _NODE_LIST.search(" ".join(options)):
        is_counted = any(map(_COUNTS_NODES.fullmatch, options))
        return [] if is_counted else [f"--nodes={len(set(listed[1].split(',')))}"]
    return ["--nodes=1", f"--nodelist={own_node}"] if own_node else []


def _masks(reserved: Sequence[cores.Core], threads: int) -> str:
    """A mask of CPUs for each rank."""
    of_ranks = (_cpus(reserved[x : x + threads]) for x in range(0, len(reserved), threads))
    return ",".join(hex(sum(1 << cpu for cpu in cpus)) for cpus in of_ranks)


def _options(words: Sequence[str]) -> list[str]:
    """Return a launcher's options, without the arguments of the programs that it starts."""
    options, in_program = [], False
    for before, word in zip(["", *words], words, strict=False):
        is_value = bool(_MAY_TAKE_A_VALUE.fullmatch(before)) and os.sep not in word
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


def _threads(words: Sequence[str]) -> int:
    """Return the threads per rank that the user has asked for, or else 1."""
    given = [*_THREADS.findall(" ".join(words)), variables.original_value("OMP_NUM_THREADS") or ""]
    return next((int(text) for text in given if text.isdigit() and int(text)), 1)


def _cpus(chosen: Sequence[cores.Core]) -> list[int]:
    return sorted(cpu for core in chosen for cpu in core)
