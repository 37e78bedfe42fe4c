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
_LARGEST_SET_POINT = 10_000  # among the marks. A larger one that never changes is a dead sensor
_NEAR = 0.1  # of a mark's size
_TAIL = 0.05  # of the other values, at each end. They may hold a wild one, which hides no mark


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
        suspects, others = column[found[:, entry]], column[~found[:, entry]]
        own = np.zeros(0) if given is None else given[:, entry]
        found[:, entry] &= np.isin(column, _far(suspects, others, own))
    return found


def _far(suspects: Array, others: Array, given: Array) -> list[float]:
    """Those of the `suspects` that are neither near another value nor among most of them."""
    distinct, counts = np.unique(suspects, return_counts=True)
    if not len(others) and not len(given):
        counts *= (distinct > 0) & (distinct < _LARGEST_SET_POINT)
        if not counts.any():
            return list(distinct)
        others = distinct[[counts.argmax()]]
    usual = given
    if len(others):
        # Rounded inwards, so that the wildest value of a short log is passed over too.
        low = np.quantile(others, _TAIL, method="higher")
        usual = np.append(given, [low, np.quantile(others, 1 - _TAIL, method="lower")])
    usual, known = usual.astype(np.float64), np.append(others, given)
    gap = np.maximum(usual.min() - distinct, distinct - usual.max())
    outside = distinct[gap > np.ptp(usual) / 2]
    return [x for x in outside if np.abs(known - x).min() > _NEAR * abs(x)]


def marks_in_column(values: Array, bounds: Sequence[float] = ()) -> Array:
    """A column may hold NaN. A negative mark counts if no other value is negative, however wide."""
    found, known = np.zeros(len(values), bool), ~np.isnan(values)
    found[known] = marks(values[known, None], [np.array([x]) for x in bounds])[:, 0]
    negative = values[values < 0]
    if np.isin(-negative.astype(np.float32), _MARKS).all():
        found |= (values < 0) & ~np.isin(values, bounds)
    return found
