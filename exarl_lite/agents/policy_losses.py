"""The arithmetic of A3C and PPO, as pure functions of arrays.

Arrays are (batch, time), index t being the transition out of step t. `discount` is 0 where that
ends an episode. `values` are (batch, time + 1): the last is the bootstrap value.
"""

from __future__ import annotations

from collections.abc import Mapping

from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.envs.actions import Actions
from exarl_lite.models.keras.distributions import legal_scores, pick
from exarl_lite.models.numpy.distributions import LOG_SQRT_2PI
from exarl_lite.trajectory import Tensor


def log_prob_and_entropy(
    actions: Actions, outputs: Mapping[str, Tensor], action_mask: Tensor, action: Tensor
) -> tuple[Tensor, Tensor]:
    """Summed over the action's dimensions. Illegal actions have no probability and no entropy."""
    if actions.continuous:
        log_std = outputs["log_std"]
        noise = (action - outputs["mean"]) * ops.exp(-log_std)
        log_prob = -0.5 * noise * noise - log_std - LOG_SQRT_2PI
        entropy = log_std + LOG_SQRT_2PI + 0.5
    else:
        log_probs = ops.log_softmax(legal_scores(actions, outputs["logits"], action_mask))
        log_prob = pick(log_probs, action)
        entropy = -ops.sum(ops.exp(log_probs) * log_probs, axis=-1)
    return ops.sum(log_prob, axis=-1), ops.sum(entropy, axis=-1)


def _sum_backwards(terms: Tensor, decay: Tensor) -> Tensor:
    """x[t] = terms[t] + decay[t] * x[t + 1], with zero beyond the end."""

    def step(later: Tensor, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        total = inputs[0] + inputs[1] * later
        return total, total

    in_time = ops.transpose(terms), ops.transpose(decay)
    return ops.transpose(backend.scan(step, ops.zeros_like(terms[:, 0]), in_time, reverse=True)[1])


def gae(reward: Tensor, discount: Tensor, values: Tensor, lambda_: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    td_error = reward + discount * values[:, 1:] - values[:, :-1]
    return _sum_backwards(td_error, discount * lambda_)


def vtrace(
    reward: Tensor, discount: Tensor, values: Tensor, ratio: Tensor, lambda_: float
) -> tuple[Tensor, Tensor]:
    """Value targets and policy-gradient advantages (Espeholt et al., 2018).

    `ratio` is the action's probability under the learned policy over that under the acting one.
    All three of the paper's clipping thresholds are 1.
    """
    rho = ops.minimum(ratio, 1.0)
    td_error = reward + discount * values[:, 1:] - values[:, :-1]
    correction = _sum_backwards(rho * td_error, discount * lambda_ * rho)
    later = ops.concatenate([correction[:, 1:], ops.zeros_like(correction[:, :1])], axis=1)
    return values[:, :-1] + correction, rho * (td_error + discount * lambda_ * later)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's objective, to be maximised (Schulman et al., 2017, equation 7)."""
    clipped = ops.clip(ratio, 1 - clip_range, 1 + clip_range)
    return ops.minimum(ratio * advantage, clipped * advantage)
