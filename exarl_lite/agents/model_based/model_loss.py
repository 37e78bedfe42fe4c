"""The loss of the ensemble that models the env: the log posterior of its weights, negated."""

from __future__ import annotations

from typing import Any

import numpy as np
from keras import ops

from exarl_lite.agents.model_based import limits
from exarl_lite.agents.model_based.algorithm import MEMBERS, MODEL
from exarl_lite.agents.model_based.imagination import followed_by, known_inputs, outcome_heads
from exarl_lite.agents.model_based.predictions import (
    Outcome,
    change_of,
    log_noise_of,
    outcome_of,
)
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.history import per_usual_change
from exarl_lite.models.keras.network import Named
from exarl_lite.trajectory import Tensor

_FOLDS = 2 * MEMBERS  # each member leaves out the steps of one
_LEAST_NOISE = 0.02  # in usual changes
# For each head: the weight on its kernels' squares, and on the length of each input's row in its
# first kernel. The second makes it ignore the inputs that do not matter, such as most of the past.
_PRIORS = {
    "change": (2.0, 3.0),
    "linear_change": (0.1, 1.0),
    "noise": (10.0, 0.0),
    "outcome": (3.0, 3.0),
    "squared_terms": (1.0, 15.0),
    "limits": (0.05, 0.5),
    "excess": (2.0, 3.0),
    "linear_excess": (0.1, 1.0),
}


def model_loss(settings: Any, networks: Networks, batch: Batch) -> Named:
    """Errors count against the noise, which is measured on steps that a member has left out.

    So a noisy plant gets a simple model, and an exact one a close fit. The prior counts for less as
    steps accumulate.
    """
    model, scales = networks[MODEL], batch.scales
    heads = model.now(batch.action)
    change = (batch.next_observation - batch.observation) * per_usual_change(batch.change_size)
    is_predicted = known_inputs(model).is_predicted
    errors = (
        change_of(heads) - change[:, :, None]
    ) * is_predicted  # (batch, time, members, entries)
    fit, noise_loss = _likelihoods(errors, log_noise_of(heads, ops), is_predicted)

    inputs = followed_by(batch.inputs, batch.next_observation, batch.action)
    heads = outcome_heads(model, inputs, model.state)
    outcome = outcome_of(heads, scales, ops)
    reward_fit, other_fit = _outcome_losses(outcome, batch)
    if settings.limits:  # on a log scale, as only the steps near a bound matter
        excess, is_known = (x[:, :, None] for x in limits.real_excess(settings, batch))
        wrong = ops.arcsinh(limits.predicted_excess(heads, batch)) - ops.arcsinh(excess)
        excess_fit, error_loss = _likelihoods(wrong, limits.log_error_of(heads), is_known)
        fit, noise_loss = fit + excess_fit, noise_loss + error_loss

    fold = ops.floor(batch.fold * _FOLDS)[:, :, None]
    left_out = ops.cast(ops.equal(fold, np.arange(MEMBERS, dtype=np.float32)), "float32")
    losses = (1 - left_out) * (fit + reward_fit) + left_out * _FOLDS * noise_loss + other_fit
    prior = _prior(model.weights) / scales.steps
    error = ops.sum(ops.abs(ops.mean(errors, axis=2)), axis=-1)
    reward_error = (ops.mean(outcome.reward, axis=-1) - batch.reward) / scales.spread
    return {
        "loss": (1 - batch.fresh) * ops.mean(losses, axis=-1) + prior / MEMBERS,
        "model_error": _on_fresh(batch, error / float(is_predicted.sum())),
        "model_reward_error": _on_fresh(batch, (1 - batch.terminated) * ops.abs(reward_error)),
    }


def _likelihoods(errors: Tensor, log_noise: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The losses of the predictions and of the noise. Only entries whose `counts` is 1 add."""
    log_noise = log_noise[:, :, None]
    noise = ops.maximum(ops.stop_gradient(ops.exp(log_noise)), _LEAST_NOISE)
    fit = 2 * ops.sqrt(1 + ops.square(errors / noise) / 2) - 2
    surprise = ops.square(ops.stop_gradient(errors) * ops.exp(-log_noise))
    noise_loss = log_noise + 2.5 * ops.log1p(surprise / 4)  # Student's t of 4
    return ops.sum(fit * counts, axis=-1), ops.sum(noise_loss * counts, axis=-1)


def _outcome_losses(outcome: Outcome, batch: Batch) -> tuple[Tensor, Tensor]:
    """The losses of the reward and of the rest, each (batch, time, members).

    The reward's error counts twice. On a log scale, it tells apart the small costs near a set
    point. On a plain scale, it fits the large costs of getting there. Both find the median, which
    a rare random cost does not move. So errors beyond the rewards' spread count as jumps, whose
    mean is fitted as in a Poisson regression.
    """
    scales = batch.scales
    reward, ended, duration = (
        x[:, :, None] for x in (batch.reward, batch.terminated, batch.duration)
    )

    def on_log_scale(x: Tensor) -> Tensor:
        return ops.arcsinh((x - scales.centre) / scales.unit)

    fine = _smooth_size(on_log_scale(outcome.reward) - on_log_scale(reward), 0.1)
    coarse = _smooth_size((outcome.reward - reward) / scales.spread, 0.03)
    end_reward = ended * (reward - scales.end_mean) / (scales.end_spread + scales.unit / 100)
    log_duration = ops.log(ops.maximum(duration, 1e-6)) / (scales.duration_spread + 1e-6)
    rest = ops.softplus(outcome.end_logit) - ended * outcome.end_logit
    error = ops.stop_gradient(reward - outcome.reward) / scales.spread
    jumps = ops.stack([error, -error], axis=-1)
    jumps = ops.exp(outcome.log_jumps) - ops.where(jumps > 1, jumps, 0.0) * outcome.log_jumps
    rest += (1 - ended) * ops.sum(jumps, axis=-1)
    rest += 10 * ended * ops.square(outcome.end_reward - end_reward)
    rest += ops.sign(scales.duration_spread) * ops.square(outcome.log_duration - log_duration)
    return (1 - ended) * (2.4 * fine + 24 * coarse), rest


def _smooth_size(x: Tensor, rounding: float) -> Tensor:
    return ops.sqrt(ops.square(x) + rounding**2)


def _prior(weights: Named) -> Tensor:
    total = 0.0
    for head, (on_squares, on_inputs) in _PRIORS.items():
        kernels = [x for name, x in weights.items() if name.startswith(f"{head}/kernel")]
        if not kernels:
            continue
        total += on_squares * sum(ops.sum(ops.square(x)) for x in kernels)
        total += on_inputs * ops.sum(ops.sqrt(ops.sum(ops.square(kernels[0]), axis=-1) + 1e-5))
    return total


def _on_fresh(batch: Batch, values: Tensor) -> Tensor:
    return batch.mean(batch.fresh * values) / ops.maximum(batch.mean(batch.fresh), 1e-9)
