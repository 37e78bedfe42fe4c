"""Which inputs and outputs of an export must be float64. All others are float32."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import LARGEST_EXACT, Part
from exarl_lite.models.spec import MEAN_REST
from exarl_lite.trajectory import Array

_COARSEST = 1e-3  # the largest harmless rounding, as a share of a value's spread


def part_needs_float64(part: Part, statistics: Mapping[str, Array]) -> bool:
    """Judges by the values that the policy was trained on."""
    if part.sizes:
        return max(map(abs, part.starts)) + max(part.sizes) > LARGEST_EXACT
    if not part.precise or f"{part.name}/mean" not in statistics:
        return False
    mean, scale = (statistics[f"{part.name}/{key}"] for key in ("mean", "scale"))
    # A constant entry has a scale of 1. Its error is the rounding of its one value.
    error = np.where(
        scale == 1, statistics[f"{part.name}/{MEAN_REST}"], _float32_step(mean) * scale
    )
    return bool((np.abs(error) > _COARSEST).any())


def actions_need_float64(actions: Actions) -> bool:
    """Whether the env's own dtype can tell actions apart that float32 cannot."""
    origin, step = actions.affine
    span = np.abs(step) * (1 if actions.continuous else np.subtract(actions.spec.sizes, 1))
    largest = np.abs(origin) + span
    lost = np.where(
        actions.whole,
        largest > LARGEST_EXACT,
        (_float32_step(largest) > _COARSEST * span) & (span > 0),
    )
    wide = (x for x in actions.leaves if not np.can_cast(x.dtype, np.float32))
    return any(lost[leaf.entries].any() for leaf in wide)


def _float32_step(values: Array) -> Array:
    return np.asarray(np.spacing(np.abs(values).astype(np.float32)), np.float64)
