"""Which of several discounts acts: the one whose trials in training have earned the most."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from exarl_lite.agents.behaviours import LONGEST_TRIAL
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import Array, Trajectory

# Results fade over so many trials, or over so many steps if that is slower.
_TRIALS_REMEMBERED, _STEPS_REMEMBERED = 200, 15_000
_USUAL_RATE = 0.1
_PRIOR_TRIALS = (
    3  # trials that count as having earned the usual, so that a lucky one does not decide
)


class DiscountTrials:
    """A trial is an episode, or so much of a long one, in which one discount acted.

    Envs explore at different rates, so a trial counts by how far it beat the usual of its own env.
    A part of an episode counts by its reward per unit of time, as slow steps would earn more.
    """

    def __init__(self, count: int, replicas: Replicas) -> None:
        self._replicas = replicas
        self._results = np.zeros((2, count))  # by discount: the sum of its gains, and its trials
        self._new = np.zeros((3, count))  # and how far they make the older results fade
        # By actor and env, of its open trial: the reward, and the time beyond 1 a step.
        self._open: dict[tuple[int, int], Array] = {}
        self._usual: dict[tuple[int, int], float] = {}

    def add(self, actor: int, rollout: Trajectory) -> None:
        ends = rollout.ended | ((rollout.episode_step + 1) % LONGEST_TRIAL == 0)
        given = np.zeros((*ends.shape, 2))
        given[:, :, 0] = rollout.reward
        if rollout.duration is not None:
            given[:, :, 1] = rollout.duration - 1
            if rollout.valid is not None:
                given[~rollout.valid] = 0
        for env, row in enumerate(given.cumsum(axis=1)):
            key = actor, env
            # A trial whose beginning was before a checkpoint has no known total.
            unseen = np.nan if rollout.episode_step[env, 0] % LONGEST_TRIAL else 0.0
            before = 0.0 if rollout.restarted[env] else -self._open.get(key, unseen)
            for t in ends[env].nonzero()[0]:
                (earned, overtime), before = row[t] - before, row[t]
                if np.isnan(earned):
                    continue
                steps = rollout.episode_step[env, t] % LONGEST_TRIAL + 1
                is_whole = rollout.ended[env, t] and rollout.episode_step[env, t] < LONGEST_TRIAL
                if not is_whole and steps + overtime > 0:
                    earned *= steps / (steps + overtime)
                gain = earned - self._usual.setdefault(key, earned)
                self._usual[key] += _USUAL_RATE * gain
                fading = min(1 / _TRIALS_REMEMBERED, steps / _STEPS_REMEMBERED)
                self._new[:, rollout.discount_index[env, t]] += gain, 1, fading
            self._open[key] = row[-1] - before

    def best(self, so_far: int) -> int:
        """All learners call it at once."""
        new, self._new = self._replicas.total(self._new), np.zeros_like(self._new)
        self._results = math.exp(-new[2].sum()) * self._results + new[:2]
        gains = self._results[0] / (self._results[1] + _PRIOR_TRIALS)
        return int(gains.argmax()) if gains.max() > gains[so_far] else so_far

    def get_state(self) -> dict[str, Array]:
        return {"discount_trials": self._results}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._results = np.array(stored["discount_trials"])
