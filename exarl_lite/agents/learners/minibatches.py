"""Learning from each round of rollouts for several epochs, in minibatches with advantages."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite import seeding
from exarl_lite.agents.learners.rollouts import RolloutLearner, Rollouts, only_valid
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.learning.advantages import gae
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.moments import Moments
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.request import VALUE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Tensor, Timesteps, Trajectory

_LARGEST_STALENESS_WEIGHT = 2.0
_MOST_BYTES_PER_CALL = 64 << 20


class Minibatch(NamedTuple):
    """Arrays are (sequences, length) unless noted. Without memory, the length is 1."""

    steps: Timesteps
    state: Array  # (sequences, state size)
    action: Array
    log_prob: Array  # under the weights with which this round began
    advantage: Array
    value_target: Array
    valid: Array  # (sequences, 0) if no step needs to be masked


class MinibatchLearner(RolloutLearner):
    """A round is as many rollouts as there are actors.

    Under `async` the actors' weights are a little old. So probabilities are those of the weights
    with which the round began, and an importance weight on the advantages bridges the gap (Hilton
    et al., 2022). In lockstep the two are the same.
    """

    def __init__(
        self,
        settings: AgentSettings,
        networks: Mapping[str, KerasNetwork],
        replicas: Replicas,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(settings, networks, replicas, stopwatch)
        self._rollouts_per_round = replicas.own_actors
        self._length = settings.sequence_length or settings.rollout_length
        of_one = settings.rows_per_actor * settings.rollout_length
        self._per_epoch_of_one, self._per_epoch = (
            min(steps // self._length, max(1, round(steps / settings.batch_size)))
            for steps in (of_one, replicas.actors * of_one)
        )
        self._rng = seeding.generator(
            settings.seed, seeding.Stream.SAMPLING, self.replicas.position
        )
        self._compute_advantages = self.trainer.compile_inference(self.compute_advantages)

    def own_metrics(self) -> tuple[str, ...]:
        return ("behaviour_log_ratio",)

    def learn_from(self, taken: Sequence[Trajectory]) -> None:
        sequences, used = self._sequences(taken)
        is_usual = self.is_usual(taken) and len(taken) in (0, self._rollouts_per_round)
        count, per_epoch = self._round_steps // self._length, self._per_epoch
        size = -(-count // per_epoch)  # sequences of a minibatch
        # A call is as large as with one actor, so that compiling does not grow with the actors.
        per_call = math.gcd(per_epoch, self._per_epoch_of_one)
        if self.replicas.totals(not is_usual)[0]:  # one more size of call serves all such rounds
            per_epoch, per_call = self._minibatches_for(len(used), size), self.settings.epochs
        if sequences is None:  # in the same calls as the other learners, as each averages weights
            for _ in range(self.settings.epochs * per_epoch // per_call):
                self.update(None, per_call)
            return
        # Compiled code needs one size of minibatch, so a few sequences may come twice in an epoch.
        epochs = (self._rng.permutation(used) for _ in range(self.settings.epochs))
        order = np.array([np.resize(epoch, per_epoch * size) for epoch in epochs])
        if is_usual and self.replicas.size == 1:
            nbytes = sum(x.nbytes for x in sequences.steps.arrays()) * per_call / per_epoch
            per_call *= len(order) if nbytes * len(order) <= _MOST_BYTES_PER_CALL else 1
        for indices in order.reshape(-1, per_call, size):
            with self.stopwatch.during("sampling"):
                batches = _take(sequences, indices)
            self.update(batches, per_call)

    def _learn_from_made_up_steps(self) -> None:
        self._rng = np.random.default_rng(0)
        super()._learn_from_made_up_steps()

    def _minibatches_for(self, sequences: int, size: int) -> int:
        """In an epoch. Every learner makes as many as the one that needs the most."""
        return int(self.replicas.gather(np.array(-(-sequences // size))).max())

    def _sequences(self, taken: Sequence[Trajectory]) -> tuple[Minibatch | None, Array]:
        """All of a round's, and the indices of those that hold a valid step."""
        if not taken:
            self._standardised(np.zeros(0))
            return None, np.zeros(0, int)
        rollouts = self.side_by_side(taken)
        log_prob, advantage, value_target = self._advantages(rollouts)
        valid = rollouts.valid if rollouts.valid.size else np.ones(advantage.shape, bool)
        advantage = self._weighted(advantage, log_prob - rollouts.log_prob, valid)
        count = advantage.size // self._length

        def cut(array: Array) -> Array:  # (envs, time, ...) -> (sequences, length, ...)
            return array.reshape(count, self._length, *array.shape[2:])

        is_masked = rollouts.valid.size and self._length > 1
        sequences = Minibatch(
            rollouts.steps.select(np.s_[:, :-1]).map(cut),
            rollouts.state.reshape(count, rollouts.state.shape[2]),
            *map(cut, (rollouts.action, log_prob, advantage, value_target, valid)),
        )
        used = np.flatnonzero(sequences.valid.max(axis=1))
        return sequences if is_masked else sequences._replace(valid=sequences.valid[:, :0]), used

    def _advantages(self, rollouts: Rollouts) -> list[Array]:
        """See `compute_advantages`. It takes one actor's rollout at a time."""
        rows, results = self.settings.rows_per_actor, []
        rollouts = rollouts._replace(valid=rollouts.valid[:, :0])  # so that it is compiled once
        for first in range(0, len(rollouts.reward), rows):
            own = np.s_[first : first + rows]
            one = Rollouts(rollouts.steps.select(own), *(array[own] for array in rollouts[1:]))
            results.append(self._compute_advantages(one, self.normalizer.flat))
        return [np.concatenate(pieces) for pieces in zip(*results, strict=True)]

    def _weighted(self, advantage: Array, log_ratio: Array, valid: Array) -> Array:
        weighted, log_ratio = np.zeros(advantage.shape, np.float32), log_ratio[valid]
        self.metrics.add({"behaviour_log_ratio": float(np.abs(log_ratio).mean())})
        staleness = np.exp(np.minimum(log_ratio, np.log(_LARGEST_STALENESS_WEIGHT)))
        weighted[valid] = self._standardised(advantage[valid]) * staleness
        return weighted

    def _standardised(self, advantage: Array) -> Array:
        """By the mean and deviation over all learners."""
        moments = Moments(())
        moments.update([advantage], self.replicas)
        if moments.count == 1:
            return advantage
        return (advantage - moments.mean) / (np.sqrt(moments.variance) + 1e-8)

    def compute_advantages(
        self, passes: Passes, rollouts: Rollouts
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, advantages and value targets under the current weights."""
        envs, time = rollouts.reward.shape
        length = time // rollouts.state.shape[1]
        count = envs * time // length
        # Each sequence runs from its stored state, as in the updates, and one step further.
        columns = np.arange(0, time, length)[:, None] + np.arange(length + 1)
        steps = rollouts.steps.map(
            lambda x: ops.reshape(ops.take(x, columns, axis=1), (count, length + 1, *x.shape[2:]))
        )
        state = passes.state(ops.reshape(rollouts.state, (count, rollouts.state.shape[2])))
        action = ops.reshape(rollouts.action, (count, length, -1))
        outputs, _ = passes.run("online", steps, state)
        log_prob, _ = distribution_of(self.blueprint.spec).log_prob_and_entropy(
            {name: x[:, :-1] for name, x in outputs.items()}, steps.action_mask[:, :-1], action
        )

        values = ops.reshape(outputs[VALUE][:, :-1], (envs, time))
        bootstrap_value = ops.reshape(outputs[VALUE], (envs, -1))[:, -1:]
        advantage = gae(
            rollouts.scaled_reward(passes.statistics),
            rollouts.discount,
            ops.concatenate([values, bootstrap_value], axis=1),
            self.settings.gae_lambda,
        )
        return ops.reshape(log_prob, (envs, time)), advantage, values + advantage

    def sequences(self, batch: Minibatch, statistics: Named) -> Sequences:
        fields = {x: getattr(batch, x) for x in ("log_prob", "advantage", "value_target")}
        whole = Sequences(batch.steps, batch.state, batch.action, fields)
        return only_valid(whole, batch.valid)


def _take(sequences: Minibatch, indices: Array) -> Minibatch:
    taken: Minibatch = keras.tree.map_structure(lambda x: x.take(indices, axis=0), sequences)
    return taken
