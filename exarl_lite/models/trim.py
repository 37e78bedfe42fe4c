"""Removes the offset that a trained policy leaves, by moving the set point that it sees.

A network comes close to its set point, but nothing makes it exact. It does follow a change of set
point, though, however the plant's loops are coupled. So an integrator on the set point needs no
knowledge of the plant, if it is slower than the policy. This is the outer loop of a cascade.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.envs.names import Entries
from exarl_lite.models.known_range import KnownRange
from exarl_lite.models.spec import SETTLING_SPEED, ModelSpec
from exarl_lite.trajectory import Array, Tensor

GAIN = 0.02  # per step, so it is as slow as the horizon of a policy with memory
# Where the policy follows its set point quickly, small errors get a higher gain: this share of its
# speed, with which an integrator behind a dead time hardly overshoots.
_SHARE_OF_SPEED, _HIGHEST_GAIN = 0.5, 0.3
_SMALL_ERROR = 0.02  # of a reading's range in training. A larger one is still the policy's job
SATURATED = 0.95  # the size of an action that can do no more
# The trim decays when the applied action differs from the policy's by more than this share of what
# the policy may do in a step.
_OVERRULED, DECAY = 0.1, 0.9
# Shares of a reading's range in training. An error counts only up to the first plus the trim so
# far, so a step in the set point adds little, while a lasting error adds more and more.
_FIRST_ERROR, _LARGEST = 0.005, 0.25
_LEAST_TARGET_RANGE = 0.1  # for the policy to have learned to follow that target


class Trim:
    """Its state is (rows, size): each set point's trim, and then each trim's integral.

    Both are in the readings' units. `xp` is `numpy` or `keras.ops`.
    """

    def __init__(
        self, spec: ModelSpec, statistics: Mapping[str, Array], known: KnownRange, xp: Any = np
    ) -> None:
        def range_of(entry: Entries | None) -> float:
            if entry is None or entry.part not in known.ranges:
                return 0.0
            low, high, _ = known.ranges[entry.part]
            return float(high[entry.start]) - float(low[entry.start])

        self._xp, self._parts, actions = xp, spec.env.parts, Actions(spec.env.actions)
        points, self._control = spec.env.control.set_points, Control(spec.env.control, actions, xp)
        ranges = np.array([range_of(x.reading) for x in points], np.float32)
        self.count, self.size = len(points), 2 * len(points)
        self.first_error, self.largest = _FIRST_ERROR * ranges, _LARGEST * ranges
        gain = _SHARE_OF_SPEED * statistics.get(SETTLING_SPEED, np.zeros(0, np.float32))
        self.extra_gain = (gain.clip(GAIN, _HIGHEST_GAIN) - GAIN).astype(np.float32)
        self.small_error = np.maximum(_SMALL_ERROR * ranges, np.float32(1e-30))
        self.overruled = _OVERRULED * np.minimum(self._control.rate, self._control.reach)
        self.saturates = actions.continuous and bool(np.isfinite(actions.bounds).all())
        # By part, (size, entries): how the state moves it. A set point that is fixed, or is
        # shared, stays. The reading is then moved the other way.
        self.shifts: dict[int, Array] = {}
        targets = [x.target for x in points]
        for i, (_, reading, target, _) in enumerate(points):
            follows = range_of(target) > _LEAST_TARGET_RANGE * ranges[i]
            is_own = targets.count(target) == 1 and all(x.reading != target for x in points)
            moved, sign = (target, -1) if target and follows and is_own else (reading, 1)
            self._shift(moved.part)[i, moved.start] = sign
        if points:  # the errors and their integrals, just as a real change of set point would
            self._shift(len(self._parts) - 1)[:, : self.size] = np.eye(self.size)

    def _shift(self, part: int) -> Array:
        blank = np.zeros((self.size, self._parts[part].size), np.float32)
        return self.shifts.setdefault(part, blank)

    def updated(self, state: Tensor, inputs: Tensor, own: Tensor, distance: Tensor) -> Tensor:
        """It does not grow while all actions are saturated, and decays on unfamiliar readings.

        `inputs` are those of `Control`, and `own` is the policy's own action of the step before.
        """
        xp, given = self._xp, self._control.split(inputs)
        state = xp.where(distance[:, None] > 1, DECAY * state, state)
        trim, integral = state[:, : self.count], state[:, self.count :]
        most = xp.abs(trim) + self.first_error
        change = GAIN * xp.minimum(xp.maximum(given.errors, -most), most)
        bound = 1000 * self.small_error
        near = xp.minimum(xp.maximum(given.errors, -bound), bound)
        change = change + near * self.extra_gain / (1 + xp.square(near / self.small_error))
        if self.saturates:
            size = xp.abs(own)
            if self._control.spec.residual:
                size = xp.maximum(size, xp.abs(given.base + own * self._control.reach))
            is_saturated = xp.min(size, axis=1, keepdims=True) >= SATURATED
            change = xp.where(xp.logical_and(is_saturated, change * trim >= 0), 0 * change, change)
        trim = xp.minimum(xp.maximum(trim + change, -self.largest), self.largest)
        return xp.concatenate([trim, self._control.integrated(integral, trim)], axis=1)

    def shifted(self, parts: Sequence[Tensor], state: Tensor) -> tuple[Tensor, ...]:
        """The observation as the network is to see it."""
        xp, moved = self._xp, list(parts)
        for index, shift in self.shifts.items():
            change = xp.reshape(xp.matmul(state, shift), (-1, *self._parts[index].shape))
            moved[index] = parts[index] + (
                change if xp is np else xp.cast(change, parts[index].dtype)
            )
        return tuple(moved)
