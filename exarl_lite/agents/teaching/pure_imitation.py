"""A copy of the acting network that only imitates, so that a run can always fall back on it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping

import numpy as np

from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array

_AVERAGED_UPDATES = 100


class PureImitation:
    """Rewards may make the policy worse before they make it better. They never move this copy.

    `snapshot` is the running mean of its weights, with the statistics that they were trained on.
    """

    def __init__(self, trainer: Trainer, snapshot: Snapshot) -> None:
        """It goes on from `trainer`'s weights and optimizer, and shares its compiled update."""
        self.trainer, self.snapshot = copy.copy(trainer), snapshot

    def publish(self, updates: int, version: int, statistics: Array) -> None:
        """Call it after `trainer` has made so many updates."""
        keep = math.exp(-updates / _AVERAGED_UPDATES)
        mean = keep * self.snapshot.weights + (1 - keep) * self.trainer.weights
        self.snapshot = Snapshot(version, mean, statistics)

    def get_state(self) -> dict[str, Array]:
        version, mean, statistics = self.snapshot
        own = {"version": np.array(version), "averaged_weights": mean, "statistics": statistics}
        return self.trainer.get_state() | own

    @classmethod
    def from_state(cls, trainer: Trainer, stored: Mapping[str, Array]) -> PureImitation:
        arrays = (np.array(stored[name]) for name in ("averaged_weights", "statistics"))
        restored = cls(trainer, Snapshot(int(stored["version"]), *arrays))
        restored.trainer.set_state(stored)
        return restored
