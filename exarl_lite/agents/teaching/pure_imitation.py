"""A copy of the acting network that only imitates, so that a run can always fall back on it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping

import numpy as np

from exarl_lite.data.packing import prefixed, with_prefix
from exarl_lite.learning.source import Block
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array

_LABEL = "pure_imitation"
_STORED = ("version", "averaged_weights", "statistics")  # the fields of its snapshot
_AVERAGED_UPDATES = 100


class PureImitation:
    """Rewards may make the policy worse before they make it better. They never move this copy.

    `snapshot` is the running mean of its weights, with the statistics that they were trained on.
    """

    def __init__(self, trainer: Trainer, snapshot: Snapshot) -> None:
        """It goes on from `trainer`'s weights and optimizer, and shares its compiled update."""
        self._trainer, self.snapshot = copy.copy(trainer), snapshot
        self._trainer.label = _LABEL

    def learn(
        self, blocks: Iterable[Block], factor: float, statistics: Array, version: int
    ) -> None:
        before = self._trainer.updates
        for batches, updates, weight, rate in blocks:
            self._trainer.update(batches, updates, statistics, weight, factor * rate)
        keep = math.exp((before - self._trainer.updates) / _AVERAGED_UPDATES)
        mean = keep * self.snapshot.weights + (1 - keep) * self._trainer.weights
        self.snapshot = Snapshot(version, mean, statistics)

    def get_state(self) -> dict[str, Array]:
        own = dict(zip(_STORED, map(np.asarray, self.snapshot), strict=True))
        return self._trainer.get_state() | prefixed(own, f"{_LABEL}.")

    @classmethod
    def from_state(cls, trainer: Trainer, stored: Mapping[str, Array]) -> PureImitation | None:
        if not (own := with_prefix(stored, f"{_LABEL}.")):
            return None
        version, *arrays = (np.array(own[name]) for name in _STORED)
        restored = cls(trainer, Snapshot(int(version), *arrays))
        restored._trainer.set_state(stored)
        return restored
