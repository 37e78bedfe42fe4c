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
    actors: int = 1  # of the whole run

    def totals(self, *values: float) -> list[float]:
        return list(values) if self.size == 1 else self.total(np.array(values, float)).tolist()

    def gather(self, values: Array) -> Array:
        """Every learner's values, as (learners, ...)."""
        rows = np.zeros((self.size, *values.shape))
        rows[self.position] = values
        return self.total(rows)

    @property
    def actor_counts(self) -> list[int]:
        """By learner. Actors are assigned in turn."""
        return [len(range(learner, self.actors, self.size)) for learner in range(self.size)]

    @property
    def own_actors(self) -> int:
        return self.actor_counts[self.position]

    def shares(self, whole: int) -> list[int]:
        """A count's parts by learner, in proportion to their actors. Each is 1 or more."""
        ends = np.cumsum([0, *self.actor_counts]) * (whole - self.size) / self.actors
        return (1 + np.diff(np.rint(ends).astype(int))).tolist()


ALONE = Replicas()
