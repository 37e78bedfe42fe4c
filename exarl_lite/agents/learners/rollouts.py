"""Learning from fresh rollouts, which are then forgotten: one update for each round of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.agents.learners.gradient import GradientLearner
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.data import packing
from exarl_lite.data.buffers.returns import clipped
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Tensor, Timesteps, Trajectory, concatenate

_LEAST_SHARE_OF_A_ROUND = 0.25
_PENDING = "pending_"  # the prefix of those rollouts' arrays in a checkpoint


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

    def scaled_reward(self, statistics: Named) -> Tensor:
        return self.reward * statistics[REWARD_SCALE] + self.final_value


class RolloutLearner(GradientLearner):
    """A round is a rollout per actor in lockstep, and else each rollout as it arrives.

    Learners learn together once each has a round. If one has two, they do not wait for the rest,
    whose actors must be slow: those then add nothing to the gradient.

    A rollout that was cut short is padded, and joins the next round. Those that wait for their
    round are part of a checkpoint.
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
        self._shape = settings.rows_per_actor, settings.rollout_length
        self._rollouts_per_round = replicas.own_actors if settings.workflow == "sync" else 1
        self._pending: list[Trajectory] = []
        self._values = self.trainer.compile_inference(_values)

    @property
    def _round_steps(self) -> int:
        return self._rollouts_per_round * self._shape[0] * self._shape[1]

    def learn(self) -> None:
        with self.stopwatch.during("sampling"):
            self._pending += self.take_arrivals()
        learned: list[Trajectory] = []
        rounds, overdue = 0, 1
        while overdue:
            with self.stopwatch.during("sampling"):
                has = _steps_of(self._pending) // self._round_steps
                ready, overdue = map(int, self.replicas.totals(has > 0, has > 1))
                if ready < self.replicas.size and not overdue:
                    break
                taken = self._take_round(is_last=has == 1) if has else []
            self.learn_from(taken)
            learned, rounds = learned + taken, rounds + 1
        if rounds:
            with self.stopwatch.during("sampling"):
                # Only now: updates must see the inputs as the actors did, or the ratio leaves 1.
                self.normalizer.update_inputs(learned)

    def _take_round(self, *, is_last: bool) -> list[Trajectory]:
        """In lockstep none is left over, as it would delay every later rollout by a round."""
        count = len(self._pending)
        if not (is_last and self.settings.workflow == "sync"):
            count = 1
            while _steps_of(self._pending[:count]) < self._round_steps:
                count += 1
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def finish(self) -> None:
        """One more round, unless its steps are so few that they would only add noise."""
        got, wanted = self.replicas.totals(_steps_of(self._pending), self._round_steps)
        if got >= _LEAST_SHARE_OF_A_ROUND * wanted:
            taken, self._pending = self._pending, []
            self.learn_from(taken)

    def learn_from(self, taken: Sequence[Trajectory]) -> None:
        """One round. All learners call it at once."""
        batches = None
        if taken:
            rollouts = self.side_by_side(taken)
            batches = Rollouts(rollouts.steps.select(None), *(x[None] for x in rollouts[1:]))
        self.update(batches, 1)

    def _learn_from_made_up_steps(self) -> None:
        self.learn_from([self.made_up_rollout(self._shape)] * self._rollouts_per_round)

    def is_usual(self, taken: Sequence[Trajectory]) -> bool:
        return all(rollout.reward.shape == self._shape for rollout in taken)

    def side_by_side(self, taken: Sequence[Trajectory]) -> Rollouts:
        """With `rollout_length` steps, and rows for a whole number of actors."""
        with self.stopwatch.during("sampling"):
            limit = self.normalizer.reward_limit
            if self.is_usual(taken) and len({x.valid is None for x in taken}) == 1:
                return _side_by_side(taken, self._gamma, limit)
        padded = [self._padded(part, limit) for rollout in taken for part in self._cut(rollout)]
        joined: Rollouts = keras.tree.map_structure(lambda *x: np.concatenate(x), *padded)
        return joined

    def _cut(self, rollout: Trajectory) -> Iterator[Trajectory]:
        """A run may be resumed with fewer envs or shorter rollouts."""
        (envs, time), (most_envs, length) = rollout.reward.shape, self._shape
        for env in range(0, envs, most_envs):
            for t in range(0, time, length):
                yield rollout.part(slice(env, env + most_envs), slice(t, t + length))

    def _padded(self, rollout: Trajectory, reward_limit: float | None) -> Rollouts:
        """To the usual shape. Its last step is cut off as by a time limit."""
        (envs, time), (rows, length) = rollout.reward.shape, self._shape
        interval = schedule_of(self.settings).state_interval
        own = _side_by_side([rollout], self._gamma, reward_limit)
        valid = own.valid if own.valid.size else np.ones((envs, time), bool)
        zeroed = own.log_prob, own.reward, own.discount, own.final_value, valid
        padded = Rollouts(
            own.steps.map(lambda x: _pad(x, rows, length + 1, "edge")),
            _pad(own.state, rows, length // interval if own.state.size else 1, "constant"),
            _pad(own.action, rows, length, "edge"),
            *(_pad(x, rows, length, "constant") for x in zeroed),
        )
        if time < length:
            after = self._value_after(padded, time - 1, interval)
            padded.final_value[:, time - 1] += padded.discount[:, time - 1] * after
            padded.discount[:, time - 1] = 0
        return padded

    def _value_after(self, rollouts: Rollouts, t: int, interval: int) -> Array | float:
        """Of the step that follows step `t`, from the state that entered the sequence of `t`."""
        if VALUE not in self.blueprint.spec.heads:
            return 0.0
        first = t - t % interval
        steps = rollouts.steps.select(np.s_[:, first : first + interval + 1])
        state = rollouts.state[:, t // interval if rollouts.state.size else 0]
        return self._values((steps, state), self.normalizer.flat)[0][:, t - first + 1]

    def sequences(self, batch: Any, statistics: Named) -> Sequences:
        reward = batch.scaled_reward(statistics)
        fields = {"reward": reward, "discount": batch.discount, "log_prob": batch.log_prob}
        state = batch.state[:, 0]
        whole = Sequences(batch.steps, state, batch.action, fields, lookahead_in_training=True)
        return only_valid(whole, batch.valid)

    def get_replay(self) -> Arrays:
        return packing.as_arrays(self._pending, _PENDING)

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        self._pending = self.own_share(replays, _PENDING)

    def own_share(self, replays: Sequence[Mapping[str, Array]], prefix: str) -> list[Trajectory]:
        """Of the rollouts that any number of learners have stored under `prefix`."""
        copies = ({x: np.array(y) for x, y in z.items() if x.startswith(prefix)} for z in replays)
        rollouts = [x for arrays in copies for x in packing.from_arrays(arrays, prefix)]
        return rollouts[self.replicas.position :: self.replicas.size]


def only_valid(sequences: Sequences, valid: Tensor) -> Sequences:
    """`valid` is as in `Rollouts`."""
    if not valid.shape[1]:
        return sequences
    return sequences._replace(valid=valid, weight=ops.ones(valid.shape[:1]))


def _steps_of(rollouts: Sequence[Trajectory]) -> int:
    return sum(rollout.reward.size for rollout in rollouts)


def _values(passes: Passes, given: tuple[Timesteps, Tensor]) -> tuple[Tensor]:
    steps, state = given
    return (passes.run("online", steps, passes.state(state))[0][VALUE][:, :, 0],)


def _pad(array: Array, rows: int, columns: int, mode: Any) -> Array:
    more = [(0, rows - array.shape[0]), (0, columns - array.shape[1])]
    return np.pad(array, more + [(0, 0)] * (array.ndim - 2), mode)


def _side_by_side(
    rollouts: Sequence[Trajectory], gamma: float, reward_limit: float | None
) -> Rollouts:
    def joined(field: str) -> Array:
        arrays: list[Array] = [getattr(rollout, field) for rollout in rollouts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    reward, state = joined("reward"), joined("state")
    envs, discount = len(reward), np.float32(gamma)
    if any(rollout.duration is not None for rollout in rollouts):
        discount = discount ** np.concatenate([packing.durations_of(x) for x in rollouts])
    return Rollouts(
        rollouts[0].steps if len(rollouts) == 1 else concatenate([x.steps for x in rollouts]),
        state.reshape(envs, max(len(state) // envs, 1), state.shape[1]),  # none without memory
        joined("action"),
        joined("log_prob"),
        clipped(reward, reward_limit),
        np.where(joined("ended"), 0, discount).astype(np.float32),
        joined("final_value") * discount,
        np.ones((envs, 0), bool) if rollouts[0].valid is None else joined("valid"),
    )
