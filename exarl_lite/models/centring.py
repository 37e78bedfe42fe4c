"""The mean of a precise part is subtracted in float64 and in NumPy, before any network sees it.

Networks work in float32, which rounds 1.3e9 to the nearest 128. What is left of such a value after
centring keeps its digits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.spec import MEAN_REST, ModelSpec
from exarl_lite.trajectory import Array, Timesteps


def exact_mean(part: Part, statistics: Mapping[str, Array]) -> Array:
    """Statistics are float32, so a precise part's mean is stored as the sum of two."""
    rest = statistics.get(f"{part.name}/{MEAN_REST}", 0)
    return np.asarray(statistics[f"{part.name}/mean"].astype(np.float64) + rest)


class Centring:
    def __init__(self, spec: ModelSpec) -> None:
        self._layout = spec.statistics_layout()
        self._parts = {index: part for index, part in enumerate(spec.env.parts) if part.precise}
        self.is_needed = bool(self._parts)
        self._means: dict[int, Array | float] = dict.fromkeys(self._parts, 0.0)

    def load(self, flat_statistics: Array) -> None:
        if not self.is_needed:
            return
        statistics = layout.views(self._layout, flat_statistics)
        for index, part in self._parts.items():
            if f"{part.name}/mean" in statistics:
                self._means[index] = exact_mean(part, statistics)

    def observation(self, parts: Sequence[Array]) -> tuple[Array, ...]:
        centred = list(parts)
        for index, mean in self._means.items():
            centred[index] = np.subtract(parts[index], mean, dtype=np.float64).astype(np.float32)
        return tuple(centred)

    def batch(self, batch: Any, flat_statistics: Array) -> Any:
        if not self.is_needed:
            return batch
        self.load(flat_statistics)
        return self._within(batch)

    def _within(self, nest: Any) -> Any:
        if isinstance(nest, Timesteps):
            return nest._replace(observation=self.observation(nest.observation))
        if isinstance(nest, dict):
            return {key: self._within(item) for key, item in nest.items()}
        if isinstance(nest, tuple | list):
            return getattr(nest, "_make", type(nest))(map(self._within, nest))
        return nest
