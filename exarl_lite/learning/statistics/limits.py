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
_SHARE_OF_AN_END = 0.5  # of its cost, which the penalties of going on may reach
_LONGEST_HORIZON = 1000  # steps


def _widened(low: Array, high: Array) -> Bounds:
    room = np.where(high > low, 3 * (high - low), np.inf)
    return low - room, high + room


def deviations_in(stored: Mapping[str, Array], bounds: Sequence[Bound]) -> Array:
    """Of each bound's excess, from a learner's state."""
    if not bounds:
        return np.zeros(0)
    (penalty := LimitPenalty(bounds, 0, 0, ALONE)).set_state(stored)
    return penalty.scales[1]


class _Shutdowns:
    """Tells when a higher weight would teach the agent to end its episodes.

    A terminated episode pays no more penalties, so they must stay below the env's own cost of an
    end. That is not so if an end pays anyway, as a goal does, or comes at a set time.
    """

    def __init__(self, horizon: float, replicas: Replicas) -> None:
        self._horizon, self._replicas = horizon, replicas
        # For the run and for the window: the terminated episodes, their lengths and the squares of
        # those, their last rewards, all other rewards, and the penalties.
        self.sums = np.zeros((2, 6))

    def add(self, rollouts: Sequence[Trajectory], penalties: Sequence[Array]) -> None:
        sums = np.zeros(self.sums.shape[1])
        for x, own in zip(rollouts, penalties, strict=True):
            ends, lengths = x.terminated, x.episode_step[x.terminated] + 1.0
            terms = ends, lengths, lengths**2, x.reward[ends], x.reward[~ends], x.where_valid(own)
            sums += [term.sum(dtype=float) for term in terms]
        self.sums += self._replicas.total(sums)

    def would_pay(self, steps: float) -> bool:
        """Judges the window, which had so many steps, and begins the next."""
        (count, lengths, squares, *_), (ends, _, _, last, others, penalties) = self.sums.tolist()
        self.sums[1] = 0
        lengths_differ = count * squares > 1.0001 * lengths**2
        if not (lengths_differ and 0 < ends < steps):
            return False
        cost_of_an_end = self._horizon * others / (steps - ends) - last / ends
        return 0 < _SHARE_OF_AN_END * cost_of_an_end < self._horizon * penalties / steps


class LimitPenalty:
    """It sees every arriving step once, and is the same on all learners."""

    def __init__(
        self, bounds: Sequence[Bound], limit_share: float, gamma: float, replicas: Replicas
    ) -> None:
        self.names, self._share, self._replicas = excess_names(len(bounds)), limit_share, replicas
        self._horizon = 1 / max(1 - gamma, 1 / _LONGEST_HORIZON)
        limits = sorted({bound.name for bound in bounds})
        self._limits = [printable(name) for name in limits]
        self._limit_of = np.array([limits.index(bound.name) for bound in bounds])
        self._moments = [RobustMoments((), _widened) for _ in bounds]
        self._rewards = RobustMoments((), _widened)  # of the sizes of those that are not 0
        self._weights = np.full(len(limits), _FIRST_WEIGHT)
        # For the run and for the window: the steps that broke each limit, and then all steps.
        self._counts = np.zeros((2, len(limits) + 1))
        self._shutdowns = _Shutdowns(self._horizon, replicas)

    def update_scales(self, rollouts: Sequence[Trajectory]) -> list[list[Array]]:
        """Demonstrations get this alone, as the policy did not act in them.

        Returns each step's excess, by bound and by rollout.
        """
        excess = [[x.where_valid(x.extra(name)).ravel() for x in rollouts] for name in self.names]
        steps = sum(x.env_steps for x in rollouts)
        for moments, pieces in zip(self._moments, excess, strict=True):
            moments.update([x[~np.isnan(x)] for x in pieces], self._replicas, steps)
        # The reward of an end stands for all the steps that would have followed.
        sizes = (np.abs(x.reward) / np.where(x.terminated, self._horizon, 1) for x in rollouts)
        self._rewards.update([x[x != 0].astype(np.float32) for x in sizes], self._replicas, steps)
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
        trained = [x for x in rollouts if not x.is_evaluation]
        self._shutdowns.add(trained, [self.of_rollout(x) for x in trained])
        run, window = self._counts
        if window[-1] >= max(_SHORTEST_WINDOW, run[-1] / _WINDOWS_SO_FAR):
            error = (window[:-1] / window[-1] - self._share) / max(self._share, _LEAST_SHARE)
            most = 0 if self._shutdowns.would_pay(window[-1]) else _LARGEST_ERROR
            factor = np.exp(_RATE * np.minimum(error, most))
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

    def of_rollout(self, rollout: Trajectory) -> Array:
        return self.of({name: rollout.extra(name) for name in self.names})

    def violations(self) -> dict[str, float]:
        *broken, steps = self._counts[0].tolist()
        return {name: x / max(steps, 1) for name, x in zip(self._limits, broken, strict=True)}

    def metrics(self) -> dict[str, float]:
        pairs = zip(self._limits, self._weights.tolist(), strict=True)
        return {f"limit_weight/{name}": weight for name, weight in pairs}

    def get_state(self) -> dict[str, Array]:
        state = {"limit_weights": self._weights, "limit_counts": self._counts.copy()}
        state["limit_shutdowns"] = self._shutdowns.sums.copy()
        for index, moments in enumerate(self._moments):
            state |= moments.get_state(f"limit_{index}")
        return state | self._rewards.get_state("limit_rewards")

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._weights, self._counts = (
            np.array(stored[f"limit_{x}"]) for x in ("weights", "counts")
        )
        self._shutdowns.sums[:] = stored.get("limit_shutdowns", 0)  # an older checkpoint has none
        for index, moments in enumerate(self._moments):
            moments.set_state(stored, f"limit_{index}")
        self._rewards.set_state(stored, "limit_rewards")
