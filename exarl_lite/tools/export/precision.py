"""Which inputs of an export must be float64. All others are float32."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.envs.actions import COARSEST_ROUNDING, float32_step
from exarl_lite.envs.observations import LARGEST_EXACT, Part
from exarl_lite.models.spec import MEAN_REST
from exarl_lite.trajectory import Array


def part_needs_float64(part: Part, statistics: Mapping[str, Array]) -> bool:
    """Judges by the values that the policy was trained on."""
    if part.sizes:
        return max(map(abs, part.starts)) + max(part.sizes) > LARGEST_EXACT
    if not part.precise or f"{part.name}/mean" not in statistics:
        return False
    mean, scale = (statistics[f"{part.name}/{key}"] for key in ("mean", "scale"))
    # A constant entry has a scale of 1. Its error is the rounding of its one value.
    error = np.where(scale == 1, statistics[f"{part.name}/{MEAN_REST}"], float32_step(mean) * scale)
    return bool((np.abs(error) > COARSEST_ROUNDING).any())
