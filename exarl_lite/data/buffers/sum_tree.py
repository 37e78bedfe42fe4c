"""Sampling in proportion to weights that keep changing, a whole batch at a time."""

from __future__ import annotations

import numpy as np

from exarl_lite.trajectory import Array

_FAN_OUT, _WIDEST_TOP = 16, 4096
_ONES = np.ones(_FAN_OUT)
_RUNNING_SUMS = np.triu(np.ones((_FAN_OUT, _FAN_OUT)))  # as a product it is faster than cumsum


class SumTree:
    """Each level holds the sums of groups of 16 in the level below. The leaves are float32.

    A wide tree costs little more memory than its leaves, and has few levels to walk in Python.
    A change recomputes the sums above it instead of adding a difference, so rounding errors
    cannot pile up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        while size > _WIDEST_TOP or not self._levels:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros(size * _FAN_OUT, float if self._levels else np.float32))
        self._top = np.zeros(size)
        self.leaves = self._levels[0]

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in (*self._levels, self._top))

    @property
    def total(self) -> float:
        return float(self._top.sum())

    def set(self, indices: Array, weights: Array | float) -> None:
        self.leaves[indices] = weights
        for level, above in zip(self._levels, [*self._levels[1:], self._top], strict=True):
            groups = level.reshape(-1, _FAN_OUT)
            indices = indices // _FAN_OUT
            if indices.size >= len(groups):  # cheaper to redo the whole level
                above[: len(groups)] = groups.dot(_ONES)
            else:
                above[indices] = groups.take(indices, axis=0).dot(_ONES)

    def find(self, fractions: Array) -> Array:
        """The index at each fraction of the total weight. Rounding can land on a weight of zero."""
        ends = self._top.cumsum()
        remaining = fractions * ends[-1]
        nodes = np.minimum(ends.searchsorted(remaining, side="right"), len(ends) - 1)
        remaining -= ends.take(nodes) - self._top.take(nodes)
        rows = np.arange(len(nodes)) * _FAN_OUT
        for level in reversed(self._levels):
            weights = level.reshape(-1, _FAN_OUT).take(nodes, axis=0, mode="clip")
            ends = weights.dot(_RUNNING_SUMS)
            child = (ends > remaining[:, None]).argmax(axis=1)
            remaining -= ends.take(rows + child) - weights.take(rows + child)
            nodes = nodes * _FAN_OUT + child
        return nodes
