"""A3C: one update per arriving rollout, corrected for its staleness by V-trace.

In lockstep nothing is stale, every ratio is 1, and this is A2C.
"""

from __future__ import annotations

from keras import ops

from exarl_lite.agents.actor_critic import ActorCriticLearner, PolicyTerms, Rollouts
from exarl_lite.agents.gradient_learner import StepLoss
from exarl_lite.agents.policy_losses import vtrace
from exarl_lite.config.settings import Settings
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Loss
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Tensor


class A3CLearner(ActorCriticLearner):
    def __init__(
        self,
        settings: Settings,
        network: KerasNetwork,
        replicas: Replicas,
        stopwatch: Stopwatch,
        step_loss: StepLoss | None,
    ) -> None:
        lockstep = settings.workflow == "sync"
        count = replicas.share(replicas.actors) if lockstep else 1
        super().__init__(settings, network, replicas, stopwatch, step_loss, count)

    def learn_from(self, rollouts: Rollouts | None) -> None:
        if rollouts is not None:
            steps = rollouts.steps.select(None)
            rollouts = Rollouts(steps, *(array[None] for array in rollouts[1:]))
        self.update(rollouts, 1)

    def loss(self, passes: Passes, batch: Rollouts) -> Loss:
        learned, acting = self.evaluate_actions_twice(
            passes, batch.steps, batch.state[:, 0], batch.action
        )
        log_ratio = acting.log_prob - batch.log_prob
        value_target, advantage = vtrace(
            batch.scaled_reward(passes),
            batch.discount,
            acting.values,
            ops.exp(log_ratio),
            self.settings.gae_lambda,
        )
        terms = PolicyTerms(
            learned.log_prob,
            ops.exp(learned.log_prob - ops.stop_gradient(learned.log_prob)),
            advantage,
            learned.entropy,
            learned.values[:, :-1],
            value_target,
        )
        return self.mean_loss(terms, behaviour_log_ratio=ops.abs(log_ratio))

    def policy_objective(self, terms: PolicyTerms) -> Tensor:
        return terms.log_prob * terms.advantage
