"""Fresh rollouts as a source. They are learned from in rounds, and then dropped."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
from keras import ops

from exarl_lite.data import packing
from exarl_lite.data.buffers.returns import clipped
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.bound_network import BoundNetwork
from exarl_lite.learning.protocol import Replays
from exarl_lite.learning.source import Block, MakeRollout, Shared, Source
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.keras.network import Named
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.trajectory import Array, Arrays, Tensor, Timesteps, Trajectory, concatenate

map_arrays: Any = optree.tree_map  # over records and dicts; much faster than `keras.tree`
_LEAST_SHARE_OF_A_ROUND = 0.25
_PENDING = "pending_"  # in a checkpoint, the prefix of the rollouts that wait for their round


class Rounds(NamedTuple):
    """The settings that say what a round is."""

    shape: tuple[int, int]  # of a rollout: envs and time
    rollouts: int  # of each learner, in a round
    lockstep: bool
    state_interval: int  # a rollout has the state that entered one step in every so many
    gamma: float
    extras: tuple[str, ...]  # the names of those that the losses read

    @property
    def steps(self) -> int:
        return self.rollouts * self.shape[0] * self.shape[1]


class Rollouts(NamedTuple):
    """Rollouts side by side. Arrays are (envs, time) unless noted."""

    steps: Timesteps  # (envs, time + 1, ...)
    state: Array  # (envs, sequences, state size): on entering each sequence
    action: Array
    log_prob: Array
    reward: Array  # raw
    discount: Array  # 0 at every episode's end
    final_value: Array  # discounted; stands in for the future that a truncation cut off
    valid: Array  # (envs, 0) if all steps are, which compiles to an update with no mask
    extras: dict[str, Array]

    def scaled_reward(self, statistics: Named) -> Tensor:
        return self.reward * statistics[REWARD_SCALE] + self.final_value

    def as_sequences(self, statistics: Named) -> Sequences:
        reward = self.scaled_reward(statistics)
        fields = {"reward": reward, "discount": self.discount, "log_prob": self.log_prob}
        given = self.steps, self.state[:, 0], self.action, fields, self.extras
        return Sequences(*given, lookahead_in_training=True)


class OnPolicySource(Source):
    """Collects rollouts into rounds. A subclass makes the batches of a round.

    Several learners learn together once each has a round. If one has two rounds, they do not wait
    for the others, whose actors must be slow. Those others then add nothing to the gradient.
    """

    def __init__(self, shared: Shared, rounds: Rounds) -> None:
        self._shared, self._replicas, self._rounds = shared, shared.replicas, rounds
        self._pending: list[Trajectory] = []

    def blocks_of(self, taken: Sequence[Trajectory]) -> Iterator[Block]:
        """The updates of one round. `taken` is empty if only other learners have a round."""
        raise NotImplementedError

    def begin_round(self, rollouts: Sequence[Trajectory], steps: int) -> None:
        self._pending += map(self.penalised, rollouts)

    def penalised(self, rollout: Trajectory) -> Trajectory:
        if (limits := self._shared.limits) is None:
            return rollout
        return rollout._replace(reward=rollout.reward - limits.of_rollout(rollout))

    def due(self) -> Iterator[Block]:
        learned: list[Trajectory] = []
        rounds, overdue = 0, 1
        while overdue:
            has = _steps_of(self._pending) // self._rounds.steps
            ready, overdue = map(int, self._replicas.totals(has > 0, has > 1))
            if ready < self._replicas.size and not overdue:
                break
            taken = self._take_round(is_last=has == 1) if has else []
            yield from self.blocks_of(taken)
            learned, rounds = learned + taken, rounds + 1
        if rounds:
            with self._shared.stopwatch.during("sampling"):
                # The updates had to scale the inputs as the actors did, or the ratio would leave 1.
                self._shared.normalizer.update_inputs(learned)

    def _take_round(self, *, is_last: bool) -> list[Trajectory]:
        """In lockstep no rollout is left over, as it would delay every later one by a round."""
        count = len(self._pending)
        if not (is_last and self._rounds.lockstep):
            count = 1
            while _steps_of(self._pending[:count]) < self._rounds.steps:
                count += 1
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def last_blocks(self) -> Iterator[Block]:
        """One more round, unless its steps are so few that they would only add noise."""
        got, wanted = self._replicas.totals(_steps_of(self._pending), self._rounds.steps)
        if got >= _LEAST_SHARE_OF_A_ROUND * wanted:
            taken, self._pending = self._pending, []
            yield from self.blocks_of(taken)

    def trial_block(self, make_rollout: MakeRollout) -> Block:
        return next(self.blocks_of([make_rollout(*self._rounds.shape)] * self._rounds.rollouts))

    def sequences(self, batch: Any, statistics: Named) -> Sequences:
        whole: Sequences = batch.as_sequences(statistics)
        if not batch.valid.shape[1]:
            return whole
        return whole._replace(valid=batch.valid, weight=ops.ones(batch.valid.shape[:1]))

    def get_replay(self) -> Arrays:
        return packing.as_arrays(self._pending, _PENDING)

    def set_replay(self, replays: Replays) -> None:
        self._pending = self._own_share(replays, _PENDING)

    def _own_share(self, replays: Replays, prefix: str) -> list[Trajectory]:
        """This learner's share of the rollouts that all learners have stored under `prefix`."""
        copies = ({x: np.array(y) for x, y in z.items() if x.startswith(prefix)} for z in replays)
        rollouts = [x for arrays in copies for x in packing.from_arrays(arrays, prefix)]
        return rollouts[self._replicas.position :: self._replicas.size]


