"""What every learner has: a train step, running statistics, and a guard against bad numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from exarl_lite.config.settings import Settings
from exarl_lite.errors import RunError, UsageError
from exarl_lite.learning.adam import Adam
from exarl_lite.learning.averages import Averages
from exarl_lite.learning.normalizer import Normalizer
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Loss, TargetRule, Trainer
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.layout import Snapshot
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Tensor, Trajectory

StepLoss = Callable[[Any], Tensor]  # a batch's terms -> the loss of each step, (batch, time)


class GradientLearner:
    def __init__(
        self,
        settings: Settings,
        network: KerasNetwork,
        replicas: Replicas,
        stopwatch: Stopwatch,
        loss: Callable[[Passes, Any], Loss],
        target_rule: TargetRule | None = None,
    ) -> None:
        self.settings, self.replicas, self.stopwatch = settings, replicas, stopwatch
        adam = Adam(settings.learning_rate, settings.adam_epsilon, settings.max_grad_norm)
        self.trainer = Trainer(network, loss, adam, target_rule, self.replicas, settings.xla)
        self.normalizer = Normalizer(
            network.spec,
            observations=settings.normalize_observations,
            reward_size=settings.reward_size if settings.normalize_rewards else None,
            replicas=self.replicas,
        )
        self.env_steps = 0  # of all learners
        self.metrics = Averages()
        self._arrived: list[Trajectory] = []
        self._averaged = self.trainer.weights

    @property
    def updates(self) -> int:
        return self.trainer.updates

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._arrived.append(trajectory)

    def take_arrivals(self) -> list[Trajectory]:
        """This learner's new rollouts. All learners' are counted, and move the reward scale."""
        rollouts, self._arrived = self._arrived, []
        self.env_steps += int(
            self.replicas.totals(sum(rollout.reward.size for rollout in rollouts))[0]
        )
        self.normalizer.update_rewards(rollouts)
        return rollouts

    def snapshot(self) -> Snapshot:
        return Snapshot(self.updates, self.trainer.weights, self.normalizer.flat)

    def policy(self) -> Snapshot:
        """Each update jolts the greedy actions. A running mean of the weights evens that out."""
        return Snapshot(self.updates, self._averaged, self.normalizer.flat)

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take()

    def update(self, batches: Any, count: int) -> Array:
        """See `Trainer.update`. Returns the samples' priorities."""
        metrics, priorities = self.trainer.update(batches, count, self.normalizer.flat)
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                raise RunError(
                    f"The {name} is {metrics[name]} by update {self.updates}, at env step "
                    f"{self.env_steps}. Try a lower learning_rate, and leave normalisation on."
                )
        self.metrics.add(metrics)
        horizon = min(
            self.settings.weight_averaging, self.updates / 4
        )  # old weights are no use early
        latest, keep = self.trainer.weights, math.exp(-count / horizon) if horizon else 0
        self._averaged = keep * self._averaged + (1 - keep) * latest if keep else latest
        return priorities

    def start_from(self, policy: Snapshot) -> None:
        self.trainer.start_from(policy.weights)
        self.normalizer.start_from(policy.statistics)
        self._averaged = self.trainer.weights

    def get_state(self) -> dict[str, Array]:
        own = {"averaged_weights": self._averaged, "env_steps": np.array(self.env_steps)}
        return self.trainer.get_state() | self.normalizer.get_state() | own

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self.trainer.set_state(stored)
        self.normalizer.set_state(stored)
        self._averaged = np.array(stored["averaged_weights"])
        self.env_steps = int(stored["env_steps"])

    def get_replay(self) -> Arrays:
        return {}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """An agent that keeps no experience has none to take back."""


def per_step(loss: StepLoss, terms: Any) -> Tensor:
    """The first of the `terms` has the shape that the loss must have."""
    losses, expected = loss(terms), tuple(terms[0].shape)
    if not ops.is_tensor(losses) or tuple(losses.shape) != expected:
        given = tuple(losses.shape) if ops.is_tensor(losses) else type(losses).__name__
        raise UsageError(f"The agent's loss must give a value per step, {expected}, not {given}.")
    return losses
