"""An observation space as a flat list of parts, and observations as one array per part."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.trajectory import Array

_FEW = 64


class BadObservationError(ValueError):
    kind = "outside_space"


class NotFiniteError(BadObservationError):
    kind = "nan"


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


def is_short_vector(parts: Sequence[Part]) -> bool:
    """Whether the whole observation is just a few floats."""
    first = parts[0]
    return (
        not first.path and first.dtype == "float32" and len(first.shape) == 1 and first.size <= _FEW
    )


def read_observation(parts: Sequence[Part], observation: Any) -> list[Array]:
    """Copy out each part: the env may overwrite its own arrays at the next step."""
    arrays = []
    for part in parts:
        value = observation
        try:
            for key in part.path:
                value = value[key]
        except (LookupError, TypeError):
            given = reprlib.repr(observation)
            raise BadObservationError(f"expected {part.name}, but got {given}") from None
        try:
            if value is None:  # which NumPy would turn into NaN
                raise TypeError
            array = np.array(value, part.dtype) if part.dtype == "float32" else _whole(value, part)
        except (TypeError, ValueError, OverflowError):
            problem = f"{part.name} should be {part.dtype} of shape {part.shape}"
            raise BadObservationError(f"{problem}, but is {reprlib.repr(value)}") from None
        if array.shape != part.shape:
            if array.size != 1 or part.size != 1:
                problem = f"{part.name} should have shape {part.shape}, but has {array.shape}"
                raise BadObservationError(problem)
            array = array.reshape(part.shape)
        _check(array, part)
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


def _check(array: Array, part: Part) -> None:
    """Refuse values that would poison a model."""
    if part.kind == "categorical":
        index = array.ravel() - part.starts
        if not ((index >= 0) & (index < part.sizes)).all():
            raise BadObservationError(f"{part.name} is outside its space: {_shown(array)}")
    elif part.dtype == "float32":
        small = array.ndim == 1 and array.size <= _FEW  # for which Python is faster than NumPy
        if not (math.isfinite(sum(array.tolist())) if small else np.isfinite(array).all()):
            raise NotFiniteError(f"{part.name} holds NaN or inf: {_shown(array)}")


def _shown(array: Array) -> str:
    return np.array2string(array, threshold=12)


def batch_observations(rows: Sequence[list[Array]]) -> tuple[Array, ...]:
    """Stack what `read_observation` gave."""
    return tuple(map(np.array, zip(*rows, strict=True)))
