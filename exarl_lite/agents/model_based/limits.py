"""How the model predicts a step's excess over each bound of the limits, and what that costs.

An excess is in units of its own deviation, and is above 0 where the bound is broken.
"""

from __future__ import annotations

from typing import Any

from keras import ops

from exarl_lite.agents.model_based.predictions import Heads
from exarl_lite.learning.batch import Batch
from exarl_lite.trajectory import Tensor, excess_names

_LOG_ERRORS = -4.0, 0.0  # the range of the prediction's usual error
_SHARPNESS = 1.7  # with which a logistic curve follows the normal distribution
_NEAR, _STEPS_AHEAD = 0.7, 4  # the first is in deviations
_DOUBT = 0.5  # the share of the members' spread that is added to their mean (Wu et al., 2024)


def predicted_excess(heads: Heads, batch: Batch) -> Tensor:
    """(..., members, bounds), from `outcome_heads`."""
    mean, deviation = batch.limit_scales[0], batch.limit_scales[1]
    return heads["excess"] + heads["linear_excess"] + mean / deviation


def log_error_of(heads: Heads) -> Tensor:
    """(..., bounds): the log of the usual error of that prediction."""
    logit = 4 * heads["excess_error"]
    return _LOG_ERRORS[0] + (_LOG_ERRORS[1] - _LOG_ERRORS[0]) * ops.sigmoid(logit)


def real_excess(settings: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """(batch, time, bounds) twice: the excess, and 1 where it is known.

    A number that rests on its bound, such as a flag that must stay 0, counts as well within it.
    """
    names = excess_names(len(settings.bounds))
    excess = ops.stack([batch.extras[name] for name in names], axis=-1) / batch.limit_scales[1]
    is_known = ops.cast(ops.stack([batch.has(name) for name in names], axis=-1), "float32")
    return ops.where(ops.equal(excess, 0), -1.0, excess), is_known


def risk_of(heads: Heads, batch: Batch) -> Tensor:
    """(..., bounds): the logit of the chance that a step breaks each bound."""
    excess = predicted_excess(heads, batch)
    spread = ops.sqrt(ops.var(excess, axis=-2) + 1e-8)
    return _as_risk(ops.mean(excess, axis=-2) + _DOUBT * spread, heads)


def caution_loss(caution: Tensor, heads: Heads, batch: Batch) -> Tensor:
    """The policy learns whether the model expects one of the next few steps to be near a bound.

    Exploration is gentler there, so the policy needs less of a margin for it.
    """
    excess = ops.max(ops.mean(predicted_excess(heads, batch), axis=-2), axis=-1)
    count = max(1, excess.shape[1] - _STEPS_AHEAD + 1)
    ahead = [excess[:, x : x + count] for x in range(excess.shape[1] - count + 1)]
    is_near = ops.stop_gradient(ops.sigmoid(8 * (ops.max(ops.stack(ahead), axis=0) + _NEAR)))
    logit = caution[:, :count, 0]
    return ops.mean(ops.softplus(logit) - is_near * logit)


def real_penalty(settings: Any, heads: Heads, batch: Batch) -> Tensor:
    """(batch, time). `heads` are any of the model's, as only a constant one is read."""
    excess, is_known = real_excess(settings, batch)
    return penalty_of(ops.where(is_known > 0, _as_risk(excess, heads), -30.0), batch)


def _as_risk(excess: Tensor, heads: Heads) -> Tensor:
    return _SHARPNESS * excess * ops.exp(-ops.stop_gradient(log_error_of(heads)))


def penalty_of(risk: Tensor, batch: Batch) -> Tensor:
    """Within a bound the cost is the chance of breaking it. Beyond, it goes on rising slowly."""
    costs = ops.arcsinh(ops.softplus(risk)) * batch.limit_scales[2]
    return batch.scales.spread * ops.sum(costs, axis=-1)
