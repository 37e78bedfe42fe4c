"""An action space as the models see it, and the way back to what the env takes."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.trajectory import Array


class BadMaskError(ValueError):
    kind = "bad_mask"


class ActionSpec(NamedTuple):
    kind: str  # "discrete", "multi_discrete", "multi_binary", "box" or "binned_box"
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()  # choices in each dimension; none for a box
    starts: tuple[int, ...] = ()
    low: tuple[float | None, ...] = ()  # of a box; None where it is unbounded
    high: tuple[float | None, ...] = ()


class Actions:
    """Inside the package an action is a vector with one entry per dimension.

    An entry is an index from zero, or for a box a number whose bounds are at -1 and 1. Models
    score every choice of every dimension side by side, in one flat vector of `width` entries.
    """

    def __init__(self, spec: ActionSpec) -> None:
        self.spec = spec
        self.continuous = spec.kind == "box"
        self.dimensions = math.prod(spec.shape)
        self.choices = sum(spec.sizes)
        self.width = self.dimensions if self.continuous else self.choices
        self.dtype = np.dtype(np.float32 if self.continuous else np.int32)
        self.all_legal = np.ones(self.choices, bool)
        sizes = np.array(spec.sizes, int)
        self.offsets = np.cumsum(sizes) - sizes
        # (dimensions, most choices): where each choice sits in the flat vector, and if it exists
        columns = np.arange(max(spec.sizes, default=0))
        self.exists = columns < sizes[:, None]
        self.columns = np.where(self.exists, self.offsets[:, None] + columns, 0)
        self.even = bool(self.exists.all())

    def by_dimension(self, flat: Array, fill: Any) -> Array:
        """(..., width) -> (..., dimensions, most choices), with `fill` where there is no choice."""
        if self.even:
            return flat.reshape(*flat.shape[:-1], *self.exists.shape)
        return np.where(self.exists, flat[..., self.columns], fill)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        low = [-np.inf if bound is None else bound for bound in self.spec.low]
        high = [np.inf if bound is None else bound for bound in self.spec.high]
        return np.array(low, np.float64), np.array(high, np.float64)

    @cached_property
    def affine(self) -> tuple[Array, Array]:
        """`origin` and `step` such that the env's action is `origin + step * action`."""
        if not self.spec.low:
            return np.array(self.spec.starts), np.ones(self.dimensions, int)
        low, high = self.bounds
        if not self.continuous:
            return low, (high - low) / (np.array(self.spec.sizes) - 1)
        # A missing bound is taken to lie 2 from the other one, or at -1 and 1. It does not clip.
        near_low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        near_high = np.where(np.isfinite(high), high, near_low + 2)
        return (near_low + near_high) / 2, (near_high - near_low) / 2

    def to_env(self, actions: Array) -> list[Any]:
        """(batch, dimensions) -> for each row, a member of the env's action space."""
        if self.spec.kind == "discrete":
            return [index + self.spec.starts[0] for (index,) in actions.tolist()]
        values = self.in_env_units(actions)
        return [values[row, ...] for row in range(len(values))]

    def in_env_units(self, actions: Array) -> Array:
        """(batch, dimensions) -> (batch, *the action space's shape)."""
        origin, step = self.affine
        values = origin + step * actions
        if self.spec.low:
            values = np.clip(values, *self.bounds)
            if np.dtype(self.spec.dtype).kind != "f":
                values = np.rint(values)
        return values.astype(self.spec.dtype).reshape(len(values), *self.spec.shape)

    def from_env(self, given: Array) -> Array:
        """Members of the env's space -> (batch, dimensions). Of bins, it takes the nearest."""
        origin, step = self.affine
        values = (given.reshape(len(given), -1) - origin) / np.where(step == 0, 1, step)
        return (values if self.continuous else np.rint(values)).astype(self.dtype)

    def are_legal(self, actions: Array, mask: Array) -> Array:
        """(batch, dimensions) and (batch, choices) -> (batch,)."""
        if self.continuous:
            return np.ones(len(actions), bool)
        return np.asarray(np.take_along_axis(mask, actions + self.offsets, axis=1).all(axis=1))

    def read_mask(self, mask: Any, *, must_allow: bool = True) -> Array:
        """Any usual form of mask as a flat boolean vector.

        `must_allow` is false for an episode's last step, where nothing need be legal.
        """
        if mask is None or self.continuous:
            return self.all_legal
        try:
            flat = flatten_mask(mask)
        except (TypeError, ValueError):
            raise BadMaskError(f"action_mask should hold 0 or 1, but is {mask!r}") from None
        if self.spec.kind == "multi_binary" and flat.size == self.dimensions:
            flat = np.stack([flat != 1, flat != 0], axis=-1).ravel()  # Gymnasium: 2 means free
        if flat.size != self.choices:
            raise BadMaskError(
                f"action_mask should have {self.choices} entries, but has {flat.size}"
            )
        legal = flat > 0
        if not np.logical_or.reduceat(legal, self.offsets).all():
            if must_allow:
                raise BadMaskError(
                    "action_mask leaves no legal action. Allow one, or end the episode"
                )
            return self.all_legal
        return legal


def find_mask(*sources: Any) -> Any:
    """The `action_mask` entry of the first source (an info, an observation) that has one."""
    for source in sources:
        if isinstance(source, dict) and source.get("action_mask") is not None:
            return source["action_mask"]
    return None


def flatten_mask(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and any(not np.isscalar(item) for item in mask):
        return np.concatenate([flatten_mask(item) for item in mask])
    return np.asarray(mask, np.float32).ravel()
