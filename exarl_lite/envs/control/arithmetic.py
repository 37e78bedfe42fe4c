"""The inputs that a `ControlSpec` adds to a policy's, and how its action reaches the plant.

Actions here are on the scale where the bounds are -1 and 1. The policy's *own* action picks a place
within what is allowed at this step, and the *applied* action is the one that the plant gets. So
every agent learns with the limits in force, and needs to know nothing of them.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.spec import CONTROL_PATH, ControlSpec, half_ranges, rounding_of
from exarl_lite.envs.observations import Part
from exarl_lite.trajectory import Array, Tensor, Trajectory

# An error's integral forgets this share at each step, so it cannot wind up. It is multiplied by the
# same share, so a constant error is its own integral. `Trim` removes the offset that is left.
FORGETTING = 0.05
_MOST_NOISE_GAIN = 3.0


class Inputs(NamedTuple):
    """Each is (..., entries), and has no entries if the spec does not need it."""

    errors: Tensor
    integrals: Tensor
    held: Tensor  # the applied action of the step before
    is_held: Tensor  # one entry, which is 0 while the action is free
    base: Tensor  # the teacher's action, to which a residual is added


class Control:
    """`xp` is `numpy` or `keras.ops`. `export` has the same arithmetic in C."""

    def __init__(self, spec: ControlSpec, actions: Actions, xp: Any = np) -> None:
        self.spec, self._xp = spec, xp
        count, dimensions, has_rate = len(spec.set_points), actions.dimensions, bool(spec.rate)
        self.widths = Inputs(
            count, count, dimensions * has_rate, int(has_rate), dimensions * bool(spec.residual)
        )
        self._slices = [slice(*x) for x in pairwise(accumulate(self.widths, initial=0))]
        self.part = Part(CONTROL_PATH, "box", (sum(self.widths),), "float32")
        # Both are a little less than was asked for, so that they hold after rounding.
        self.rate = self.reach = np.ones(dimensions, np.float32)
        if spec.rate:
            rate = np.minimum(np.array(spec.rate) / half_ranges(actions), 3)
            self.rate = (rate - rounding_of(actions)).astype(np.float32)
        if spec.residual:
            self.reach = (spec.residual - rounding_of(actions)).astype(np.float32)

    @property
    def noise_gain(self) -> Array:
        """A factor on exploration, as an own action moves the plant less than an applied one."""
        return np.clip(1 / (self.reach if self.spec.residual else self.rate), 1, _MOST_NOISE_GAIN)

    def split(self, joined: Tensor) -> Inputs:
        return Inputs(*[joined[..., x] for x in self._slices])

    def join(self, inputs: Inputs) -> Tensor:
        used = [x for x, width in zip(inputs, self.widths, strict=True) if width]
        return self._xp.concatenate(used, axis=-1) if len(used) > 1 else used[0]

    def integrated(self, integrals: Tensor, errors: Tensor) -> Tensor:
        return integrals + FORGETTING * (errors - integrals)

    def window(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The least and the most that the rate limit and the bounds allow."""
        xp, rate = self._xp, 2 * (1 - inputs.is_held) + self.rate
        return xp.maximum(inputs.held - rate, -1.0), xp.minimum(inputs.held + rate, 1.0)

    def limited(self, applied: Tensor, inputs: Inputs) -> Tensor:
        low, high = self.window(inputs) if self.spec.rate else (-1.0, 1.0)
        return self._xp.minimum(self._xp.maximum(applied, low), high)

    def applied(self, own: Tensor, inputs: Inputs) -> Tensor:
        """If the rate limit and the residual's bound cannot both hold, the rate limit does."""
        if not self.spec.moves_actions:
            return own
        origin, step = self._affine(inputs)
        return self.limited(origin + self._xp.clip(own, -1.0, 1.0) * step, inputs)

    def applied_in(self, rollout: Trajectory) -> Array:
        """The actions that the plant got."""
        if not self.spec.moves_actions:
            return rollout.action
        inputs = self.split(rollout.steps.observation[-1][:, :-1])
        return np.asarray(self.applied(rollout.action, inputs))

    def own(self, applied: Tensor, inputs: Inputs) -> Tensor:
        """The reverse of `applied`. It is beyond -1 to 1 for an action that is not allowed."""
        if not self.spec.moves_actions:
            return applied
        origin, step = self._affine(inputs)
        return (applied - origin) / step

    def _affine(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if self.spec.residual:
            return inputs.base, self.reach
        low, high = self.window(inputs)
        return (low + high) / 2, (high - low) / 2
