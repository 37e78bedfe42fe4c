"""Finds the numbers that loggers write in place of a reading."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exarl_lite.trajectory import Array

LEAST_MARK_OF_A_REWARD = 9999  # as -999 may be a penalty
# What loggers, historians and instruments write for "no reading", with either sign.
_MARKS = np.array(
    [
        *(999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99_999, 99_999.9, 999_999, 9_999_999),
        *(2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32),
        *(1e20, 1e30, 1e35, 9.96921e36, 9.9e37, 9.91e37, 1e38, np.finfo(np.float32).max),
    ],
    np.float32,
)


def marks(values: Array, bounds: Sequence[Array] = (), given: Array | None = None) -> Array:
    """(rows, entries): the usual marks, where they lie far from an entry's other values.

    A value is real if it is one of the entry's `bounds`, or near those that the env has `given`.
    """
    with np.errstate(over="ignore"):
        size = np.abs(values.astype(np.float32, copy=False))
    found = size >= _MARKS.min()
    found[found] = np.isin(size[found], _MARKS)
    for entry in np.flatnonzero(found.any(axis=0)):
        column = values[:, entry].astype(np.float64)
        found[:, entry] &= ~np.isin(column, [bound[entry] for bound in bounds])
        others = np.append(column[~found[:, entry]], () if given is None else given[:, entry])
        if len(others):
            gap = np.maximum(others.min() - column, column - others.max())
            found[:, entry] &= gap > np.ptp(others) / 2
    return found


def marks_in_column(values: Array, bounds: Sequence[float] = ()) -> Array:
    """A column may hold NaN. A negative mark counts if no other value is negative, however wide."""
    found, known = np.zeros(len(values), bool), ~np.isnan(values)
    found[known] = marks(values[known, None], [np.array([x]) for x in bounds])[:, 0]
    negative = values[values < 0]
    if np.isin(-negative.astype(np.float32), _MARKS).all():
        found |= (values < 0) & ~np.isin(values, bounds)
    return found
