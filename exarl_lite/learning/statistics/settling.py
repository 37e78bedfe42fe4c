"""Measures how many steps the policy takes to follow a step in each set point. See `Trim`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.envs.control.spec import SetPoint
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import Array, Trajectory

_RECENCY = 3  # a step counts by this power of its place in the run, as the policy keeps improving


class Settling:
    """The speed is the sum of the squared steps in a set point over that of its squared errors.

    So it is at most one over the dead time. Noise, loads and exploration can only lower it. The
    error with which an episode starts counts as a step.
    """

    def __init__(self, set_points: Sequence[SetPoint], replicas: Replicas) -> None:
        self._set_points, self._replicas = set_points, replicas
        self._sums, self._steps = np.zeros((2, len(set_points))), 0

    def update(self, rollouts: Sequence[Trajectory]) -> Array:
        """Returns the speed for each set point, in 1 / steps."""
        sums = self._replicas.total(sum(map(self._sums_of, rollouts), np.zeros_like(self._sums)))
        before = self._steps
        self._steps += int(self._replicas.totals(sum(x.reward.size for x in rollouts))[0])
        self._sums = self._sums * (before / max(self._steps, 1)) ** _RECENCY + sums
        return np.asarray(self._sums[0] / np.maximum(self._sums[1], 1e-300)).clip(0, 1)

    def _sums_of(self, rollout: Trajectory) -> Array:
        parts, starts = rollout.steps.observation, rollout.steps.episode_start
        valid = np.ones(rollout.reward.shape, bool) if rollout.valid is None else rollout.valid
        squares = np.square(parts[-1][:, :-1, : len(self._set_points)], dtype=float)
        steps = squares[valid & starts[:, :-1]].sum(axis=0)
        for i, (_, _, target, _) in enumerate(self._set_points):
            if target is not None and valid.shape[1] > 1:
                targets = parts[target.part].reshape(*starts.shape, -1)[..., target.start]
                changes = np.diff(targets.astype(float)) * (valid & ~starts[:, 1:])
                moves = np.pad(changes != 0, ((0, 0), (1, 1)))
                is_step = ~(moves[:, :-2] | moves[:, 2:])  # and not a ramp, or a noisy reading
                steps[i] += np.square(changes[is_step]).sum()
        return np.array([steps, squares[valid].sum(axis=0)])

    def get_state(self) -> dict[str, Array]:
        return {"settling_sums": self._sums, "settling_steps": np.array(self._steps)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._sums, self._steps = np.array(stored["settling_sums"]), int(stored["settling_steps"])
