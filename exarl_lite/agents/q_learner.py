"""The Q-learner. DQN and R2D2 are two presets of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from keras import ops

from exarl_lite.agents import q_acting, q_losses
from exarl_lite.agents.gradient_learner import GradientLearner, StepLoss, per_step
from exarl_lite.agents.q_replay import make_buffer
from exarl_lite.backend import interface as backend
from exarl_lite.buffers.replay import Batch
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Loss, TargetRule
from exarl_lite.models.keras.distributions import by_dimension, legal_scores
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Tensor, Trajectory

_Sample = tuple[Batch | None, Array | None]  # batches, and the keys of their priorities


class QTerms(NamedTuple):
    """What a loss per step is made from. Values are in the network's units."""

    q_taken: Tensor  # (batch, time): the value of the action taken
    target: Tensor  # (batch, time): the n-step target; no gradient
    q_values: Tensor  # (batch, time, width)
    action_mask: Tensor  # (batch, time, width)


class QLearner(GradientLearner):
    def __init__(
        self,
        settings: Settings,
        network: KerasNetwork,
        replicas: Replicas,
        stopwatch: Stopwatch,
        step_loss: StepLoss | None,
    ) -> None:
        target_rule = TargetRule(settings.target_update_interval, settings.tau)
        super().__init__(settings, network, replicas, stopwatch, self.loss, target_rule)
        self._step_loss = step_loss or self._huber
        self._actions = Actions(network.spec.env.actions)
        self._total_envs = replicas.actors * settings.envs_per_actor
        self._burn_in = q_acting.windows_of(settings).burn_in if settings.has_memory else 0
        self.buffer = make_buffer(settings, network.blueprint, replicas)
        self._owed = 0.0  # updates that steps have earned
        self._prefetches = (
            backend.gpu_name() is not None if settings.prefetch is None else settings.prefetch
        )
        self._prefetched: _Sample = None, None

    def add(self, actor: int, trajectory: Trajectory) -> None:
        super().add(actor, trajectory)
        with self.stopwatch.during("sampling"):
            self.buffer.add(actor, trajectory)

    def learn(self) -> None:
        s, before = self.settings, self.env_steps
        with self.stopwatch.during("sampling"):
            self.normalizer.update_inputs(self.take_arrivals())
        self._owed += max(0, self.env_steps - max(before, s.min_replay_size)) * s.updates_per_step
        while self._owed + 1e-6 >= s.update_block:
            self._owed -= s.update_block
            batches, keys = self._sample() if self._prefetched[0] is None else self._prefetched
            if self._prefetches:
                priorities = self._update_while_sampling(batches)
            else:
                priorities = self.update(batches, s.update_block)
            if keys is not None:
                with self.stopwatch.during("sampling"):
                    self.buffer.prioritize(keys, priorities)

    def _sample(self) -> _Sample:
        with self.stopwatch.during("sampling"):
            return self._draw()

    def _draw(self) -> _Sample:
        if self.replicas.size > 1 and self.buffer.is_empty:  # no word from its actors yet
            return None, None
        s = self.settings
        return self.buffer.sample(s.update_block, self.replicas.share(s.batch_size))

    def _update_while_sampling(self, batches: Batch | None) -> Array:
        """A GPU leaves the CPU free. The next batches then miss the latest steps and priorities."""
        with ThreadPoolExecutor(1) as pool:
            drawing = pool.submit(self._draw)
            priorities = self.update(batches, self.settings.update_block)
            with self.stopwatch.during("sampling"):
                self._prefetched = drawing.result()
        return priorities

    def get_state(self) -> dict[str, Array]:
        return super().get_state() | {"updates_owed": np.array(self._owed)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._owed = float(stored["updates_owed"])

    def get_replay(self) -> Arrays:
        return self.buffer.get_state()

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        self.buffer.set_state(replays, self.replicas.position, self.replicas.size)

    def take_metrics(self) -> dict[str, float]:
        rates = q_acting.exploration_rates(self.settings, self.env_steps, self._total_envs)
        return super().take_metrics() | {"epsilon": float(rates.mean())}

    def loss(self, passes: Passes, batch: Batch) -> Loss:
        s, actions = self.settings, self._actions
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
            ops.sum(ops.cast(batch.valid, "float32")),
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
        if not (stored or self.settings.advantage_learning):  # nothing needs the first step
            steps = steps.select(np.s_[:, 1:])
        target = passes.target(steps, stored)[0]["q_values"][:, start:]
        return learned["q_values"], ops.stop_gradient(online), target

    def _huber(self, terms: QTerms) -> Tensor:
        return q_losses.huber(terms.target - terms.q_taken, self.settings.huber_delta)
