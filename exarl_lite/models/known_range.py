"""Tells how far a policy's readings are from those that it was trained on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.models.spec import RANGE_IS_KNOWN, ModelSpec
from exarl_lite.trajectory import Array, Tensor

_MARGIN = 0.1  # of an entry's range. A reading further than this outside the range is unfamiliar
_ROUNDING, _LEAST_MARGIN = 2.4e-7, 1e-9  # for an entry that never changed: relative, and absolute


class Range(NamedTuple):
    """Of one part. Each has an entry for each of the part's."""

    low: Array
    high: Array
    per_margin: Array


class KnownRange:
    """A policy from an earlier release knows no range, and so finds nothing unfamiliar."""

    def __init__(self, spec: ModelSpec, statistics: Mapping[str, Array]) -> None:
        self.ranges: dict[int, Range] = {}  # by part
        for index, part in spec.ranged_parts.items() if statistics.get(RANGE_IS_KNOWN) else ():
            low, high = (statistics[f"{part.name}/{x}"].flatten() for x in ("low", "high"))
            rounding = _ROUNDING * np.maximum(-low, high) + _LEAST_MARGIN
            margin = np.maximum(_MARGIN * high - _MARGIN * low, rounding)
            self.ranges[index] = Range(low, high, 1 / margin)

    def distance(self, parts: Sequence[Tensor], xp: Any = np) -> Tensor:
        """(rows,): 0 within the range, and above 1 where any reading is unfamiliar.

        The `parts` are as the env gave them. `xp` is `numpy` or `keras.ops`.
        """
        furthest = None
        for index, (low, high, per_margin) in self.ranges.items():
            x = xp.reshape(parts[index], (-1, len(low)))
            x = x.astype(np.float32, copy=False) if xp is np else xp.cast(x, "float32")
            if xp is np and np.count_nonzero((low <= x) & (x <= high)) == x.size:
                continue  # the usual case, tested quickly
            outside = xp.minimum(xp.maximum(-(x - low), x - high), 2 / per_margin) * per_margin
            furthest = xp.maximum(xp.max(outside, axis=1), 0.0 if furthest is None else furthest)
        return np.zeros(len(parts[0]), np.float32) if furthest is None else furthest


def fade(distance: Tensor, xp: Any = np) -> Tensor:
    """(rows, 1): the factor on a residual. It has reached 0 where a reading is unfamiliar."""
    return xp.maximum(1 - distance, 0.0)[:, None]
