"""Named arrays laid end to end in one flat float32 vector: weights, statistics and state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from exarl_lite.trajectory import Array

Layout = Mapping[str, tuple[int, ...]]


class Snapshot(NamedTuple):
    """All the numbers that make a policy, as they travel from a learner to its actors."""

    version: int  # the learner's count of updates
    weights: Array
    statistics: Array


def size(layout: Layout) -> int:
    return sum(math.prod(shape) for shape in layout.values())


def spans(layout: Layout) -> Iterator[tuple[str, slice, tuple[int, ...]]]:
    start = 0
    for name, shape in layout.items():
        stop = start + math.prod(shape)
        yield name, slice(start, stop), shape
        start = stop


def views(layout: Layout, flat: Array) -> dict[str, Array]:
    """(..., size) -> arrays of (..., *shape) that share its memory."""
    return {
        name: flat[..., span].reshape((*flat.shape[:-1], *shape))
        for name, span, shape in spans(layout)
    }


def flatten(layout: Layout, arrays: Mapping[str, Array]) -> Array:
    return np.concatenate([np.ravel(arrays[name]) for name in layout], dtype=np.float32)
