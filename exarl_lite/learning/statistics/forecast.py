"""Fits a `Forecast` to all steps so far by least squares, and keeps its worst error on new ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.forecast import scaled_bounds
from exarl_lite.models.spec import FORECAST_ERROR, FORECAST_IS_KNOWN, FORECAST_KERNEL, ModelSpec
from exarl_lite.trajectory import Array, Trajectory

_STEPS_TO_FIT, _STEPS_TO_TRUST = 100, 500  # before errors count, and before the forecast is used
_RIDGE = 1e-4


class ForecastFit:
    def __init__(self, spec: ModelSpec, replicas: Replicas) -> None:
        actions, self._parts, self._replicas = (
            Actions(spec.env.actions),
            spec.forecast_parts,
            replicas,
        )
        self._control, self._bounds = Control(spec.env.control, actions), scaled_bounds(actions)
        self._count = count = sum(part.size for part in self._parts.values())
        self._inputs = count + actions.dimensions + 1
        # Of rows with the readings less `_origin`, the applied action, 1, and their changes.
        self._products = np.zeros((self._inputs + count,) * 2)
        self._origin, self._worst = np.zeros(count), np.zeros(count)

    @property
    def _steps(self) -> float:
        return float(self._products[self._inputs - 1, self._inputs - 1])

    def update(
        self, rollouts: Sequence[Trajectory], statistics: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Returns its own statistics. Steps with a reading out of range are left out."""
        low, high = (
            np.concatenate(
                [statistics[f"{part.name}/{x}"].ravel() for part in self._parts.values()]
            )
            for x in ("low", "high")
        )
        if not self._steps:
            self._origin = low.astype(float)
        rows = np.concatenate([self._products[:0], *(self._rows(x, low, high) for x in rollouts)])
        if self._steps >= _STEPS_TO_FIT:
            errors = rows[:, self._inputs :] - rows[:, : self._inputs] @ self._kernel
            worst = self._replicas.gather(np.abs(errors).max(axis=0, initial=0))
            self._worst = np.maximum(self._worst, worst.max(axis=0))
        self._products = self._products + self._replicas.total(rows.T @ rows)
        vars(self).pop("_kernel", None)
        if self._steps < _STEPS_TO_TRUST or not self._worst.any():
            return {}
        kernel = self._kernel.copy()
        kernel[-1] += (low - self._origin) @ kernel[: self._count]
        return {
            FORECAST_IS_KNOWN: np.ones(()),
            FORECAST_KERNEL: kernel,
            FORECAST_ERROR: self._worst,
        }

    def _rows(self, rollout: Trajectory, low: Array, high: Array) -> Array:
        steps, action = rollout.steps, self._control.applied_in(rollout).clip(*self._bounds)
        shape = *steps.episode_start.shape, -1
        readings = np.concatenate([steps.observation[x].reshape(shape) for x in self._parts], -1)
        in_range: Any = ((low <= readings) & (readings <= high)).all(axis=-1)
        used = in_range[:, :-1] & in_range[:, 1:] & ~steps.episode_start[:, 1:]
        before, after = readings[:, :-1][used].astype(float), readings[:, 1:][used]
        return np.column_stack(
            [before - self._origin, action[used], np.ones(len(before)), after - before]
        )

    @functools.cached_property
    def _kernel(self) -> Array:
        """(inputs, readings), with the bias as its last row."""
        ones = self._inputs - 1
        means = self._products[ones] / self._steps
        covariance = self._products / self._steps - np.outer(means, means)
        deviation = np.sqrt(np.diag(covariance)[:ones].clip(0))
        scale = np.divide(
            1, deviation, where=deviation > 1e-6 * np.abs(means[:ones]), out=np.zeros(ones)
        )
        correlation = covariance[:ones, :ones] * np.outer(scale, scale) + _RIDGE * np.eye(ones)
        slopes = np.linalg.solve(correlation, covariance[:ones, self._inputs :] * scale[:, None])
        slopes *= scale[:, None]
        return np.vstack([slopes, means[self._inputs :] - means[:ones] @ slopes])

    def get_state(self) -> dict[str, Array]:
        return {
            "forecast_products": self._products,
            "forecast_rest": np.array([self._origin, self._worst]),
        }

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._products = np.array(stored["forecast_products"])
        vars(self).pop("_kernel", None)
        self._origin, self._worst = np.array(stored["forecast_rest"])
