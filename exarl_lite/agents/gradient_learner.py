"""What every learner has: a train step, running statistics, and a guard against bad numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from exarl_lite.agents.averages import Averages
from exarl_lite.config.settings import Settings
from exarl_lite.errors import RunError, UsageError
from exarl_lite.models.keras_network import KerasNetwork
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.normalization import Normalizer
from exarl_lite.models.train_step import Loss, Passes, TargetRule, Trainer
from exarl_lite.trajectory import Array, Tensor

StepLoss = Callable[[Any], Tensor]  # a batch's terms -> the loss of each step, (batch, time)


class GradientLearner:
    def __init__(
        self,
        settings: Settings,
        network: KerasNetwork,
        loss: Callable[[Passes, Any], Loss],
        target_rule: TargetRule | None = None,
    ) -> None:
        optimizer = keras.optimizers.Adam(settings.learning_rate, epsilon=settings.adam_epsilon)
        self.trainer = Trainer(network, loss, optimizer, settings.max_grad_norm, target_rule)
        self.normalizer = Normalizer(
            network.spec,
            observations=settings.normalize_observations,
            reward_size=settings.reward_size if settings.normalize_rewards else None,
        )
        self.env_steps = 0
        self.metrics = Averages()
        self._horizon = settings.weight_averaging
        self._averaged = self.trainer.weights()

    @property
    def updates(self) -> int:
        return self.trainer.updates

    def snapshot(self) -> Snapshot:
        return Snapshot(self.updates, self.trainer.weights(), self.normalizer.flat())

    def policy(self) -> Snapshot:
        """Each update jolts the greedy actions. A running mean of the weights evens that out."""
        return Snapshot(self.updates, self._averaged, self.normalizer.flat())

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take()

    def update(self, batches: Any) -> Array:
        """One update per entry of axis 0. Returns the samples' priorities."""
        metrics, priorities = self.trainer.update(batches, self.normalizer.flat())
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                raise RunError(
                    f"The {name} is {metrics[name]} by update {self.updates}, at env step "
                    f"{self.env_steps}. Try a lower learning_rate, and leave normalisation on."
                )
        self.metrics.add(metrics)
        horizon = min(self._horizon, self.updates / 4)  # early on, old weights are no use
        keep = math.exp(-len(priorities) / horizon) if horizon else 0.0
        self._averaged = keep * self._averaged + (1 - keep) * self.trainer.weights()
        return priorities


def per_step(loss: StepLoss, terms: Any) -> Tensor:
    """The first of the `terms` has the shape that the loss must have."""
    losses, expected = loss(terms), tuple(terms[0].shape)
    if not ops.is_tensor(losses) or tuple(losses.shape) != expected:
        given = tuple(losses.shape) if ops.is_tensor(losses) else type(losses).__name__
        raise UsageError(f"The agent's loss must give a value per step, {expected}, not {given}.")
    return losses
