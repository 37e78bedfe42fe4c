"""An observation space as a flat list of parts, and observations as one array per part."""

from __future__ import annotations

import functools
import math
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array

LARGEST_EXACT = 2**24  # float32 holds every whole number up to this
FEW_VALUES = 64  # up to this size, Python checks a vector faster than NumPy
_FLOATS = ("float32", "float64")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)  # float64 must fit too, as models use float32
_LARGE = 1e4  # above this, float32 values are a thousandth or more apart


class Part(NamedTuple):
    """A leaf of the observation space."""

    path: tuple[str | int, ...]  # the Dict keys and Tuple positions that lead to it
    kind: str  # "box", "categorical" (Discrete, MultiDiscrete) or "binary"
    shape: tuple[int, ...]
    dtype: str  # the space's own, except that every float is stored as float32 or float64
    sizes: tuple[int, ...] = ()  # categorical: the number of values of each entry
    starts: tuple[int, ...] = ()  # categorical: the least value of each entry
    precise: bool = False  # its mean is subtracted in float64, as float32 would lose the signal

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Its entries as a network's input, in which a categorical entry is one-hot."""
        return sum(self.sizes) or self.size

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def in_single_precision(self) -> Part:
        return self._replace(dtype="float32" if self.is_float else self.dtype, precise=False)


def value_at(nest: Any, path: Sequence[str | int]) -> Any:
    return functools.reduce(operator.getitem, path, nest)


def with_precision_of(observation: Any, parts: Sequence[Part]) -> tuple[Part, ...]:
    """Many envs give float64 for a float32 Box. A part with large values then stays float64."""

    def fitted(part: Part) -> Part:
        try:
            given = np.asarray(value_at(observation, part.path))
        except (LookupError, TypeError, ValueError):
            return part  # `read_observation` reports what is wrong
        if given.dtype in (np.float64, np.int64) and np.abs(given).max(initial=0) >= _LARGE:
            return part._replace(dtype="float64", precise=True)
        return part

    return tuple(fitted(part) if part.dtype == "float32" else part for part in parts)


def is_short_vector(parts: Sequence[Part]) -> bool:
    first = parts[0]
    return not first.path and first.is_float and len(first.shape) == 1 and first.size <= FEW_VALUES


def read_observation(parts: Sequence[Part], observation: Any) -> list[Array]:
    """Copy each part, because the env may overwrite its own arrays at the next step."""
    arrays = []
    for part in parts:
        value = observation
        try:
            for key in part.path:
                value = value[key]
        except (LookupError, TypeError):
            given = reprlib.repr(observation)
            raise _misfit(f"expected {part.name}, but got {given}") from None
        try:
            if value is None:  # NumPy would turn it into NaN
                raise TypeError
            array = np.array(value, part.dtype) if part.dtype in _FLOATS else _whole(value, part)
        except (TypeError, ValueError, OverflowError):
            problem = f"{part.name} should be {part.dtype} of shape {part.shape}"
            raise _misfit(f"{problem}, but is {reprlib.repr(value)}") from None
        if array.shape != part.shape:
            if array.size != 1 or part.size != 1:
                raise _misfit(f"{part.name} should have shape {part.shape}, but has {array.shape}")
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
    if part.kind == "categorical":
        index = array.ravel() - part.starts
        if not ((index >= 0) & (index < part.sizes)).all():
            raise _misfit(f"{part.name} is outside its space: {_shown(array)}")
    elif part.dtype in _FLOATS:
        is_short = array.ndim == 1 and array.size <= FEW_VALUES
        if part.dtype == "float32":
            fits = math.isfinite(sum(array.tolist())) if is_short else np.isfinite(array).all()
        else:
            size = math.hypot(*array.tolist()) if is_short else np.abs(array).max()
            fits = size <= LARGEST_FLOAT32
        if not fits:
            problem = "values too large for float32" if np.isfinite(array).all() else "NaN or inf"
            raise EnvOutputError(f"{part.name} holds {problem}: {_shown(array)}", "nan")


def _misfit(problem: str) -> EnvOutputError:
    return EnvOutputError(problem, "outside_space")


def _shown(array: Array) -> str:
    return np.array2string(array, threshold=12)


def batch_observations(rows: Sequence[list[Array]]) -> tuple[Array, ...]:
    return tuple(map(np.array, zip(*rows, strict=True)))
