"""The classes of `numpy.distributions` in `keras.ops`, for losses and exports."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras import ops

from exarl_lite.envs.actions import Actions
from exarl_lite.errors import UsageError
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.numpy.distributions import LARGEST_TANH, LOG_SQRT_2PI, LOG_STD_RANGE
from exarl_lite.models.request import Q_VALUES
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Tensor

ILLEGAL = -1e30  # finite, so that 0 * it is 0


def by_dimension(actions: Actions, flat: Tensor) -> Tensor:
    """(..., width) -> (..., dimensions, most choices). The padding may hold any value."""
    if actions.even:
        return ops.reshape(flat, (-1, *flat.shape[1:-1], *actions.exists.shape))
    return ops.take(flat, actions.columns.astype(np.int32), axis=len(flat.shape) - 1)


def legal_scores(actions: Actions, scores: Tensor, mask: Tensor | None) -> Tensor:
    """As `by_dimension`, with a score that never wins for what is illegal or does not exist."""
    scores = by_dimension(actions, scores if mask is None else ops.where(mask, scores, ILLEGAL))
    return scores if actions.even else ops.where(actions.exists, scores, ILLEGAL)


def pick(scores: Tensor, action: Tensor) -> Tensor:
    """(..., dimensions, choices) at (..., dimensions) -> (..., dimensions)."""
    chosen = ops.equal(ops.expand_dims(action, -1), np.arange(scores.shape[-1], dtype=np.int32))
    return ops.sum(ops.where(chosen, scores, 0.0), axis=-1)


def value_of(actions: Actions, values: Tensor, action: Tensor) -> Tensor:
    """(batch, time, ..., width) at (batch, time, dimensions) -> (batch, time, ...).

    A whole action is worth the mean of its dimensions' values. The best whole action is then the
    best choice in each dimension.
    """
    for _ in values.shape[2:-1]:
        action = ops.expand_dims(action, 2)
    return ops.mean(pick(by_dimension(actions, values), action), axis=-1)


def averaged(values: Tensor, leading: int) -> Tensor:
    between = tuple(range(leading, len(values.shape) - 1))
    return ops.mean(values, axis=between) if between else values


def first_best(scores: Tensor) -> Tensor:
    """`ops.argmax` uses a bit cast, which ONNX lacks."""
    count = scores.shape[-1]
    is_best = ops.equal(scores, ops.max(scores, axis=-1, keepdims=True))
    indices = ops.where(is_best, np.arange(count, dtype=np.float32), count - 1.0)
    return ops.cast(ops.min(indices, axis=-1), "int32")


_Heads = Mapping[str, Tensor]
_AsReturn = Callable[[Tensor], Tensor]


class Distribution:
    """`best` and `details` take rows of single steps, and no mask if the env has none."""

    def __init__(self, combinations: Combinations) -> None:
        self.combinations, self.scored = combinations, combinations.scored

    def _legal(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        return legal_scores(self.scored, scores, self.combinations.mask(mask))

    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    def details(self, outputs: _Heads, mask: Tensor | None, as_return: _AsReturn) -> _Heads:
        return {}

    def log_prob_and_entropy(
        self, outputs: _Heads, mask: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Summed over the action's dimensions."""
        raise UsageError("The agent's loss asks for a probability, but its way to act has none.")

    def sample(self, outputs: _Heads, noise: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        """An action through which a gradient flows, and its log-probability."""
        raise UsageError("The agent's loss asks for a sample, but its way to act is no Gaussian.")


class GreedyQ(Distribution):
    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        scores = self._legal(averaged(outputs[Q_VALUES], 1), mask)
        return self.combinations.action(first_best(scores))

    def details(self, outputs: _Heads, mask: Tensor | None, as_return: _AsReturn) -> _Heads:
        q_values = as_return(averaged(outputs[Q_VALUES], 1))
        if mask is not None:
            q_values = ops.where(self.combinations.mask(mask), q_values, ILLEGAL)
        return {"q_values": self.combinations.best_by_choice(q_values)}


class Categorical(Distribution):
    """Illegal actions have no probability and no entropy."""

    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        return self.combinations.action(first_best(self._legal(outputs["logits"], mask)))

    def details(self, outputs: _Heads, mask: Tensor | None, as_return: _AsReturn) -> _Heads:
        exists, scores = self.scored.exists, self._legal(outputs["logits"], mask)
        padded = ops.reshape(ops.softmax(scores), (-1, exists.size))
        probabilities = ops.take(padded, np.flatnonzero(exists), axis=1)
        return {"probabilities": self.combinations.total_by_choice(probabilities)}

    def log_prob_and_entropy(
        self, outputs: _Heads, mask: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_probs = ops.log_softmax(self._legal(outputs["logits"], mask))
        log_prob = pick(log_probs, self.combinations.index(action))
        entropy = -ops.sum(ops.exp(log_probs) * log_probs, axis=-1)
        return ops.sum(log_prob, axis=-1), ops.sum(entropy, axis=-1)


class Gaussian(Distribution):
    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        return outputs["mean"]

    def log_prob_and_entropy(
        self, outputs: _Heads, mask: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_std = outputs["log_std"]
        noise = (action - outputs["mean"]) * ops.exp(-log_std)
        log_prob = -0.5 * noise * noise - log_std - LOG_SQRT_2PI
        return ops.sum(log_prob, axis=-1), ops.sum(log_std + LOG_SQRT_2PI + 0.5, axis=-1)

    def sample(self, outputs: _Heads, noise: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        log_std, unit = outputs["log_std"], noise(outputs["mean"].shape)
        log_prob = ops.sum(-0.5 * unit * unit - log_std - LOG_SQRT_2PI, axis=-1)
        return outputs["mean"] + ops.exp(log_std) * unit, log_prob


class TanhGaussian(Gaussian):
    """Its entropy has no closed form. That of the Gaussian before the tanh is given."""

    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        return ops.tanh(outputs["mean"])

    def log_prob_and_entropy(
        self, outputs: _Heads, mask: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        action = ops.clip(action, -LARGEST_TANH, LARGEST_TANH)
        outputs = _with_bounded_spread(outputs)
        log_prob, entropy = super().log_prob_and_entropy(outputs, mask, ops.arctanh(action))
        return log_prob - ops.sum(ops.log(1 - action * action), axis=-1), entropy

    def sample(self, outputs: _Heads, noise: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        x, log_prob = super().sample(_with_bounded_spread(outputs), noise)
        log_slope = 2 * (math.log(2) - x - ops.softplus(-2 * x))  # of tanh; finite for any x
        return ops.tanh(x), log_prob - ops.sum(log_slope, axis=-1)


def _with_bounded_spread(outputs: _Heads) -> _Heads:
    return {**outputs, "log_std": ops.clip(outputs["log_std"], *LOG_STD_RANGE)}


class Deterministic(Distribution):
    def best(self, outputs: _Heads, mask: Tensor | None) -> Tensor:
        return ops.tanh(outputs["mean"])


DISTRIBUTIONS: dict[str | None, type[Distribution]] = {
    "greedy_q": GreedyQ,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "tanh_gaussian": TanhGaussian,
    "deterministic": Deterministic,
}


def distribution_of(spec: ModelSpec) -> Distribution:
    return DISTRIBUTIONS[spec.acting](Combinations(spec.env.actions, spec.joint, ops))
