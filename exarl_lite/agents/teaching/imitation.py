"""The loss of imitation (behaviour cloning): how far the policy is from the advised action."""

from __future__ import annotations

import numpy as np
from keras import ops

from exarl_lite.agents.settings import AgentSettings
from exarl_lite.envs.actions import Actions
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.keras import distributions
from exarl_lite.models.keras.network import Named
from exarl_lite.models.numpy.distributions import LOG_STD_RANGE, NEAR_BOUND, SAMPLING_EPSILON
from exarl_lite.models.request import EPSILON_ACTING, LOG_STD, Q_VALUES
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import ADVICE, Tensor

_MARGIN = 0.3  # by which the advised action should lead, as a share of reward_size


def imitation_loss(
    acting: str, spec: ModelSpec, settings: AgentSettings, networks: Networks, batch: Batch
) -> Tensor:
    """`acting` is the name of the network that acts, and `spec` is its spec."""
    heads, advice, mask = networks[acting].now(), batch.extras[ADVICE], batch.action_mask
    combinations = Combinations(spec.env.actions, spec.joint, ops)
    if (actions := combinations.scored).continuous:
        return _squared_distance(spec, heads, advice, settings.initial_noise)
    advice = combinations.index(advice)
    if spec.acting == EPSILON_ACTING:
        margin = _MARGIN * settings.reward_size
        return _short_of_margin(actions, heads[Q_VALUES], mask, advice, margin)
    scores = distributions.legal_scores(actions, heads["logits"], mask)
    log_probs, legal = ops.log_softmax(scores), scores > distributions.ILLEGAL
    count = ops.maximum(ops.sum(ops.cast(legal, "float32"), axis=-1), 1)
    of_any = ops.sum(ops.where(legal, log_probs, 0.0), axis=-1) / count
    # Every legal action gets a share, because a policy that became certain could not explore.
    of_advice = distributions.pick(log_probs, advice)
    return -ops.mean((1 - SAMPLING_EPSILON) * of_advice + SAMPLING_EPSILON * of_any, axis=-1)


def _squared_distance(spec: ModelSpec, heads: Named, advice: Tensor, noise: float | None) -> Tensor:
    action = distributions.distribution_of(spec).best(heads, None)
    if spec.acting != "gaussian":
        advice = ops.clip(advice, -NEAR_BOUND, NEAR_BOUND)
    errors = ops.square(action - advice)
    if spec.acting == "tanh_gaussian" and noise:  # or the entropy bonus would widen it at once
        errors += ops.square(ops.exp(ops.minimum(heads[LOG_STD], LOG_STD_RANGE[1])) - noise)
    return ops.mean(errors, axis=-1)


def _short_of_margin(
    actions: Actions, q_values: Tensor, mask: Tensor, advice: Tensor, margin: float
) -> Tensor:
    """Hester et al. (2018). It is zero once the advice leads, so values keep their meaning."""
    for _ in q_values.shape[2:-1]:  # such as several discounts
        mask, advice = ops.expand_dims(mask, 2), ops.expand_dims(advice, 2)
    scores = distributions.legal_scores(actions, q_values, mask)
    is_advice = ops.equal(ops.expand_dims(advice, -1), np.arange(scores.shape[-1], dtype="int32"))
    best = ops.max(scores + ops.where(is_advice, 0.0, margin), axis=-1)
    short = best - distributions.pick(scores, advice)
    return ops.mean(short, axis=tuple(range(2, len(short.shape))))
