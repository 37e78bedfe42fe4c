"""What A3C and PPO share: rollouts as one batch, and the terms of their losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from exarl_lite.agents.gradient_learner import GradientLearner, StepLoss, per_step
from exarl_lite.agents.policy_losses import log_prob_and_entropy
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Loss
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Tensor, Timesteps, Trajectory, concatenate


class Rollouts(NamedTuple):
    """Rollouts side by side. Arrays are (envs, time) unless noted."""

    steps: Timesteps  # (envs, time + 1, ...)
    state: Array  # (envs, sequences, state size): on entering each sequence
    action: Array
    log_prob: Array
    reward: Array  # raw
    discount: Array  # 0 at every episode's end
    final_value: Array  # discounted; stands in for the future that a truncation cut off

    def scaled_reward(self, passes: Passes) -> Tensor:
        return self.reward * passes.statistics["reward/scale"] + self.final_value


class PolicyTerms(NamedTuple):
    """What a loss per step is made from. All are (batch, time)."""

    log_prob: Tensor  # of the action taken
    ratio: Tensor  # of its probability now to that before this round of updates
    advantage: Tensor  # no gradient
    entropy: Tensor
    value: Tensor
    value_target: Tensor  # no gradient


class ActionValues(NamedTuple):
    """What the network makes of some steps. All are (batch, time)."""

    log_prob: Tensor
    entropy: Tensor
    values: Tensor  # of every step given, even one without an action


class ActorCriticLearner(GradientLearner):
    """Learns from `rollouts_per_round` rollouts at a time, and then forgets them.

    Learners learn together once each has a round. If one has two, they do not wait for the rest,
    whose actors must be slow: those then add nothing to the gradient.
    """

    def __init__(
        self,
        settings: Settings,
        network: KerasNetwork,
        replicas: Replicas,
        stopwatch: Stopwatch,
        step_loss: StepLoss | None,
        rollouts_per_round: int,
    ) -> None:
        super().__init__(settings, network, replicas, stopwatch, self.loss)
        self._step_loss = step_loss or self._standard_loss
        self._actions = Actions(network.spec.env.actions)
        self._rollouts_per_round = rollouts_per_round
        self._pending: list[Trajectory] = []

    def learn(self) -> None:
        with self.stopwatch.during("sampling"):
            self._pending += self.take_arrivals()
            rounds = len(self._pending) // self._rollouts_per_round
            ready, overdue = self.replicas.totals(rounds > 0, rounds > 1)
            if ready < self.replicas.size and not overdue:
                return
            count = self._rollouts_per_round if rounds else 0
            taken, self._pending = self._pending[:count], self._pending[count:]
            rollouts = side_by_side(taken, self.settings.gamma) if taken else None
        self.learn_from(rollouts)
        with self.stopwatch.during("sampling"):
            # Only now: the updates must see the inputs as the actors did, or the ratio leaves 1.
            self.normalizer.update_inputs(taken)

    def learn_from(self, rollouts: Rollouts | None) -> None:
        raise NotImplementedError

    def loss(self, passes: Passes, batch: Any) -> Loss:
        raise NotImplementedError

    def policy_objective(self, terms: PolicyTerms) -> Tensor:
        """Per step, to be maximised."""
        raise NotImplementedError

    def evaluate_actions(self, outputs: Named, steps: Timesteps, action: Tensor) -> ActionValues:
        time = action.shape[1]
        acted = {name: output[:, :time] for name, output in outputs.items()}
        mask = steps.action_mask[:, :time]
        log_prob, entropy = log_prob_and_entropy(self._actions, acted, mask, action)
        return ActionValues(log_prob, entropy, outputs["value"][:, :, 0])

    def evaluate_actions_twice(
        self, passes: Passes, steps: Timesteps, state: Tensor, action: Tensor
    ) -> tuple[ActionValues, ActionValues]:
        """In training mode, for gradients; and as an actor would, for ratios and targets.

        Dropout and batch norm make the two differ. Were ratios taken from the first, they would
        stray from 1 although the policy had not moved.
        """
        learned = self.evaluate_actions(passes.train(steps, passes.state(state))[0], steps, action)
        if not passes.training_matters:
            return learned, ActionValues(*map(ops.stop_gradient, learned))
        return learned, self.evaluate_actions(
            passes.online(steps, passes.state(state))[0], steps, action
        )

    def mean_loss(self, terms: PolicyTerms, **metrics: Tensor) -> Loss:
        metrics |= {"entropy": terms.entropy, "value_loss": _value_loss(terms)}
        means = {name: ops.mean(metric) for name, metric in metrics.items()}
        steps = ops.sum(ops.ones_like(terms.log_prob))
        return Loss(ops.mean(per_step(self._step_loss, terms)), steps, means)

    def _standard_loss(self, terms: PolicyTerms) -> Tensor:
        return (
            self.settings.value_coefficient * _value_loss(terms)
            - self.settings.entropy_coefficient * terms.entropy
            - self.policy_objective(terms)
        )


def _value_loss(terms: PolicyTerms) -> Tensor:
    return ops.square(terms.value_target - terms.value)


def side_by_side(rollouts: Sequence[Trajectory], gamma: float) -> Rollouts:
    def joined(field: str) -> Array:
        return np.concatenate([getattr(rollout, field) for rollout in rollouts])

    envs, state = len(joined("reward")), joined("state")
    return Rollouts(
        concatenate([rollout.steps for rollout in rollouts]),
        state.reshape(envs, max(len(state) // envs, 1), state.shape[1]),  # none without memory
        joined("action"),
        joined("log_prob"),
        joined("reward"),
        np.where(joined("ended"), 0, np.float32(gamma)),
        joined("final_value") * np.float32(gamma),
    )
