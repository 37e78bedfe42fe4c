"""Sampling in proportion to weights that keep changing, a whole batch at a time."""

from __future__ import annotations

import numpy as np

from exarl_lite.trajectory import Array


class SumTree:
    """Node i is the sum of nodes 2i and 2i + 1.

    A change recomputes the sums above it instead of adding a difference, so rounding errors
    cannot pile up.
    """

    def __init__(self, size: int) -> None:
        self._depth = max(size - 1, 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)
        self._children = self._nodes.reshape(-1, 2)

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def get(self, indices: Array) -> Array:
        return self._nodes[indices + self._first_leaf]

    def set(self, indices: Array, weights: Array | float) -> None:
        nodes = indices + self._first_leaf
        self._nodes[nodes] = weights
        for level in reversed(range(self._depth)):
            if nodes.size >= 1 << level:  # cheaper to redo the whole level
                above = slice(1 << level, 2 << level)
                self._nodes[above] = self._children[above, 0] + self._children[above, 1]
            else:
                nodes = nodes >> 1
                pairs = self._children.take(nodes, axis=0)
                self._nodes[nodes] = pairs[:, 0] + pairs[:, 1]

    def find(self, fractions: Array) -> Array:
        """The index at each fraction of the total weight. Rounding can land on a weight of zero."""
        remaining = fractions * self.total
        nodes = np.ones(fractions.shape, np.int64)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._nodes.take(nodes)
            go_right = remaining >= left
            remaining -= left * go_right
            nodes += go_right
        return nodes - self._first_leaf
