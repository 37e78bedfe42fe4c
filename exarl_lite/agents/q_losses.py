"""Q-learning's arithmetic, as pure functions of arrays.

With several action dimensions, Q of a whole action is the mean of its dimensions' values. The
best whole action is then the best choice in each dimension.
"""

from __future__ import annotations

from keras import ops

from exarl_lite.models.keras.distributions import pick
from exarl_lite.models.value_rescaling import rescale, unscale
from exarl_lite.trajectory import Tensor


def action_value(q_values: Tensor, action: Tensor) -> Tensor:
    """(..., dimensions, choices) at (..., dimensions) -> (...)."""
    return ops.mean(pick(q_values, action), axis=-1)


def double_q_value(selector: Tensor, evaluator: Tensor) -> Tensor:
    """One network chooses the action and the other values it (van Hasselt et al., 2016)."""
    return action_value(evaluator, ops.argmax(selector, axis=-1))


def n_step_target(reward: Tensor, discount: Tensor, bootstrap: Tensor, *, rescaled: bool) -> Tensor:
    """reward + discount * bootstrap, where `reward` and `discount` already span the n steps.

    If the network's values are `rescaled`: h(reward + discount * h^-1(bootstrap)), as in
    Kapturowski et al. (2019), section 2.3.
    """
    if rescaled:
        return rescale(reward + discount * unscale(bootstrap, ops), ops)
    return reward + discount * bootstrap


def action_gap(q_values: Tensor, action: Tensor) -> Tensor:
    """How far the action falls short of the best one.

    Advantage learning (Bellemare et al., 2016) takes a share of this off the target. The best
    action and its value stay as they are, but noise in the values is less able to hide it.
    """
    return ops.mean(ops.max(q_values, axis=-1), axis=-1) - action_value(q_values, action)


def huber(error: Tensor, delta: float) -> Tensor:
    """Half the square of the error up to `delta`, and linear beyond."""
    size = ops.abs(error)
    return ops.where(size <= delta, 0.5 * error * error, delta * (size - 0.5 * delta))


def weighted_mean(losses: Tensor, valid: Tensor, weight: Tensor) -> Tensor:
    """Over the valid steps of (batch, time), with a weight per sequence."""
    total = ops.sum(ops.where(valid, losses, 0.0) * ops.expand_dims(weight, 1))
    return total / ops.sum(ops.cast(valid, "float32"))


def sequence_priority(td_error: Tensor, valid: Tensor, max_share: float) -> Tensor:
    """A mix of the largest and the mean absolute error: (batch, time) -> (batch,)."""
    size = ops.where(valid, ops.abs(td_error), 0.0)
    mean = ops.sum(size, axis=1) / ops.sum(ops.cast(valid, "float32"), axis=1)
    return max_share * ops.max(size, axis=1) + (1 - max_share) * mean
