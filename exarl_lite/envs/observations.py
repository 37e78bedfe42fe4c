"""An observation space as a flat list of parts, and observations as one array per part."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.trajectory import Array


class BadObservationError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row  # which observation of the batch


class Part(NamedTuple):
    """A leaf of the observation space."""

    path: tuple[str | int, ...]  # the Dict keys and Tuple positions that lead to it
    kind: str  # "box", "categorical" (Discrete, MultiDiscrete) or "binary"
    shape: tuple[int, ...]
    dtype: str  # as stored: the space's own, but float32 for every float
    sizes: tuple[int, ...] = ()  # categorical: the number of values of each entry
    starts: tuple[int, ...] = ()  # categorical: the least value of each entry

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_observation(parts: Sequence[Part], observation: Any, row: int = 0) -> list[Array]:
    """Copy out each part: the env may overwrite its own arrays at the next step."""
    arrays = []
    for part in parts:
        value = observation
        try:
            for key in part.path:
                value = value[key]
        except (LookupError, TypeError):
            given = reprlib.repr(observation)
            raise BadObservationError(row, f"expected {part.name}, but got {given}") from None
        try:
            if value is None:  # which NumPy would turn into NaN
                raise TypeError
            array = np.array(value, part.dtype) if part.dtype == "float32" else _whole(value, part)
        except (TypeError, ValueError, OverflowError):
            problem = f"{part.name} should be {part.dtype} of shape {part.shape}"
            raise BadObservationError(row, f"{problem}, but is {reprlib.repr(value)}") from None
        if array.shape != part.shape:
            if array.size != 1 or part.size != 1:
                problem = f"{part.name} should have shape {part.shape}, but has {array.shape}"
                raise BadObservationError(row, problem)
            array = array.reshape(part.shape)
        arrays.append(array)
    return arrays


def _whole(value: Any, part: Part) -> Array:
    """A plain cast to integers would turn NaN, fractions and overflows into plausible values."""
    given = np.asarray(value)
    if given.dtype == part.dtype:
        return given.copy()
    with np.errstate(invalid="ignore"):
        array = given.astype(part.dtype)
    if not np.array_equal(array, given):
        raise ValueError
    return array


def batch_observations(parts: Sequence[Part], rows: Sequence[list[Array]]) -> tuple[Array, ...]:
    """Stack what `read_observation` gave, and refuse values that would poison a model."""
    batch = []
    for position, part in enumerate(parts):
        batch.append(values := np.array([row[position] for row in rows]))
        if part.kind == "categorical":
            index = values.reshape(len(rows), -1) - part.starts
            good, problem = (index >= 0) & (index < part.sizes), "is outside its space"
        elif part.dtype == "float32":
            good, problem = np.isfinite(values), "holds NaN or inf"
        else:
            continue
        if np.count_nonzero(good) < good.size:  # faster than all()
            row = int(np.argmin(good.reshape(len(rows), -1).all(axis=1)))
            shown = np.array2string(values[row], threshold=12)
            raise BadObservationError(row, f"{part.name} {problem}: {shown}")
    return tuple(batch)
