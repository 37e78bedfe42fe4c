"""The Q-learner. DQN and R2D2 are two presets of it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from keras import ops

from exarl_lite import seeding
from exarl_lite.agents import q_acting, q_losses
from exarl_lite.agents.gradient_learner import GradientLearner, StepLoss, per_step
from exarl_lite.buffers import memory
from exarl_lite.buffers.replay import UNIFORM, Batch, Prioritization, ReplayBuffer
from exarl_lite.buffers.steps import StepStore
from exarl_lite.buffers.trajectories import TrajectoryBuffer
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.keras_choices import by_dimension, legal_scores
from exarl_lite.models.keras_network import KerasNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.models.train_step import Loss, Passes, TargetRule
from exarl_lite.trajectory import Tensor, Trajectory


class QTerms(NamedTuple):
    """What a loss per step is made from. Values are in the network's units."""

    q_taken: Tensor  # (batch, time): the value of the action taken
    target: Tensor  # (batch, time): the n-step target; no gradient
    q_values: Tensor  # (batch, time, width)
    action_mask: Tensor  # (batch, time, width)


class QLearner(GradientLearner):
    def __init__(
        self, settings: Settings, network: KerasNetwork, actors: int, step_loss: StepLoss | None
    ) -> None:
        target_rule = TargetRule(settings.target_update_interval, settings.tau)
        super().__init__(settings, network, self.loss, target_rule)
        self._settings = settings
        self._step_loss = step_loss or self._huber
        self._actions = Actions(network.spec.env.actions)
        self._total_envs = actors * settings.envs_per_actor
        self._burn_in = q_acting.windows_of(settings).burn_in if settings.has_memory else 0
        self.buffer = make_buffer(settings, network.blueprint, self._total_envs)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self.env_steps += trajectory.reward.size
        self.normalizer.see_rewards(trajectory)
        self.normalizer.see_inputs(trajectory)
        self.buffer.add(actor, trajectory)

    def learn(self) -> None:
        s = self._settings
        due = (self.env_steps - s.min_replay_size) * s.updates_per_step
        while self.updates + s.update_block <= due + 1e-6:
            batches, keys = self.buffer.sample(s.update_block, s.batch_size)
            self.buffer.prioritize(keys, self.update(batches))

    def take_metrics(self) -> dict[str, float]:
        rates = q_acting.exploration_rates(self._settings, self.env_steps, self._total_envs)
        return super().take_metrics() | {"epsilon": float(rates.mean())}

    def loss(self, passes: Passes, batch: Batch) -> Loss:
        s, actions = self._settings, self._actions
        q_values, online, target = self._q_values(passes, batch)
        start, length = self._burn_in, q_values.shape[1]

        mask = batch.steps.action_mask[:, start:]
        later = online.shape[1]
        target = legal_scores(actions, target, mask[:, -target.shape[1] :])
        selector = legal_scores(actions, online, mask[:, 1:]) if s.double_q else target[:, -later:]
        later_values = q_losses.double_q_value(selector, target[:, -later:])
        goal = q_losses.n_step_target(
            batch.reward * passes.statistics["reward/scale"],
            batch.discount,
            ops.take_along_axis(later_values, batch.bootstrap, axis=1),
            rescaled=s.value_rescaling,
        )
        if s.advantage_learning:
            goal -= s.advantage_learning * q_losses.action_gap(target[:, :length], batch.action)
        goal = ops.where(batch.valid, goal, 0.0)  # padding may pair an action with another's mask
        q_taken = q_losses.action_value(by_dimension(actions, q_values), batch.action)

        terms = QTerms(q_taken, ops.stop_gradient(goal), q_values, mask[:, :length])
        return Loss(
            q_losses.weighted_mean(per_step(self._step_loss, terms), batch.valid, batch.weight),
            {"q_value": q_losses.weighted_mean(q_taken, batch.valid, ops.ones_like(batch.weight))},
            q_losses.sequence_priority(goal - q_taken, batch.valid, s.priority_max_share),
        )

    def _q_values(self, passes: Passes, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Q of the learned steps, with a gradient; then without one, the online network's Q from
        the second step after burn-in, and the target network's from the first if needed.
        """
        steps, start = batch.steps, self._burn_in
        stop = start + batch.reward.shape[1]
        stored = state = passes.state(batch.state)
        if start:
            _, state = passes.online(steps.select(np.s_[:, :start]), stored)
        learned, end_state = passes.train(steps.select(np.s_[:, start:stop]), state, batch.valid)

        if passes.training_matters:
            online = passes.online(steps.select(np.s_[:, start:]), state)[0]["q_values"][:, 1:]
        else:  # the differentiated pass has done most of the work already
            ahead, _ = passes.online(steps.select(np.s_[:, stop:]), end_state)
            online = ops.concatenate([learned["q_values"][:, 1:], ahead["q_values"]], axis=1)
        if not (stored or self._settings.advantage_learning):  # nothing needs the first step
            steps = steps.select(np.s_[:, 1:])
        target = passes.target(steps, stored)[0]["q_values"][:, start:]
        return learned["q_values"], ops.stop_gradient(online), target

    def _huber(self, terms: QTerms) -> Tensor:
        return q_losses.huber(terms.target - terms.q_taken, self._settings.huber_delta)


def make_buffer(settings: Settings, blueprint: Blueprint, total_envs: int) -> ReplayBuffer:
    """A model with memory gets trajectories, whichever `buffer` was named."""
    windows = q_acting.windows_of(settings)
    by_priority = Prioritization(settings.priority_exponent, settings.importance_exponent)
    prioritization = UNIFORM if settings.buffer == "ReplayBuffer" else by_priority
    rng = seeding.generator(settings.seed, seeding.Stream.SAMPLING)

    def build(capacity: int) -> ReplayBuffer:
        store = StepStore(blueprint.spec.env, capacity)
        returns = settings.gamma, settings.return_steps
        if not settings.has_memory:
            return ReplayBuffer(store, rng, *returns, prioritization)
        state_size = layout.size(blueprint.state)
        return TrajectoryBuffer(store, rng, *returns, prioritization, windows, state_size)

    # A block takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    least = 2 * (settings.envs_per_actor * q_acting.block_length(settings) + total_envs * reach)
    if settings.buffer_capacity < least:
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the blocks and "
            f"sequences of {total_envs} envs. Use at least {least}."
        )
    memory.check_fits(settings.buffer_capacity, build(1024).nbytes / 1024)
    return build(settings.buffer_capacity)
