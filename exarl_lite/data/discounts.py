"""Which of several discounts acts: the one whose trials in training have earned the most."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.learning.protocol import RolloutConsumer
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.models.spec import ACTING_DISCOUNT
from exarl_lite.trajectory import DISCOUNT_INDEX, Array, Trajectory

LONGEST_TRIAL = 1000  # steps of an episode for which one discount acts
# Results fade over so many trials, or over so many steps if that is slower.
_TRIALS_REMEMBERED, _STEPS_REMEMBERED = 200, 15_000
_USUAL_RATE = 0.1
_PRIOR_TRIALS = 3  # count as having earned the usual, so that one lucky trial does not decide


class DiscountBandit(RolloutConsumer):
    """A trial is an episode, or so much of a long one, in which one discount acted.

    Envs explore at different rates, so a trial counts by how far it beat the usual of its own env.
    A part of an episode counts by its reward per unit of time, as slow steps would earn more.
    """

    def __init__(
        self, discounts: Sequence[float], normalizer: Normalizer, replicas: Replicas
    ) -> None:
        """The choice is one of the normalizer's statistics, so actors and policies get it."""
        self._discounts, self._normalizer, self._replicas = discounts, normalizer, replicas
        normalizer.set(ACTING_DISCOUNT, (count := len(discounts)) // 2)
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
                self._new[:, rollout.extras[DISCOUNT_INDEX][env, t]] += gain, 1, fading
            self._open[key] = row[-1] - before

    def choose(self) -> None:
        """All learners call it at once."""
        new, self._new = self._replicas.total(self._new), np.zeros_like(self._new)
        self._results = math.exp(-new[2].sum()) * self._results + new[:2]
        gains = self._results[0] / (self._results[1] + _PRIOR_TRIALS)
        if gains.max() > gains[int(self._normalizer.get(ACTING_DISCOUNT))]:
            self._normalizer.set(ACTING_DISCOUNT, int(gains.argmax()))

    def chosen(self) -> dict[str, float]:
        return {"gamma": self._discounts[int(self._normalizer.get(ACTING_DISCOUNT))]}

    def get_state(self) -> dict[str, Array]:
        return {"discount_trials": self._results}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._results = np.array(stored["discount_trials"])
