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

LARGEST_EXACT = 2**24  # up to which float32 holds every whole number
_FEW = 64
_FLOATS = ("float32", "float64")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)  # of a float64 too, as models work in float32
_LARGE = 1e4  # from here on, float32 rounds to a thousandth or more


class Part(NamedTuple):
    """A leaf of the observation space."""

    path: tuple[str | int, ...]  # the Dict keys and Tuple positions that lead to it
    kind: str  # "box", "categorical" (Discrete, MultiDiscrete) or "binary"
    shape: tuple[int, ...]
    dtype: str  # as stored: the space's own, but float32 or float64 for every float
    sizes: tuple[int, ...] = ()  # categorical: the number of values of each entry
    starts: tuple[int, ...] = ()  # categorical: the least value of each entry
    precise: bool = False  # its mean is subtracted in float64, as float32 may round it too far

    @property
    def name(self) -> str:
        return ".".join(map(str, ("observation", *self.path)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def in_single_precision(self) -> Part:
        return self._replace(dtype="float32" if self.is_float else self.dtype, precise=False)


def as_precise_as_given(parts: Sequence[Part], observation: Any) -> tuple[Part, ...]:
    """A Box is float32 unless it says otherwise, and many an env gives float64 all the same.

    Where those values are large, they are kept in float64.
    """

    def fitted(part: Part) -> Part:
        try:
            given = np.asarray(functools.reduce(operator.getitem, part.path, observation))
        except (LookupError, TypeError, ValueError):
            return part  # `read_observation` says what is wrong
        if given.dtype in (np.float64, np.int64) and np.abs(given).max(initial=0) >= _LARGE:
            return part._replace(dtype="float64", precise=True)
        return part

    return tuple(fitted(part) if part.dtype == "float32" else part for part in parts)


def is_short_vector(parts: Sequence[Part]) -> bool:
    """Whether the whole observation is just a few floats."""
    first = parts[0]
    return not first.path and first.is_float and len(first.shape) == 1 and first.size <= _FEW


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
            raise EnvOutputError(
                f"expected {part.name}, but got {given}", "outside_space"
            ) from None
        try:
            if value is None:  # which NumPy would turn into NaN
                raise TypeError
            array = np.array(value, part.dtype) if part.dtype in _FLOATS else _whole(value, part)
        except (TypeError, ValueError, OverflowError):
            problem = f"{part.name} should be {part.dtype} of shape {part.shape}"
            raise EnvOutputError(
                f"{problem}, but is {reprlib.repr(value)}", "outside_space"
            ) from None
        if array.shape != part.shape:
            if array.size != 1 or part.size != 1:
                problem = f"{part.name} should have shape {part.shape}, but has {array.shape}"
                raise EnvOutputError(problem, "outside_space")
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
            raise EnvOutputError(
                f"{part.name} is outside its space: {_shown(array)}", "outside_space"
            )
    elif part.dtype == "float32":
        small = array.ndim == 1 and array.size <= _FEW  # for which Python is faster than NumPy
        if not (math.isfinite(sum(array.tolist())) if small else np.isfinite(array).all()):
            raise EnvOutputError(f"{part.name} holds NaN or inf: {_shown(array)}", "nan")
    elif part.dtype == "float64":
        small = array.ndim == 1 and array.size <= _FEW
        if not (math.hypot(*array.tolist()) if small else np.abs(array).max()) <= LARGEST_FLOAT32:
            problem = "values too large for float32" if np.isfinite(array).all() else "NaN or inf"
            raise EnvOutputError(f"{part.name} holds {problem}: {_shown(array)}", "nan")


def _shown(array: Array) -> str:
    return np.array2string(array, threshold=12)


def batch_observations(rows: Sequence[list[Array]]) -> tuple[Array, ...]:
    """Stack what `read_observation` gave."""
    return tuple(map(np.array, zip(*rows, strict=True)))
