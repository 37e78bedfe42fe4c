"""Tells when readings that are in range have moved as they never did in training.

A plant that has changed shows in its next reading, long before that leaves its range. By then it
may be too late for another controller to take over.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.models.known_range import KnownRange
from exarl_lite.models.spec import FORECAST_ERROR, FORECAST_IS_KNOWN, FORECAST_KERNEL, ModelSpec
from exarl_lite.trajectory import Array, Tensor

_MARGINS = 2.5  # of `KnownRange`'s, so a quarter of the range, beyond the worst error in training


class Forecast:
    """A linear forecast of each reading's change, from the readings and the applied action.

    Its state is (rows, size): the forecast so far, which lacks the action; a residual's base
    action; and 1 if there is a forecast. A `size` of 0 means that the policy makes none.
    """

    def __init__(
        self, spec: ModelSpec, statistics: Mapping[str, Array], known: KnownRange, xp: Any = np
    ) -> None:
        self.parts = spec.forecast_parts if statistics.get(FORECAST_IS_KNOWN) else {}
        self.size = count = sum(part.size for part in self.parts.values())
        if not count:
            return
        actions, self._xp = Actions(spec.env.actions), xp
        self._control = Control(spec.env.control, actions, xp)
        self.size = count + self._control.widths.base + 1
        self.low, _, per_margin = map(
            np.concatenate, zip(*map(known.ranges.get, self.parts), strict=True)
        )
        self.per_margin, self.error = per_margin / np.float32(_MARGINS), statistics[FORECAST_ERROR]
        self.on_readings, self.on_action, (self.bias,) = np.split(
            statistics[FORECAST_KERNEL], [count, -1]
        )
        self.bounds = scaled_bounds(actions)

    def readings(self, parts: Sequence[Tensor]) -> Tensor:
        """(rows, entries), counted from the low end of their range."""
        xp = self._xp
        flat = [xp.reshape(parts[index], (-1, part.size)) for index, part in self.parts.items()]
        flat = [x.astype(np.float32) if xp is np else xp.cast(x, "float32") for x in flat]
        return xp.clip(
            (xp.concatenate(flat, axis=1) if len(flat) > 1 else flat[0]) - self.low, -1e30, 1e30
        )

    def step(
        self, state: Tensor, parts: Sequence[Tensor], own: Tensor, in_range: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the distance, as `KnownRange` does, and the next state.

        `own` is the policy's own action of the step before. `in_range` is 1 or 0 for each row.
        """
        xp, control, readings = self._xp, self._control, self.readings(parts)
        inputs = control.split(parts[-1]) if control.spec.moves_actions else None
        later, count = in_range[:, None] * readings, len(self.low)
        later = later + xp.matmul(later, self.on_readings) + self.bias
        if inputs is None:
            moved = xp.minimum(xp.maximum(own, self.bounds[0]), self.bounds[1])
        elif control.spec.rate:
            moved = inputs.held
        else:
            moved = xp.clip(state[:, count:-1] + own * control.reach, -1.0, 1.0)
        excess = xp.abs(readings - state[:, :count] - xp.matmul(moved, self.on_action)) - self.error
        distance = xp.max(xp.minimum(excess, 2 / self.per_margin) * self.per_margin, axis=1)
        base = [inputs.base] if inputs is not None and control.spec.residual else []
        following = xp.concatenate([later, *base, in_range[:, None]], axis=1)
        return xp.maximum(distance, 0.0) * state[:, -1], following


def scaled_bounds(actions: Actions) -> Array:
    """(2, dimensions): -1 and 1 where a Box has a bound."""
    return (np.where(np.isfinite(actions.bounds), 1, 1e30) * [[-1], [1]]).astype(np.float32)
