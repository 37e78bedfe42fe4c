"""Refuses, at the start, a replay that would run the machine out of memory hours later."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from exarl_lite.errors import UsageError

_MOST_STEPS = 2**31 - 1  # slots are int32


def machine_bytes(root: Path = Path("/")) -> int:
    """Its memory, or the least limit of our control group and those above it, as under Slurm."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limit = min(limit, int(file.read_text()))
    return limit


def _limit_files(root: Path) -> Iterator[Path]:
    groups = {"": "/", "memory": "/"}  # by controller; version 2 names none
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[controller].lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controller / x / name for x in (own, *own.parents))


def check_fits(capacity: int, filled: int, share: float, bytes_per_step: float) -> None:
    """Of the largest `share` that one learner holds. How many are on this machine is not known.

    `filled` is as much of `capacity` as the run is expected to use.
    """
    needed, available = filled * share * bytes_per_step, machine_bytes()
    if needed > available or filled * share > _MOST_STEPS:
        most = int(min(available / bytes_per_step, _MOST_STEPS) / share)
        each = " on a learner" if share < 1 else ""
        used = f", and the run fills about {filled:,} of it" if filled < capacity else ""
        raise UsageError(
            f"buffer_capacity is {capacity:,}{used}, which needs {needed / 2**30:,.1f} GiB{each}, "
            f"but this machine has {available / 2**30:,.1f} GiB. Use well under {most:,}."
        )
