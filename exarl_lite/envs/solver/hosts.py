"""Which hosts a copy of a solver runs on."""

from __future__ import annotations

import functools
import os
import re
import reprlib
import socket
import subprocess
from typing import Any

from exarl_lite.errors import UsageError

_ONE = r"\w[\w.-]*(:\d+)?"  # mpiexec takes the number of a host's slots after a colon
_GROUP = re.compile(rf"{_ONE}(,{_ONE})*")
_SECONDS_FOR_SCONTROL = 60


def this_host() -> str:
    """Slurm may have a name of its own for the node, and `srun` takes only that."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def hosts_of(copy: int, actors: int, given: Any) -> str:
    """Return the copy's hosts, with commas between them. `given` is the option `hosts`.

    A copy for which none are left shares those of its actor's first copy. An actor steps one copy
    at a time, so the two never compute at once.
    """
    if given is None:
        return this_host()
    if type(given) is int and given > 0:
        groups = _from_the_job(given, actors)
    elif isinstance(given, list | tuple) and all(map(_is_group, given)):
        if len(groups := list(given)) < actors:
            raise UsageError(
                f"The Solver's hosts need an entry for each actor, but have {len(groups)} for "
                f"{actors}. Add hosts, or start fewer ranks. To share a host, name it twice."
            )
    else:
        raise UsageError(
            'The Solver\'s hosts must be a list such as ["node1", "node2,node3"], or the number of '
            f"a Slurm job's nodes that each copy gets, but are {reprlib.repr(given)}."
        )
    return groups[copy if copy < len(groups) else copy % actors]


def first_of(hosts: str) -> str:
    return re.split("[,:]", hosts)[0]


def is_this_host(name: str) -> bool:
    own = socket.gethostname()
    return name in (this_host(), own, own.partition(".")[0], "localhost")


def _is_group(entry: Any) -> bool:
    return isinstance(entry, str) and _GROUP.fullmatch(entry) is not None


def _from_the_job(count: int, actors: int) -> list[str]:
    if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
        raise UsageError(
            f"The Solver's hosts is {count}, which counts nodes of a Slurm job, but this is no "
            "job. Submit it, or set hosts in env_kwargs to a list of names or to null."
        )
    nodes = _expanded(listed)[1:]  # the first has the learner
    if len(nodes) < count * actors:
        raise UsageError(
            f"The Solver's hosts is {count}, so the job needs {1 + count * actors} nodes: one for "
            f"the run, and {count} for each of {actors} actors. It has {1 + len(nodes)}."
        )
    return [",".join(nodes[x : x + count]) for x in range(0, len(nodes) - count + 1, count)]


@functools.cache
def _expanded(listed: str) -> list[str]:
    """Slurm writes its lists in short, as in node[01-04,07]."""
    command = ["scontrol", "show", "hostnames", listed]
    try:
        return subprocess.check_output(command, text=True, timeout=_SECONDS_FOR_SCONTROL).split()
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(f"The Solver cannot list the job's nodes: {error}") from None
