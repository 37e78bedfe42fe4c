"""The interval at which a log was sampled, and the hour that repeats when clocks are put back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from exarl_lite.logs.log import LogError
from exarl_lite.logs.times import DAY
from exarl_lite.trajectory import Array

HOUR = 3600
# As shares of the usual interval. Times of 2.4 s that are rounded to seconds differ by a quarter.
_JITTER, _NO_GAP, _SAME_INTERVAL = 0.3, 0.5, 0.1
_REGULAR_SHARE = 2 / 3
_STRETCH = 50  # intervals, over which a change of the interval is judged
_RESAMPLE = "Export the log with values interpolated at the interval of the controller"


def is_step(intervals: Array, usual: Array | float) -> Array:
    return np.abs(intervals - usual) < _NO_GAP * usual


def usual_interval(intervals: Array, place: Callable[[int], str], unit: str) -> float:
    """`intervals` are positive, and `place` names the row that ends each. NaN if there are none."""
    if not len(intervals):
        return math.nan
    usual = float(_typical(intervals[None])[0])
    ratio = intervals / usual
    is_near = np.abs(ratio - 1) <= _JITTER
    is_gap = (ratio > 10) | ((ratio > 1.5) & (np.abs(ratio - ratio.round()) < 0.05))
    stretches = intervals[: len(intervals) // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    own = _typical(stretches)
    is_regular = (np.abs(stretches / own[:, None] - 1) <= _JITTER).mean(axis=1) > 0.9
    for index in np.flatnonzero(is_regular & (np.abs(own / usual - 1) > 1.5 * _SAME_INTERVAL))[:1]:
        raise LogError(
            place(index * _STRETCH + _STRETCH // 2),
            f"the rows near here are {own[index]:.4g}{unit} apart, but most are {usual:.4g}{unit} "
            f"apart. {_RESAMPLE}, or leave that part out",
        )
    if (is_near | is_gap).mean() < _REGULAR_SHARE:
        index = int(np.argmin(is_near | is_gap))
        raise LogError(
            place(index),
            f"the rows have no usual interval. This one comes {intervals[index]:.4g}{unit} after "
            f"the one before, and only {is_near.mean():.0%} come about {usual:.4g}{unit} after. A "
            f"historian may store a value only when it changes. {_RESAMPLE}",
        )
    return usual


def _typical(intervals: Array) -> Array:
    """(stretches, intervals) -> the mean of those near the median, which rounding does not bias."""
    median = np.quantile(intervals, 0.5, axis=1, method="lower", keepdims=True)
    return np.mean(intervals, axis=1, where=np.abs(intervals - median) <= median * _NO_GAP * 1.01)


def refuse_other_intervals(names: Sequence[str], intervals: Sequence[float], unit: str) -> None:
    known = [(name, x) for name, x in zip(names, intervals, strict=True) if not math.isnan(x)]
    for name, interval in known[1:]:
        if abs(interval / known[0][1] - 1) > _SAME_INTERVAL:
            raise LogError(
                name,
                f"its rows are {interval:.4g}{unit} apart, but those of {known[0][0]} are "
                f"{known[0][1]:.4g}{unit} apart. A row is one decision of the agent, so export all "
                "files at the same interval",
            )


def may_be_repeated_hour(time: Array | float) -> Array:
    """Clocks are put back at a weekend, at night. 1 January 1970 was a Thursday."""
    since_saturday = (np.asarray(time) - 2 * DAY) % (7 * DAY) / HOUR
    return (since_saturday >= 22) & (since_saturday <= 28)


def repeated_hours(times: Array, differ: Callable[[int, int], bool]) -> list[tuple[float, Array]]:
    """Where local times in the file's order go through an hour twice, with other values.

    Each is the last time of the first pass, and the rows of the second pass.
    """
    rows = np.flatnonzero(~np.isnan(times))
    if len(rows) < 3:
        return []
    if (usual := np.median(np.diff(times[rows]))) < 0:
        rows, usual = rows[::-1], -usual
    ordered, found = times[rows], []
    jumps = is_step(np.diff(ordered) + HOUR, usual) & may_be_repeated_hour(ordered[1:])
    for last in np.flatnonzero(jumps):
        later = ordered[last + 1 :] > ordered[last]
        again = rows[last + 1 :][: np.argmax(later) if later.any() else None]
        twins = np.intersect1d(ordered[: last + 1], times[again], return_indices=True)
        pairs = zip(rows[twins[1]], again[twins[2]], strict=True)
        if not len(twins[0]) or any(differ(*pair) for pair in pairs):
            found.append((float(ordered[last]), again))
    return found
