"""Refuses, at the start, a replay that would run the machine out of memory hours later."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from exarl_lite.errors import UsageError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MOST_STEPS = 2**31 - 1  # slots are int32


def machine_bytes() -> int:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    return limit


def check_fits(capacity: int, share: float, bytes_per_step: float) -> None:
    """Of the largest `share` that one learner holds. How many are on this machine is not known."""
    needed, available = capacity * share * bytes_per_step, machine_bytes()
    if needed > available or capacity * share > _MOST_STEPS:
        most = int(min(available / bytes_per_step, _MOST_STEPS) / share)
        each = " on a learner" if share < 1 else ""
        raise UsageError(
            f"buffer_capacity is {capacity:,}, which needs {needed / 2**30:,.1f} GiB{each}, but "
            f"this machine has {available / 2**30:,.1f} GiB. Use well under {most:,}."
        )
