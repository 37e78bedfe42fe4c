"""Behaviour cloning: the steps that have advice, and updates of the acting network towards it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from exarl_lite import seeding
from exarl_lite.agents.learners.reduction import reduced
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.data.buffers.replay import UNIFORM, ReplayBuffer, Samples
from exarl_lite.data.buffers.reshard import Shard
from exarl_lite.data.buffers.store import StepStore, most_slots
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer, Windows
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import Part
from exarl_lite.learning.adam import Adam
from exarl_lite.learning.batch import NetworkOnBatch, Sequences
from exarl_lite.learning.groups import Group, Loss
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.keras import distributions
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.numpy.distributions import LOG_STD_RANGE, NEAR_BOUND, SAMPLING_EPSILON
from exarl_lite.models.request import EPSILON_ACTING, LOG_STD, Q_VALUES
from exarl_lite.trajectory import Array, Tensor, Trajectory

UPDATE_BLOCK = 16  # updates in a call
_NAME, _LEARNING_RATE = "imitation", 1e-3
_STEPS_PER_UPDATE, _FEWEST_SEQUENCES, _WHOLE_EPISODE = 256, 2, 128
_MARGIN = 0.3  # by which the advised action should lead, as a share of reward_size


class Imitation:
    """It has an optimizer of its own, so its pull needs no weight in any agent's loss's units.

    A slot of its store has one more part than an observation: the advice for the step before.
    """

    def __init__(
        self, settings: AgentSettings, network: KerasNetwork, replicas: Replicas, slots: int
    ) -> None:
        """`slots` are this learner's."""
        self._settings, self._replicas, self._spec = settings, replicas, network.spec
        self._actions = Actions(network.spec.env.actions)
        self._rng = seeding.generator(settings.seed, seeding.Stream.IMITATION, replicas.position)
        length = settings.sequence_length or _WHOLE_EPISODE
        self._windows = Windows(length, max(1, length // 2), length * settings.has_memory, False)
        sequences = max(_FEWEST_SEQUENCES, _STEPS_PER_UPDATE // length)
        self._batch_size = -(-sequences // replicas.size)
        self._buffer = self._new_buffer(slots)
        adam = Adam(_LEARNING_RATE, settings.adam_epsilon, settings.max_grad_norm)
        group = Group(network, adam, None, 1, self._loss)
        self.trainer = Trainer({_NAME: group}, _NAME, replicas, settings.xla)

    def _new_buffer(self, capacity: int) -> ReplayBuffer:
        advice = Part((_NAME,), "box", (self._actions.dimensions,), self._actions.dtype.name)
        env = self._spec.env._replace(parts=(*self._spec.env.parts, advice))
        store = StepStore(env, capacity, links_back=self._settings.has_memory)
        if self._settings.has_memory:
            return TrajectoryBuffer(store, self._rng, 1.0, 1, UNIFORM, self._windows, 0)
        return ReplayBuffer(store, self._rng, 1.0, 1, UNIFORM)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        advice, steps, finals = trajectory.advice, trajectory.steps, trajectory.final_steps
        assert advice is not None
        before = np.pad(advice, ((0, 0), (1, 0), (0, 0)))
        advised = trajectory._replace(
            steps=steps._replace(observation=(*steps.observation, before)),
            final_steps=finals._replace(
                observation=(*finals.observation, advice[trajectory.ended])
            ),
        )
        self._buffer.add(actor, advised)

    def train(
        self, trainer: Trainer, blocks: int, statistics: Array, reward_unit: float, rate: float
    ) -> float:
        """Update `self.trainer`, or a copy, at `rate` times the usual. Returns the mean loss."""
        total = 0.0
        for _ in range(blocks):
            batches = None if self._buffer.is_empty else self._draw(reward_unit)
            total += trainer.update(batches, UPDATE_BLOCK, statistics, 1.0, rate)[0]["loss"]
        return total / blocks

    def try_update(self, made_up: Trajectory, statistics: Array) -> None:
        """On a copy. See `GradientLearner.try_update`."""
        trial = copy.copy(self)
        trial._rng = np.random.default_rng(0)
        trial._buffer = trial._new_buffer(most_slots(made_up))
        trial.add(0, made_up)
        trial.train(self.trainer.for_trial(), 1, statistics, 1.0, 1.0)

    def _draw(self, reward_unit: float) -> Samples:
        """Noise stands for rewards that were not recorded, which the model learns to ignore."""
        batches, _ = self._buffer.sample(UPDATE_BLOCK, self._batch_size)
        reward = batches.steps.previous_reward
        unknown = np.isnan(reward)
        reward[unknown] = reward_unit * self._rng.standard_normal(np.count_nonzero(unknown))
        return batches

    def _loss(self, passes: Mapping[str, Passes], batch: Samples, _: Tensor) -> Loss:
        *parts, advice = batch.steps.observation
        steps, burn_in = batch.steps._replace(observation=tuple(parts)), self._windows.burn_in
        advice, mask = advice[:, burn_in + 1 :], steps.action_mask[:, burn_in:-1]
        sequences = Sequences(
            steps, batch.state, advice, {}, burn_in, valid=batch.valid, weight=batch.weight
        )
        heads = NetworkOnBatch(_NAME, passes[_NAME], sequences, learns=True).now()
        return reduced(self._distance(heads, mask, advice), sequences, 0)

    def _distance(self, heads: Named, mask: Tensor, advice: Tensor) -> Tensor:
        """From the policy to the advice, (batch, time)."""
        actions = self._actions
        if actions.continuous:
            action = distributions.distribution_of(self._spec).best(heads, None)
            if self._spec.acting != "gaussian":
                advice = ops.clip(advice, -NEAR_BOUND, NEAR_BOUND)
            errors, noise = ops.square(action - advice), self._settings.initial_noise
            if self._spec.acting == "tanh_gaussian" and noise:  # or entropy would widen it at once
                errors += ops.square(ops.exp(ops.minimum(heads[LOG_STD], LOG_STD_RANGE[1])) - noise)
            return ops.mean(errors, axis=-1)
        if self._spec.acting == EPSILON_ACTING:
            return self._short_of_margin(heads[Q_VALUES], mask, advice)
        scores = distributions.legal_scores(actions, heads["logits"], mask)
        log_probs, legal = ops.log_softmax(scores), scores > distributions.ILLEGAL
        count = ops.maximum(ops.sum(ops.cast(legal, "float32"), axis=-1), 1)
        of_any = ops.sum(ops.where(legal, log_probs, 0.0), axis=-1) / count
        # A share for every legal action, as a policy that became certain could not explore.
        of_advice = distributions.pick(log_probs, advice)
        return -ops.mean((1 - SAMPLING_EPSILON) * of_advice + SAMPLING_EPSILON * of_any, axis=-1)

    def _short_of_margin(self, q_values: Tensor, mask: Tensor, advice: Tensor) -> Tensor:
        """Hester et al. (2018). It is zero once the advice leads, so values keep their meaning."""
        for _ in q_values.shape[2:-1]:  # such as several discounts
            mask, advice = ops.expand_dims(mask, 2), ops.expand_dims(advice, 2)
        scores = distributions.legal_scores(self._actions, q_values, mask)
        is_advice = ops.equal(
            ops.expand_dims(advice, -1), np.arange(scores.shape[-1], dtype="int32")
        )
        margin = ops.where(is_advice, 0.0, _MARGIN * self._settings.reward_size)
        short = ops.max(scores + margin, axis=-1) - distributions.pick(scores, advice)
        return ops.mean(short, axis=tuple(range(2, len(short.shape))))

    def get_replay(self) -> Mapping[str, Array | list[Array]]:
        return self._buffer.get_state()

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        replicas = self._replicas
        capacities = replicas.gather(np.array(self._buffer.store.capacity)).astype(int).tolist()
        self._buffer.set_state(replays, Shard(replicas.position, capacities, replicas.actors))
