"""The numbers in an env's `info`, summed up over an episode or a rollout."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

MOST_KEYS = 32
MOST_DEPTH, _LONGEST_KEY = 3, 100
LARGEST = 1e150  # so that sums stay finite
INITIAL_ACTION = "initial_action"  # a key that `reset` may give
DURATION = "step_duration"  # the key of a step's length, in units of the usual one
_NUMBERS: Any = (float, int, np.floating, np.integer, np.bool_)

# By key: the sum, the count of steps that had it, and the last, least and largest value.
Totals = dict[str, list[float]]


def numbers_in(
    info: Any, prefix: str = "", depth: int = 1, *, huge_too: bool = False
) -> Iterator[tuple[str, float]]:
    """Yield the finite numbers with their keys. A nested dict's keys are joined by dots.

    With `huge_too`, infinity counts as `LARGEST`.
    """
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, np.ndarray) and value.size == 1 and key != "action_mask":
            value = value.item()
        if isinstance(value, _NUMBERS) and not isinstance(value, np.timedelta64):
            number = value if isinstance(value, int) else float(value)  # an int may exceed a float
            if -LARGEST < number < LARGEST:
                yield printable(f"{prefix}{key}"), float(number)
            elif huge_too and (number > 0 or number < 0):
                yield printable(f"{prefix}{key}"), LARGEST if number > 0 else -LARGEST
        elif depth < MOST_DEPTH and isinstance(value, Mapping):
            for name, number in numbers_in(value, f"{prefix}{key}.", depth + 1, huge_too=huge_too):
                yield tagged(name) if name[len(prefix) :] in info else name, number


def printable(key: str) -> str:
    """Return a name for logs and the screen. Different keys get different names."""
    return key if len(key) <= _LONGEST_KEY and key.isprintable() else tagged(key)


def tagged(key: str) -> str:
    """Return the key's beginning, followed by a checksum of the whole key."""
    tag = f"-{zlib.crc32(key.encode(errors='backslashreplace')):08x}"
    shown = key if key.isprintable() else re.sub(r"[^\w ./-]", "_", key)
    return shown[: _LONGEST_KEY - len(tag)] + tag


def add(
    totals: Totals, key: str, total: float, count: float, last: float, least: float, most: float
) -> None:
    """One key beyond the limit is kept, so that the leader can tell that there are too many."""
    if (entry := totals.get(key)) is not None:
        entry[0] += total
        entry[1] += count
        entry[2] = last
        if least < entry[3]:
            entry[3] = least
        if most > entry[4]:
            entry[4] = most
    elif len(totals) <= MOST_KEYS:
        totals[key] = [total, count, last, least, most]


def summed_up(episodes: Iterable[Totals]) -> dict[str, dict[str, float]]:
    """For each key, the mean and extremes over steps, and the mean of the episodes' last values."""
    by_key: dict[str, list[list[float]]] = {}
    for totals in episodes:
        for key, entry in totals.items():
            by_key.setdefault(key, []).append(entry)
    return {
        key: {
            "mean": sum(x[0] for x in entries) / sum(x[1] for x in entries),
            "last": fmean(x[2] for x in entries),
            "min": min(min(x[2:]) for x in entries),
            "max": max(max(x[2:]) for x in entries),
        }
        for key, entries in list(by_key.items())[: MOST_KEYS + 1]
    }
