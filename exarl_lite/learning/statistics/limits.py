"""The penalty for breaking a limit. Its weight is a Lagrange multiplier, which the run finds.

The weight rises while training breaks the limit on more than `limit_share` of its steps, and falls
otherwise (Tessler et al., 2019). Training explores, so the saved policy breaks it less often still.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.config.sections import Bound
from exarl_lite.envs.info import printable
from exarl_lite.learning.replicas import ALONE, Replicas
from exarl_lite.learning.statistics.moments import Bounds, RobustMoments
from exarl_lite.trajectory import Array, Trajectory, excess_names

_FIRST_WEIGHT, _WEIGHTS = 3.0, (0.1, 1000.0)  # in usual rewards
# The weight changes once in a window of steps. Windows grow with the run, as a policy that has
# taken long to learn also takes long to follow a new weight.
_SHORTEST_WINDOW, _WINDOWS_SO_FAR = 200, 25
_RATE, _LARGEST_ERROR, _LEAST_SHARE = 0.1, 3.0, 0.002
_FURTHEST = 3.0  # in deviations; a step further beyond a bound costs no more


def _widened(low: Array, high: Array) -> Bounds:
    room = np.where(high > low, 3 * (high - low), np.inf)
    return low - room, high + room


def deviations_in(stored: Mapping[str, Array], bounds: Sequence[Bound]) -> Array:
    """Of each bound's excess, from a learner's state."""
    if not bounds:
        return np.zeros(0)
    (penalty := LimitPenalty(bounds, 0, ALONE)).set_state(stored)
    return penalty.scales[1]


class LimitPenalty:
    """It sees every arriving step once, and is the same on all learners."""

    def __init__(self, bounds: Sequence[Bound], limit_share: float, replicas: Replicas) -> None:
        self.names, self._share, self._replicas = excess_names(len(bounds)), limit_share, replicas
        limits = sorted({bound.name for bound in bounds})
        self._limits = [printable(name) for name in limits]
        self._limit_of = np.array([limits.index(bound.name) for bound in bounds])
        self._moments = [RobustMoments((), _widened) for _ in bounds]
        self._rewards = RobustMoments((), _widened)  # of the sizes of those that are not 0
        self._weights = np.full(len(limits), _FIRST_WEIGHT)
        # For the run and for the window: the steps that broke each limit, and then all steps.
        self._counts = np.zeros((2, len(limits) + 1))

    def update_scales(self, rollouts: Sequence[Trajectory]) -> list[list[Array]]:
        """Demonstrations get this alone, as the policy did not act in them.

        Returns each step's excess, by bound and by rollout.
        """
        excess = [[x.where_valid(x.extra(name)).ravel() for x in rollouts] for name in self.names]
        steps = sum(x.env_steps for x in rollouts)
        for moments, pieces in zip(self._moments, excess, strict=True):
            moments.update([x[~np.isnan(x)] for x in pieces], self._replicas, steps)
        sizes = [np.abs(x.reward[x.reward != 0]) for x in rollouts]
        self._rewards.update(sizes, self._replicas, steps)
        return excess

    def update(self, rollouts: Sequence[Trajectory]) -> None:
        excess, counts = self.update_scales(rollouts), np.zeros(len(self._limits) + 1)
        for rollout, *own in zip(rollouts, *excess, strict=True):
            if not rollout.is_evaluation:
                beyond = np.array(own) > 0
                counts[:-1] += [
                    beyond[self._limit_of == i].any(0).sum() for i in range(len(self._limits))
                ]
        counts[-1] = sum(x.env_steps for x in rollouts)
        self._counts += self._replicas.total(counts)
        run, window = self._counts
        if window[-1] >= max(_SHORTEST_WINDOW, run[-1] / _WINDOWS_SO_FAR):
            error = (window[:-1] / window[-1] - self._share) / max(self._share, _LEAST_SHARE)
            factor = np.exp(_RATE * np.minimum(error, _LARGEST_ERROR))
            self._weights, window[:] = (self._weights * factor).clip(*_WEIGHTS), 0

    @property
    def scales(self) -> Array:
        """(3, bounds): the mean and the deviation of each bound's excess, and its weight."""
        means, variances = np.array([(x.mean, x.variance) for x in self._moments]).T
        deviations = np.where(variances > 0, np.sqrt(variances), np.abs(means) + (means == 0))
        return np.array([means, deviations, self._weights[self._limit_of]])

    def of(self, extras: Mapping[str, Array]) -> Array:
        """Each step's penalty, in the env's units. It grows with the excess, to lead back."""
        _, deviations, weights = self.scales
        excess = np.stack([extras[name] for name in self.names], axis=-1)
        costs = np.where(excess > 0, 1 + np.minimum(excess / deviations, _FURTHEST), 0)
        usual = np.sqrt(self._rewards.variance + self._rewards.mean**2) or 1
        return (usual * costs @ weights).astype(np.float32)

    def violations(self) -> dict[str, float]:
        *broken, steps = self._counts[0].tolist()
        return {name: x / max(steps, 1) for name, x in zip(self._limits, broken, strict=True)}

    def metrics(self) -> dict[str, float]:
        pairs = zip(self._limits, self._weights.tolist(), strict=True)
        return {f"limit_weight/{name}": weight for name, weight in pairs}

    def get_state(self) -> dict[str, Array]:
        state = {"limit_weights": self._weights, "limit_counts": self._counts.copy()}
        for index, moments in enumerate(self._moments):
            state |= moments.get_state(f"limit_{index}")
        return state | self._rewards.get_state("limit_rewards")

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._weights, self._counts = (
            np.array(stored[f"limit_{x}"]) for x in ("weights", "counts")
        )
        for index, moments in enumerate(self._moments):
            moments.set_state(stored, f"limit_{index}")
        self._rewards.set_state(stored, "limit_rewards")