class RolloutSource(OnPolicySource):
    """One update for each round, on all its rollouts."""

    def __init__(self, shared: Shared, rounds: Rounds, trainer: Trainer) -> None:
        super().__init__(shared, rounds)
        self.stacker = RolloutStacker(shared, rounds, trainer)

    def blocks_of(self, taken: Sequence[Trajectory]) -> Iterator[Block]:
        yield Block(select(self.stacker.stack(taken), None) if taken else None, 1)


class RolloutStacker:
    """Puts rollouts side by side. Any of an unusual shape are cut and padded to the usual one."""

    def __init__(self, shared: Shared, rounds: Rounds, trainer: Trainer) -> None:
        self._shared, self._rounds = shared, rounds
        self._values = trainer.compile_inference(_values)

    def is_usual(self, taken: Sequence[Trajectory]) -> bool:
        return all(rollout.reward.shape == self._rounds.shape for rollout in taken)

    def stack(self, taken: Sequence[Trajectory]) -> Rollouts:
        with self._shared.stopwatch.during("sampling"):
            if self.is_usual(taken) and len({x.valid is None for x in taken}) == 1:
                return self._side_by_side(taken)
        padded = [self._padded(part) for rollout in taken for part in self._cut(rollout)]
        return map_arrays(lambda *x: np.concatenate(x), *padded)

    def _side_by_side(self, rollouts: Sequence[Trajectory]) -> Rollouts:
        def joined(field: str) -> Array:
            arrays: list[Array] = [getattr(rollout, field) for rollout in rollouts]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        reward, state = joined("reward"), joined("state")
        envs, discount = len(reward), np.float32(self._rounds.gamma)
        if any(rollout.duration is not None for rollout in rollouts):
            discount = discount ** np.concatenate([packing.durations_of(x) for x in rollouts])
        return Rollouts(
            rollouts[0].steps if len(rollouts) == 1 else concatenate([x.steps for x in rollouts]),
            state.reshape(envs, max(len(state) // envs, 1), state.shape[1]),  # none without memory
            joined("action"),
            joined("log_prob"),
            clipped(reward, self._shared.normalizer.reward_limit),
            np.where(joined("ended"), 0, discount).astype(np.float32),
            joined("final_value") * discount,
            np.ones((envs, 0), bool) if rollouts[0].valid is None else joined("valid"),
            {
                name: np.concatenate([x.extra(name) for x in rollouts])
                for name in self._rounds.extras
            },
        )

    def _cut(self, rollout: Trajectory) -> Iterator[Trajectory]:
        """A rollout can be too large, because a run may be resumed with smaller ones."""
        (envs, time), (most_envs, length) = rollout.reward.shape, self._rounds.shape
        for env in range(0, envs, most_envs):
            for t in range(0, time, length):
                yield rollout.part(slice(env, env + most_envs), slice(t, t + length))

    def _padded(self, rollout: Trajectory) -> Rollouts:
        """The last step of a short rollout is treated as if a time limit had cut it off."""
        (envs, time), (rows, length) = rollout.reward.shape, self._rounds.shape
        own, interval = self._side_by_side([rollout]), self._rounds.state_interval
        valid = own.valid if own.valid.size else np.ones((envs, time), bool)
        zeroed = own.log_prob, own.reward, own.discount, own.final_value, valid, own.extras
        padded = Rollouts(
            own.steps.map(lambda x: _pad(x, rows, length + 1, "edge")),
            _pad(own.state, rows, length // interval if own.state.size else 1, "constant"),
            _pad(own.action, rows, length, "edge"),
            *map_arrays(lambda x: _pad(x, rows, length, "constant"), zeroed),
        )
        if time < length:
            after = self._value_after(padded, time - 1)
            padded.final_value[:, time - 1] += padded.discount[:, time - 1] * after
            padded.discount[:, time - 1] = 0
        return padded

    def _value_after(self, rollouts: Rollouts, t: int) -> Array:
        """The value of the step after step `t`, from the state that entered the sequence of `t`."""
        interval = self._rounds.state_interval
        first = t - t % interval
        steps = rollouts.steps.select(np.s_[:, first : first + interval + 1])
        state = rollouts.state[:, t // interval if rollouts.state.size else 0]
        return self._values((steps, state), self._shared.normalizer.flat)[0][:, t - first + 1]


def select(record: Any, index: Any) -> Any:
    """Index every array of a record alike."""
    return map_arrays(operator.itemgetter(index), record)


def _steps_of(rollouts: Sequence[Trajectory]) -> int:
    return sum(rollout.reward.size for rollout in rollouts)


def _values(bound: BoundNetwork, given: tuple[Timesteps, Tensor]) -> tuple[Tensor]:
    steps, state = given
    return (bound.run("online", steps, bound.state(state))[0][VALUE][:, :, 0],)


def _pad(array: Array, rows: int, columns: int, mode: Any) -> Array:
    more = [(0, rows - array.shape[0]), (0, columns - array.shape[1])]
    return np.pad(array, more + [(0, 0)] * (array.ndim - 2), mode)
