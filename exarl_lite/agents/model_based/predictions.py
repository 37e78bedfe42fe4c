"""What the model's heads predict. `xp` is `keras.ops` in a loss, and `numpy` in a `Surrogate`.

The heads at a step, given its action, predict how the observation changes. The heads at the next
step, given the same action, predict its reward and whether the episode ends, because those are
easiest to tell from the new observation. A model without memory would have forgotten the old
observation by then, so it predicts everything at the first step. A head is (..., members, entries).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from exarl_lite.data.outcomes import OutcomeScales
from exarl_lite.trajectory import Tensor

Heads = Mapping[str, Tensor]
LARGEST_OBSERVATION = 10.0  # scaled; predictions stay within it, even for an unstable plant
# The noise's scale is that of a Student's t, which rare jumps do not widen. A Gaussian with this
# many times that scale fits the other steps.
NOISE_PER_SCALE = 1.1
_SQUARES_GAIN = 8.0
_END_GAIN, _FIRST_END_LOGIT = 4.0, -8.0
_JUMP_GAIN, _FIRST_LOG_JUMP, _LARGEST_LOG_JUMP = 4.0, -7.0, 2.0


class Outcome(NamedTuple):
    """Each is (..., members), unless noted."""

    reward: Tensor  # the usual one, if the episode goes on
    log_jumps: Tensor  # (..., members, 2): the mean of rare rises and drops of that, in `spread`s
    end_logit: Tensor
    end_reward: Tensor  # as a multiple of `end_spread`, from `end_mean`
    log_duration: Tensor  # as a multiple of `duration_spread`


def change_of(heads: Heads) -> Tensor:
    """(..., members, entries), in usual changes. The linear part holds far from the data too."""
    return heads["change"] + heads["linear_change"]


def disagreement_of(heads: Heads, is_predicted: Tensor, xp: Any) -> Tensor:
    """(..., 1): the members' deviation, in usual changes."""
    variance = xp.var(change_of(heads), axis=-2) * is_predicted
    return xp.sqrt(xp.sum(variance, axis=-1, keepdims=True) + 1e-8)


def log_noise_of(heads: Heads, xp: Any) -> Tensor:
    """The log of the scale of what no member can predict: (..., entries), in usual changes."""
    return xp.clip(2 * heads["noise"][..., 0, :] - 1, -6, 1.5)


def outcome_of(heads: Heads, scales: OutcomeScales, xp: Any) -> Outcome:
    """The reward is a network's output, less a sum of squares of linear terms.

    Most costs in control are such squares. With them, a few steps find the cost's minimum exactly,
    and the cost goes on rising outside the data. Likewise most episodes end because a reading
    passes a limit, so the end's logit is a soft maximum of linear terms and a network's output.
    """
    free, end, end_reward, log_duration = (heads["outcome"][..., i] for i in range(4))
    squares = _SQUARES_GAIN * xp.mean(xp.square(heads["squared_terms"]), axis=-1)
    reward = scales.centre + scales.unit * xp.sinh(xp.clip(free, -12, 12))
    reward = reward + scales.spread * (heads["reward_offset"] - squares)
    logits = _END_GAIN * xp.concatenate([heads["limits"], end[..., None]], axis=-1)
    largest = xp.max(logits, axis=-1)
    logit = largest + xp.log(xp.sum(xp.exp(logits - largest[..., None]), axis=-1))
    jumps = xp.minimum(_JUMP_GAIN * heads["outcome"][..., 4:] + _FIRST_LOG_JUMP, _LARGEST_LOG_JUMP)
    return Outcome(reward, jumps, logit + _FIRST_END_LOGIT, end_reward, log_duration)


class Prediction(NamedTuple):
    """An `Outcome` in the units of `scales`, and within what has been seen."""

    reward: Tensor
    end_chance: Tensor
    end_reward: Tensor
    duration: Tensor


def prediction_of(heads: Heads, scales: OutcomeScales, xp: Any) -> Prediction:
    outcome = outcome_of(heads, scales, xp)
    # A chance below one in all the steps so far cannot be told from none.
    chance = xp.maximum((xp.tanh(outcome.end_logit / 2) + 1) / 2 - 1 / scales.steps, 0.0)
    jumps = xp.maximum(xp.exp(outcome.log_jumps) - 1 / scales.steps, 0.0)
    reward = outcome.reward + scales.spread * (jumps[..., 0] - jumps[..., 1])
    return Prediction(
        xp.minimum(reward, scales.best + scales.unit / 2),
        scales.can_end * chance,
        scales.end_mean + scales.end_spread * xp.clip(outcome.end_reward, -3, 3),
        xp.exp(scales.duration_spread * xp.clip(outcome.log_duration, -3, 3)),
    )
