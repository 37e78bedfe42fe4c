"""Sources that go through each round several times, in minibatches that have advantages.

Under `async` the actors' weights are a little old. So probabilities are those of the weights with
which the round began, and an importance weight on the advantages bridges the gap (Hilton et al.,
2022). In lockstep the two are the same.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from exarl_lite.data import packing
from exarl_lite.data.buffers.fresh_episodes import FreshEpisodes, Pieces
from exarl_lite.data.buffers.returns import clipped
from exarl_lite.data.lengths import RowLength
from exarl_lite.data.on_policy import (
    OnPolicySource,
    Rollouts,
    RolloutStacker,
    Rounds,
    map_arrays,
    select,
)
from exarl_lite.learning import smoothing
from exarl_lite.learning.advantages import gae
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.bound_network import BoundNetwork
from exarl_lite.learning.protocol import Replays
from exarl_lite.learning.source import Block, MakeRollout, Shared
from exarl_lite.learning.statistics.moments import Moments
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import Named
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.trajectory import Array, Arrays, Tensor, Timesteps, Trajectory

_LARGEST_STALENESS_WEIGHT = 2.0
_MOST_BYTES_PER_CALL = 64 << 20
_LOG_RATIO = "behaviour_log_ratio"
_WAITING = "episodes_"  # in a checkpoint, the prefix of the episodes that wait for their round


class Epochs(NamedTuple):
    """The settings that say how a round is gone through."""

    number: int
    batch_size: int  # in steps, of all learners together
    gae_lambda: float
    rng: np.random.Generator
    prices_changes: bool = False  # of the action; see `smoothing`

    def order(self, used: Array | int, per_epoch: int) -> Array:
        """(epochs, per_epoch) indices. Some may come twice, as all minibatches have one size."""
        shuffled = (self.rng.permutation(used) for _ in range(self.number))
        return np.array([np.resize(epoch, per_epoch) for epoch in shuffled])


class Minibatch(NamedTuple):
    """Arrays are (sequences, length) unless noted. Without memory, the length is 1."""

    steps: Timesteps
    state: Array  # (sequences, state size)
    action: Array
    log_prob: Array  # under the weights with which this round began
    advantage: Array
    value_target: Array
    valid: Array  # (sequences, 0) if no step needs to be masked
    extras: dict[str, Array]

    def as_sequences(self, statistics: Named) -> Sequences:
        fields = {x: getattr(self, x) for x in ("log_prob", "advantage", "value_target")}
        return Sequences(self.steps, self.state, self.action, fields, self.extras)


class MinibatchSource(OnPolicySource):
    """Cuts a round's rollouts into sequences of one length."""

    metric_names = (_LOG_RATIO,)

    def __init__(self, shared: Shared, rounds: Rounds, trainer: Trainer, epochs: Epochs) -> None:
        super().__init__(shared, rounds)
        self._epochs, self._length = epochs, rounds.state_interval
        self.stacker = RolloutStacker(shared, rounds, trainer)
        of_one = math.prod(rounds.shape)
        self._per_epoch_of_one, self._per_epoch = (
            min(steps // self._length, max(1, round(steps / epochs.batch_size)))
            for steps in (of_one, shared.replicas.actors * of_one)
        )
        self._compute_advantages = trainer.compile_inference(self.compute_advantages)

    def blocks_of(self, taken: Sequence[Trajectory]) -> Iterator[Block]:
        sequences, used = self._cut_up(taken)
        is_usual = self.stacker.is_usual(taken) and len(taken) in (0, self._rounds.rollouts)
        epochs, per_epoch = self._epochs.number, self._per_epoch
        size = -(-(self._rounds.steps // self._length) // per_epoch)  # sequences of a minibatch
        # A call is as large as with one actor, so that compiling does not grow with the actors.
        per_call = math.gcd(per_epoch, self._per_epoch_of_one)
        if self._replicas.totals(not is_usual)[0]:  # all unusual rounds share one size of call
            per_epoch, per_call = _minibatches_for(self._shared, len(used), size), epochs
        if sequences is None:  # as many calls as the other learners, for the weights' average
            yield from [Block(None, per_call)] * (epochs * per_epoch // per_call)
            return
        if is_usual and self._replicas.size == 1:
            nbytes = sum(x.nbytes for x in sequences.steps.arrays()) * per_call / per_epoch
            per_call *= epochs if nbytes * epochs <= _MOST_BYTES_PER_CALL else 1
        order = self._epochs.order(used, per_epoch * size)
        yield from _blocks(self._shared, sequences, order.reshape(-1, per_call, size))

    def trial_block(self, make_rollout: MakeRollout) -> Block:
        trial = copy.copy(self)
        trial._epochs = self._epochs._replace(rng=np.random.default_rng(0))
        return OnPolicySource.trial_block(trial, make_rollout)

    def _cut_up(self, taken: Sequence[Trajectory]) -> tuple[Minibatch | None, Array]:
        """All the sequences of a round, and the indices of those that hold a valid step."""
        if not taken:
            _standardised(self._shared, np.zeros(0))
            return None, np.zeros(0, int)
        rollouts = self.stacker.stack(taken)
        log_prob, advantage, value_target, *next_mean = self._advantages(rollouts)
        valid = rollouts.valid if rollouts.valid.size else np.ones(advantage.shape, bool)
        advantage, unit = _weighted(self._shared, advantage, log_prob - rollouts.log_prob, valid)
        extras = rollouts.extras | dict(zip([smoothing.NEXT_MEAN], next_mean, strict=False))
        if self._epochs.prices_changes:
            extras |= _prices(self._shared, rollouts.reward, valid & (rollouts.discount > 0), unit)
        count = advantage.size // self._length

        def cut(array: Array) -> Array:  # (envs, time, ...) -> (sequences, length, ...)
            return array.reshape(count, self._length, *array.shape[2:])

        timed = rollouts.action, log_prob, advantage, value_target, valid, extras
        sequences = Minibatch(
            rollouts.steps.select(np.s_[:, :-1]).map(cut),
            rollouts.state.reshape(count, rollouts.state.shape[2]),
            *map_arrays(cut, timed),
        )
        used = np.flatnonzero(sequences.valid.max(axis=1))
        is_masked = rollouts.valid.size and self._length > 1
        return sequences if is_masked else sequences._replace(valid=sequences.valid[:, :0]), used

    def _advantages(self, rollouts: Rollouts) -> list[Array]:
        """`compute_advantages` on one actor's rollout at a time, so that it is compiled once."""
        rows, statistics = self._rounds.shape[0], self._shared.normalizer.flat
        rollouts = rollouts._replace(valid=rollouts.valid[:, :0])
        results = [
            self._compute_advantages(select(rollouts, np.s_[first : first + rows]), statistics)
            for first in range(0, len(rollouts.reward), rows)
        ]
        return [np.concatenate(pieces) for pieces in zip(*results, strict=True)]

    def compute_advantages(self, bound: BoundNetwork, rollouts: Rollouts) -> list[Tensor]:
        """Log-probabilities, advantages and value targets under the current weights.

        The mean action of each next step follows them, if smoothing has no other way to see it.
        """
        envs, time = rollouts.reward.shape
        length = time // rollouts.state.shape[1]
        count = envs * time // length
        # Each sequence runs from its stored state, as in the updates, and one step further.
        columns = np.arange(0, time, length)[:, None] + np.arange(length + 1)
        steps = rollouts.steps.map(
            lambda x: ops.reshape(ops.take(x, columns, axis=1), (count, length + 1, *x.shape[2:]))
        )
        state = bound.state(ops.reshape(rollouts.state, (count, rollouts.state.shape[2])))
        action = ops.reshape(rollouts.action, (count, length, -1))
        outputs, _ = bound.run("online", steps, state)
        log_prob, _ = distribution_of(bound.network.spec).log_prob_and_entropy(
            {name: x[:, :-1] for name, x in outputs.items()}, steps.action_mask[:, :-1], action
        )

        values = ops.reshape(outputs[VALUE][:, :-1], (envs, time))
        bootstrap_value = ops.reshape(outputs[VALUE], (envs, -1))[:, -1:]
        advantage = gae(
            rollouts.scaled_reward(bound.statistics),
            rollouts.discount,
            ops.concatenate([values, bootstrap_value], axis=1),
            self._epochs.gae_lambda,
        )
        found = [ops.reshape(log_prob, (envs, time)), advantage, values + advantage]
        if self._epochs.prices_changes and self._length == 1:
            found.append(ops.reshape(outputs["mean"][:, 1:], (envs, time, -1)))
        return found


class EpisodeSource(OnPolicySource):
    """A round learns from the whole episodes that ended in it, packed into rows.

    An episode's first steps may come from older weights, which counts as staleness.
    """

    metric_names = (_LOG_RATIO,)

    def __init__(
        self,
        shared: Shared,
        rounds: Rounds,
        trainer: Trainer,
        epochs: Epochs,
        length: RowLength,
        cut_after: int,  # steps of an episode
    ) -> None:
        super().__init__(shared, rounds)
        self._epochs, self._row_length, self.parts = epochs, length, [length]
        self._episodes = FreshEpisodes(cut_after, rounds.extras)
        self._state_size = 0  # until an episode has had to be cut
        self._forward = trainer.compile_inference(_log_prob_and_value)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._episodes.add(actor, self.penalised(trajectory))

    def last_blocks(self) -> Iterator[Block]:
        self._episodes.close_all()
        return self.blocks_of(())

    def blocks_of(self, taken: Sequence[Trajectory]) -> Iterator[Block]:
        pieces, epochs = self._episodes.take(), self._epochs
        self._row_length.update(pieces.longest if pieces else 0)
        if not self._replicas.totals(pieces is not None)[0]:
            return
        length = self._row_length.settle()
        size = max(1, round(epochs.batch_size / length / self._replicas.size))  # of a minibatch
        if pieces is None:
            _standardised(self._shared, np.zeros(0))
            yield from [Block(None, epochs.number)] * _minibatches_for(self._shared, 0, size)
            return
        rows = self._with_advantages(pieces, pieces.rows(length), size)
        per_epoch = _minibatches_for(self._shared, len(rows.valid), size)
        order = epochs.order(len(rows.valid), per_epoch * size)
        yield from _blocks(self._shared, rows, order.reshape(per_epoch, epochs.number, size))

    def trial_block(self, make_rollout: MakeRollout) -> Block:
        epochs = self._epochs._replace(rng=np.random.default_rng(0))
        trial = copy.copy(self)
        trial._epochs, trial._row_length = epochs, copy.copy(self._row_length)
        trial._episodes = FreshEpisodes(self._episodes.limit, self._rounds.extras)
        trial.add(0, make_rollout(1, 4))
        return next(trial.last_blocks())

    def _with_advantages(self, pieces: Pieces, places: Array, size: int) -> Minibatch:
        for given in pieces.states.values():
            self._state_size = len(given)
        state = np.zeros((len(places), self._state_size), np.float32)
        for row, start in enumerate(places[:, 0].tolist()):
            state[row] = pieces.states.get(start, 0)
        log_prob, value = np.zeros((2, len(pieces.valid)), np.float32)
        for some in np.resize(np.arange(len(places)), (-(-len(places) // size), size)):
            at = places[some]
            inputs = pieces.steps.select(at), state[some], pieces.action[at]
            found = self._forward(inputs, self._shared.normalizer.flat)
            # Padding repeats a last observation, and only its first place has the right memory.
            real = np.diff(at, prepend=-1) != 0
            log_prob[at[real]], value[at[real]] = (x[real] for x in found)

        advantage, valid = self._advantages(pieces, value), pieces.valid
        weighted, unit = _weighted(self._shared, advantage, log_prob - pieces.log_prob, valid)
        extras = pieces.extras
        if self._epochs.prices_changes:
            reward = clipped(pieces.reward, self._shared.normalizer.reward_limit)
            extras = extras | _prices(self._shared, reward, valid & np.roll(valid, -1), unit)
        timed = pieces.action, log_prob, weighted, value + advantage, valid, extras
        return Minibatch(pieces.steps.select(places[:, :-1]), state, *select(timed, places[:, :-1]))

    def _advantages(self, pieces: Pieces, value: Array) -> Array:
        """These are computed in NumPy, because the pieces' total length differs in every round."""
        normalizer, goes_on = self._shared.normalizer, pieces.valid & ~pieces.terminated
        reward = clipped(pieces.reward, normalizer.reward_limit) * normalizer.get(REWARD_SCALE)
        reward = np.where(pieces.valid, reward, value)  # so a last observation has no error
        discount = goes_on * self._rounds.gamma ** pieces.duration.astype(float)
        rows = reward[None], discount[None], np.pad(value, (0, 1))[None]
        return gae(*rows, self._epochs.gae_lambda, np)[0].astype(np.float32)

    def get_replay(self) -> Arrays:
        return {**super().get_replay(), **packing.as_arrays(self._episodes.waiting(), _WAITING)}

    def set_replay(self, replays: Replays) -> None:
        super().set_replay(replays)
        for episode in self._own_share(replays, _WAITING):
            self._episodes.add(0, episode)
            self._episodes.close_all()


def _blocks(shared: Shared, sequences: Minibatch, order: Array) -> Iterator[Block]:
    """`order` has the indices of the sequences, as (blocks, updates, size of a minibatch)."""
    for indices in order:
        with shared.stopwatch.during("sampling"):
            batches = map_arrays(lambda x, at=indices: x.take(at, axis=0), sequences)
        yield Block(batches, len(indices))


def _minibatches_for(shared: Shared, sequences: int, size: int) -> int:
    """How many an epoch has. Every learner makes as many as the one that needs the most."""
    return int(shared.replicas.gather(np.array(-(-sequences // size))).max())


def _weighted(
    shared: Shared, advantage: Array, log_ratio: Array, valid: Array
) -> tuple[Array, float]:
    """The standardised advantages, weighted for the age of the acting weights, and their unit."""
    weighted, log_ratio = np.zeros(advantage.shape, np.float32), log_ratio[valid]
    shared.metrics.add({_LOG_RATIO: float(np.abs(log_ratio).mean())})
    staleness = np.exp(np.minimum(log_ratio, np.log(_LARGEST_STALENESS_WEIGHT)))
    standardised, unit = _standardised(shared, advantage[valid])
    weighted[valid] = standardised * staleness
    return weighted, unit


def _prices(shared: Shared, reward: Array, goes_on: Array, unit: float) -> dict[str, Array]:
    """In the `unit` of the advantages."""
    scaled = reward * shared.normalizer.get(REWARD_SCALE) / unit
    return {smoothing.PRICE: smoothing.prices_in_round(scaled, goes_on).astype(np.float32)}


def _standardised(shared: Shared, advantage: Array) -> tuple[Array, float]:
    """Also returns the deviation. It and the mean are those over all learners."""
    moments = Moments(())
    moments.update([advantage], shared.replicas)
    if moments.count == 1:
        return advantage, 1.0
    deviation = float(np.sqrt(moments.variance)) + 1e-8
    return (advantage - moments.mean) / deviation, deviation


def _log_prob_and_value(
    bound: BoundNetwork, given: tuple[Timesteps, Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    steps, state, action = given
    outputs, _ = bound.run("online", steps, bound.state(state))
    distribution = distribution_of(bound.network.spec)
    log_prob, _ = distribution.log_prob_and_entropy(outputs, steps.action_mask, action)
    return log_prob, outputs[VALUE][:, :, 0]
