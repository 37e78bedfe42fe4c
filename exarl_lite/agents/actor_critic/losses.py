"""The losses of A3C and PPO.

Each runs the network in training mode for its gradient, and as an actor would for its ratios and
targets. Dropout and batch norm make the two differ. Were ratios taken from the first, they would
stray from 1 although the policy had not moved.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from keras import ops

from exarl_lite.agents.actor_critic.algorithms import ActorCriticSettings, PPOSettings
from exarl_lite.learning import smoothing
from exarl_lite.learning.advantages import vtrace
from exarl_lite.learning.batch import Batch, StepLoss
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.keras.network import Named
from exarl_lite.models.request import LOG_STD
from exarl_lite.trajectory import Tensor

_DISCRETE_ENTROPY_BONUS = 0.01
_LARGEST_LOG_RATIO = 20.0  # padding's action may be so unlikely that its ratio would overflow


class PolicyTerms(NamedTuple):
    """What an `Agent`'s loss is given. All are (batch, time)."""

    log_prob: Tensor  # of the action taken
    ratio: Tensor  # of its probability now to that before this round of updates
    advantage: Tensor  # no gradient
    entropy: Tensor
    value: Tensor
    value_target: Tensor  # no gradient


def a3c_loss(
    settings: Any, networks: Networks, batch: Batch, step_loss: StepLoss | None = None
) -> Named:
    """With V-trace for stale rollouts. In lockstep every ratio is 1, and this is A2C."""
    policy = networks["policy"]
    learned, acting = policy.now(), policy.now(training=False)
    log_prob, entropy = batch.log_prob_and_entropy(learned)
    log_ratio = batch.log_prob_and_entropy(acting)[0] - batch.log_prob
    bootstrap = policy.next()["value"][:, -1:]
    values = ops.concatenate([acting["value"], bootstrap], axis=1)[:, :, 0]  # (batch, time + 1)
    value_target, advantage = vtrace(
        batch.reward, batch.discount, values, ops.exp(log_ratio), settings.gae_lambda
    )
    ratio = ops.exp(log_prob - ops.stop_gradient(log_prob))
    terms = PolicyTerms(
        log_prob, ratio, advantage, entropy, learned["value"][:, :, 0], value_target
    )
    objective = log_prob * advantage
    if settings.action_smoothing and LOG_STD in learned:
        sizes = smoothing.sizes_of_changes(policy, batch, lambda: policy.next()["mean"])
        objective -= settings.action_smoothing * smoothing.prices_in_batch(batch) * sizes
    total = _total(settings, learned, terms, objective, step_loss)
    return total | {"behaviour_log_ratio": ops.abs(log_ratio)}


def ppo_loss(
    settings: PPOSettings, networks: Networks, batch: Batch, step_loss: StepLoss | None = None
) -> Named:
    policy = networks["policy"]
    learned = policy.now()
    log_prob, entropy = batch.log_prob_and_entropy(learned)
    # The value of the acting policy's log-probability, with the training pass's gradient.
    acting = batch.log_prob_and_entropy(policy.now(training=False))[0]
    log_prob = acting + (log_prob - ops.stop_gradient(log_prob))
    ratio = ops.exp(ops.minimum(log_prob - batch.log_prob, _LARGEST_LOG_RATIO))
    value = learned["value"][:, :, 0]
    terms = PolicyTerms(log_prob, ratio, batch.advantage, entropy, value, batch.value_target)
    objective = clipped_surrogate(ratio, batch.advantage, settings.clip_range)
    is_clipped = ops.abs(ratio - 1) > settings.clip_range
    if settings.action_smoothing and LOG_STD in learned:
        sizes = smoothing.sizes_of_changes(policy, batch, lambda: batch.extras[smoothing.NEXT_MEAN])
        prices = ops.where(is_clipped, 0.0, batch.extras[smoothing.PRICE])  # it is bounded too
        objective -= settings.action_smoothing * prices * sizes
    total = _total(settings, learned, terms, objective, step_loss)
    return total | {"clip_fraction": is_clipped}


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's objective, to be maximised (Schulman et al., 2017, equation 7)."""
    clipped = ops.clip(ratio, 1 - clip_range, 1 + clip_range)
    return ops.minimum(ratio * advantage, clipped * advantage)


def _total(
    settings: ActorCriticSettings,
    heads: Named,
    terms: PolicyTerms,
    objective: Tensor,
    step_loss: StepLoss | None,
) -> Named:
    value_loss = ops.square(terms.value_target - terms.value)
    if step_loss is None:
        bonus = settings.entropy_coefficient
        if bonus is None:  # a Gaussian's entropy has no maximum, so a bonus would hold its noise up
            bonus = 0.0 if LOG_STD in heads else _DISCRETE_ENTROPY_BONUS
        loss = settings.value_coefficient * value_loss - bonus * terms.entropy - objective
    else:
        loss = step_loss(terms)
    return {"loss": loss, "entropy": terms.entropy, "value_loss": value_loss}
