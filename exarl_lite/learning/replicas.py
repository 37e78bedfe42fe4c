"""A learner's place among the learners, and the one way in which they share numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from exarl_lite.trajectory import Array


class Replicas(NamedTuple):
    """`total` sums an array over all learners. Every learner must call it, in the same order."""

    position: int = 0
    size: int = 1
    total: Callable[[Array], Array] = lambda values: values
    actors: int = 1  # of the whole run; `share` of them are this learner's

    def totals(self, *values: float) -> list[float]:
        return list(values) if self.size == 1 else self.total(np.array(values, float)).tolist()

    def share(self, whole: int) -> int:
        """This learner's part of a count. The parts add up to the whole."""
        return whole // self.size + (self.position < whole % self.size)


ALONE = Replicas()
