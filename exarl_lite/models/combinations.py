"""Discrete actions of several dimensions, as one choice among all their combinations.

A head with outputs for each dimension alone cannot say that two choices are good only together. A
joint head has an output for each combination, in row-major order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions, ActionSpec
from exarl_lite.trajectory import Array, Tensor

MOST_COMBINATIONS = 1024
_FEW_COMBINATIONS = 32
_LEAST_SHARE = 0.25


def can_be_joint(actions: ActionSpec) -> bool:
    return len(actions.sizes) > 1 and math.prod(actions.sizes) <= MOST_COMBINATIONS


def about_combinations(actions: ActionSpec) -> list[str]:
    if len(actions.sizes) < 2 or can_be_joint(actions):
        return []
    return [
        f"The actions have more than {MOST_COMBINATIONS:,} combinations, so the agent judges each "
        "dimension on its own. It may not learn what is good only together, or what it has tried."
    ]


@functools.cache
def _members(sizes: tuple[int, ...], value: float = 1) -> Array:
    """(choices, combinations): `value` where the choice is a part of the combination, else 0."""
    every = np.indices(sizes).reshape(len(sizes), -1)
    rows = [own == np.arange(size)[:, None] for own, size in zip(every, sizes, strict=True)]
    return np.concatenate(rows) * np.float32(value)


def _own_gain(sizes: Sequence[int]) -> float:
    """Among many combinations each is seldom tried, so its own term would be mostly noise."""
    return min(1, _FEW_COMBINATIONS / math.prod(sizes))


def joint_options(sizes: Sequence[int], gives_values: bool) -> dict[str, Any]:
    """`share` is the gain on the choices' terms. For values, it makes their sum a mean.

    A policy that follows those terms stops trying a choice before it has found the one combination
    in which that is good. So logits lean on them little, unless the combinations are many.
    """
    share = 1 / len(sizes) if gives_values else max(_LEAST_SHARE, 1 - _own_gain(sizes))
    return {"sizes": list(sizes), "share": share}


def combined(x: Tensor, options: Mapping[str, Any], xp: Any = np) -> Tensor:
    """A joint head's own terms -> its outputs, along the last axis of its weights or features.

    A combination's output is the sum of a term for each of its choices, and one of its own. So
    what a choice is worth in general is learned from all the combinations that have it.
    """
    members = _members(tuple(options["sizes"]), options["share"])
    own = np.float32(_own_gain(options["sizes"]))
    terms = xp.reshape(x, (-1, sum(members.shape)))
    alone, together = xp.split(terms, [len(members)], axis=1)
    return xp.reshape(xp.matmul(alone, members) + own * together, (*x.shape[:-1], options["units"]))


class Combinations:
    """Converts between `actions` and `scored`, which are the actions as a head scores them.

    Unless the head is `joint`, the two are the same. `xp` is `numpy` or `keras.ops`.
    """

    def __init__(self, spec: ActionSpec, joint: bool, xp: Any = np) -> None:
        self.actions = self.scored = Actions(spec)
        self.joint, self._xp = joint, xp
        if joint:
            self.scored = Actions(
                ActionSpec("discrete", (), "int32", (math.prod(spec.sizes),), (0,))
            )
            self.members = _members(spec.sizes)
            self._table = np.array(list(np.ndindex(spec.sizes)), np.int32)
            self.strides = np.cumprod([1, *spec.sizes[:0:-1]], dtype=np.int32)[::-1].copy()

    def index(self, action: Tensor) -> Tensor:
        """(..., dimensions) -> (..., those of `scored`)."""
        if not self.joint:
            return action
        return self._xp.sum(action * self.strides, axis=-1, keepdims=True)

    def action(self, index: Tensor) -> Tensor:
        """The reverse of `index`."""
        if not self.joint:
            return index
        return self._xp.take(self._table, self._xp.squeeze(index, -1), axis=0)

    def flags(self, of_choices: Tensor) -> Tensor:
        """Floats of (..., choices) -> (..., width): 1 where all parts of a combination have a 1."""
        if not self.joint:
            return of_choices
        xp = self._xp
        return xp.maximum(xp.matmul(of_choices, self.members) - (self.actions.dimensions - 1), 0.0)

    def mask(self, mask: Tensor) -> Tensor:
        """(..., choices) or None -> (..., width). A combination is legal if all its parts are."""
        if not self.joint or mask is None:
            return mask
        return self.flags(self._xp.where(mask, np.float32(1), np.float32(0))) > 0

    def best_by_choice(self, values: Tensor) -> Tensor:
        """(rows, width) -> (rows, choices): the value of the best combination with each choice."""
        if not self.joint:
            return values
        xp, width = self._xp, self.scored.width
        pairs = zip(self.actions.spec.sizes, self.strides.tolist(), strict=True)
        shapes = ((-1, width // (size * stride), size, stride) for size, stride in pairs)
        return xp.concatenate([xp.max(xp.reshape(values, x), axis=(1, 3)) for x in shapes], axis=1)

    def total_by_choice(self, probabilities: Tensor) -> Tensor:
        """(rows, width) -> (rows, choices)."""
        return self._xp.matmul(probabilities, self.members.T) if self.joint else probabilities
