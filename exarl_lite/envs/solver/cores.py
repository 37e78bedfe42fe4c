"""Which of a node's cores a solver may use, and which of them no other copy has taken.

A core is a set of CPUs, as Linux numbers them: one for each of its hardware threads.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from pathlib import Path

from exarl_lite.ancestors import launcher_above

Core = frozenset[int]

# A reservation is a name in Linux's abstract namespace of sockets. It leaves no file, ends with its
# process, and holds among all the runs on a node. Nothing listens on it.
_RESERVATION = "\0exarl_lite-core-{}"
_SECONDS_FOR_A_TURN = 1.0


def of_this_process() -> list[Core]:
    """The list is empty on a system that cannot bind a process."""
    return _cores(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def of_the_run() -> list[Core]:
    """Return this process's cores, followed by the others that its launcher has on this node."""
    if not (own := of_this_process()):
        return []
    cpus: set[int] = set()
    if launcher := launcher_above():
        with contextlib.suppress(OSError):
            cpus = os.sched_getaffinity(launcher.pid)
    elif os.environ.get("SLURM_CPU_BIND_TYPE", "").startswith("mask"):
        for text in re.findall("0x[0-9a-fA-F]+", os.environ.get("SLURM_CPU_BIND_LIST", "")):
            mask = int(text, 16)
            cpus |= {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
    own_cpus = frozenset().union(*own)
    return sorted(_cores(cpus | own_cpus), key=own_cpus.isdisjoint)


class Reservation:
    """The cores of one copy. It keeps them from one start of its solver to the next."""

    def __init__(self) -> None:
        self._cores: list[Core] = []
        self._held = contextlib.ExitStack()

    def take(self, count: int, among: list[Core]) -> list[Core]:
        """Return `count` cores, or none if too few are free."""
        if len(self._cores) != count:
            self.release()
            self._cores = _reserve(count, among, self._held)
        return self._cores

    def release(self) -> None:
        self._held.close()
        self._cores = []


def _reserve(count: int, among: list[Core], until: contextlib.ExitStack) -> list[Core]:
    taken: list[Core] = []
    with contextlib.ExitStack() as turn, contextlib.ExitStack() as held:
        # Without turns, two copies could each take half of the last cores, and both give up.
        deadline = time.monotonic() + _SECONDS_FOR_A_TURN
        while not _takes("turn", turn) and time.monotonic() < deadline:
            time.sleep(0.002)
        for core in among:
            taken += [core] * _takes(min(core), held)
            if len(taken) == count:
                until.enter_context(held.pop_all())
                return taken
    return []


def _takes(name: int | str, until: contextlib.ExitStack) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
        attempt.enter_context(socket.socket(socket.AF_UNIX)).bind(_RESERVATION.format(name))
        until.enter_context(attempt.pop_all())
        return True
    return False


def _cores(cpus: set[int]) -> list[Core]:
    """The order is reversed, because a launcher binds the learners to the first cores."""
    found: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        siblings = str(cpu)
        with contextlib.suppress(OSError):
            path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            siblings = path.read_text()
        found.setdefault(siblings, set()).add(cpu)
    return [frozenset(core) for core in reversed(found.values())]
