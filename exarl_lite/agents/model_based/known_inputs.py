"""The inputs that `Control` adds follow from the readings and the action, so need no predicting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Tensor


class KnownInputs:
    """Observations are scaled vectors, (..., width). Only a teacher's action must be predicted."""

    def __init__(self, spec: ModelSpec, statistics: Mapping[str, Tensor], xp: Any) -> None:
        env, self._xp, self._statistics = spec.env, xp, statistics
        self.control, self._parts = Control(env.control, Actions(env.actions), xp), env.parts
        self._first = env.width - self.control.part.size
        self.is_predicted = np.ones(env.width, np.float32)
        self.is_predicted[self._first : env.width - self.control.widths.base] = 0
        starts = np.cumsum([0, *(part.width for part in env.parts)])
        self._to_errors = np.zeros((env.width, len(env.control.set_points)), np.float32)
        for i, point in enumerate(env.control.set_points):
            for entry, sign in ((point.reading, 1), (point.target, -1)):
                if entry is not None:
                    self._to_errors[starts[entry.part] + entry.start, i] = sign

    def _statistic(self, name: str, usual: float) -> Tensor:
        found = (
            self._statistics.get(f"{x.name}/{name}", np.full(x.width, usual, np.float32))
            for x in self._parts
        )
        return self._xp.concatenate([self._xp.reshape(x, (-1,)) for x in found])

    def inputs(self, observation: Tensor) -> Any:
        """The `Inputs` in an observation, no longer scaled."""
        raw = observation / self._statistic("scale", 1) + self._statistic("mean", 0)
        return self.control.split(raw[..., self._first :])

    def corrected(self, observation: Tensor, action: Tensor, following: Tensor) -> Tensor:
        """`following`, with the inputs that follow exactly from the rest of it."""
        if not self.control.spec.is_used:
            return following
        xp, control, before = self._xp, self.control, self.inputs(observation)
        mean, scale = self._statistic("mean", 0), self._statistic("scale", 1)
        after = self.inputs(following)
        if control.spec.set_points:
            errors = before.errors + xp.matmul((following - observation) / scale, self._to_errors)
            after = after._replace(
                errors=errors, integrals=control.integrated(before.integrals, errors)
            )
        if control.spec.rate:
            held = control.applied(action, before)
            after = after._replace(held=held, is_held=xp.ones_like(before.is_held))
        added = (control.join(after) - mean[self._first :]) * scale[self._first :]
        return xp.concatenate([following[..., : self._first], added], axis=-1)
