"""Learning from fresh rollouts, which are then forgotten: one update for each round of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from exarl_lite.agents.batch import Sequences
from exarl_lite.agents.learners.gradient import GradientLearner
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.buffers.returns import clipped
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Tensor, Timesteps, Trajectory, concatenate

_LEAST_SHARE_OF_A_ROUND = 0.25


class Rollouts(NamedTuple):
    """Rollouts side by side. Arrays are (envs, time) unless noted."""

    steps: Timesteps  # (envs, time + 1, ...)
    state: Array  # (envs, sequences, state size): on entering each sequence
    action: Array
    log_prob: Array
    reward: Array  # raw
    discount: Array  # 0 at every episode's end
    final_value: Array  # discounted; stands in for the future that a truncation cut off
    valid: Array

    def scaled_reward(self, statistics: Named) -> Tensor:
        return self.reward * statistics[REWARD_SCALE] + self.final_value


class RolloutLearner(GradientLearner):
    """A round is a rollout per actor in lockstep, and else each rollout as it arrives.

    Learners learn together once each has a round. If one has two, they do not wait for the rest,
    whose actors must be slow: those then add nothing to the gradient.
    """

    def __init__(
        self,
        settings: AgentSettings,
        networks: Mapping[str, KerasNetwork],
        replicas: Replicas,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(settings, networks, replicas, stopwatch)
        (self._gamma,) = settings.discounts
        lockstep = settings.workflow == "sync"
        self._rollouts_per_round = replicas.own_actors if lockstep else 1
        self._pending: list[Trajectory] = []
        self._short: deque[Trajectory] = deque(maxlen=2 * replicas.own_actors)
        self._has_gaps = False  # which the first rollout shows, before anything is compiled
        self._sequence = 1  # a rollout is learned from in whole sequences of this length

    def learn(self) -> None:
        with self.stopwatch.during("sampling"):
            for rollout in self.take_arrivals():
                self._has_gaps = rollout.valid is not None
                is_whole = rollout.reward.shape[1] == self.settings.rollout_length
                (self._pending if is_whole else self._short).append(rollout)
        learned: list[Trajectory] = []
        rounds, overdue = 0, 1
        while overdue:
            with self.stopwatch.during("sampling"):
                has = len(self._pending) // self._rollouts_per_round
                ready, overdue = map(int, self.replicas.totals(has > 0, has > 1))
                if ready < self.replicas.size and not overdue:
                    break
                count = self._rollouts_per_round if has else 0
                taken, self._pending = self._pending[:count], self._pending[count:]
                limit = self.normalizer.reward_limit
                rollouts = side_by_side(taken, self._gamma, limit) if taken else None
            self.learn_from(rollouts)
            learned, rounds = learned + taken, rounds + 1
        if rounds:
            with self.stopwatch.during("sampling"):
                # Only now: updates must see the inputs as the actors did, or the ratio leaves 1.
                self.normalizer.update_inputs(learned)

    def finish(self) -> None:
        """One more round, of the rollouts that have the length with the most steps."""
        by_length: dict[int, list[Trajectory]] = {}
        for rollout in (*self._pending, *self._short):
            length = rollout.reward.shape[1] // self._sequence * self._sequence
            by_length.setdefault(length, []).append(rollout)
        self._pending.clear()
        self._short.clear()
        length = max(by_length, key=lambda x: x * len(by_length[x]), default=0)
        taken = by_length[length] if length else []
        steps = length * len(taken) * self.settings.rows_per_actor
        usual = (
            self._rollouts_per_round * self.settings.rows_per_actor * self.settings.rollout_length
        )
        got, wanted = self.replicas.totals(steps, usual)
        if got >= _LEAST_SHARE_OF_A_ROUND * wanted:  # fewer would only add noise
            limit = self.normalizer.reward_limit
            cut = [rollout.head(length) for rollout in taken]
            self.learn_from(side_by_side(cut, self._gamma, limit) if cut else None, got / wanted)

    def learn_from(self, rollouts: Rollouts | None, share: float = 1.0) -> None:
        """`share` is of the steps of a usual round."""
        if rollouts is not None:
            steps = rollouts.steps.select(None)
            rollouts = Rollouts(steps, *(array[None] for array in rollouts[1:]))
        self.update(rollouts, 1)

    def sequences(self, batch: Any, statistics: Named) -> Sequences:
        reward = batch.scaled_reward(statistics)
        fields = {"reward": reward, "discount": batch.discount, "log_prob": batch.log_prob}
        state = batch.state[:, 0]
        whole = Sequences(batch.steps, state, batch.action, fields, lookahead_in_training=True)
        return only_valid(whole, batch.valid) if self._has_gaps else whole


def only_valid(sequences: Sequences, valid: Tensor) -> Sequences:
    return sequences._replace(valid=valid, weight=ops.ones(valid.shape[:1]))


def side_by_side(
    rollouts: Sequence[Trajectory], gamma: float, reward_limit: float | None
) -> Rollouts:
    def joined(field: str) -> Array:
        return np.concatenate([getattr(rollout, field) for rollout in rollouts])

    reward, state = joined("reward"), joined("state")
    envs = len(reward)
    return Rollouts(
        concatenate([rollout.steps for rollout in rollouts]),
        state.reshape(envs, max(len(state) // envs, 1), state.shape[1]),  # none without memory
        joined("action"),
        joined("log_prob"),
        clipped(reward, reward_limit),
        np.where(joined("ended"), 0, gamma).astype(np.float32),
        joined("final_value") * np.float32(gamma),
        np.ones(reward.shape, bool) if rollouts[0].valid is None else joined("valid"),
    )
