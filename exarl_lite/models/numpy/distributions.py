"""Turns a model's outputs into actions, in NumPy. An illegal action is never chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.numpy.layers import Outputs, softmax
from exarl_lite.models.request import Q_BY_DISCOUNT, Q_VALUES
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
LARGEST_TANH = 1 - 1e-6  # so that its inverse is finite
NEAR_BOUND = 0.98  # stands for a bound, where tanh has too little slope to learn
LOG_STD_RANGE = -10.0, 2.0  # before a tanh
_LOG_STD_BOUNDS = [np.array(x, np.float32) for x in LOG_STD_RANGE]  # faster than `clip` takes them
# Q-values and a deterministic actor give no distribution of their own to draw from.
SAMPLING_EPSILON, SAMPLING_NOISE = 0.05, 0.1


def legal_scores(actions: Actions, scores: Array, mask: Array) -> Array:
    """(batch, width) -> (batch, dimensions, choices), minus infinity where illegal."""
    if np.count_nonzero(mask) < mask.size:
        scores = np.where(mask, scores, -np.inf)
    return actions.by_dimension(scores, -np.inf)


def _best(scores: Array) -> Array:
    return scores.argmax(-1).astype(np.int32)


def at_random(actions: Actions, mask: Array, rng: np.random.Generator) -> Array:
    if actions.continuous:
        return rng.uniform(-1, 1, (len(mask), actions.dimensions)).astype(np.float32)
    return _best(legal_scores(actions, rng.random(mask.shape), mask))


def noise_near_limits(caution: Any, xp: Any = np) -> Any:
    """The factor on a model's exploration. It falls from 1 to a quarter as a limit comes near."""
    return 0.625 - 0.375 * xp.tanh(caution / 2)


def first_legal(actions: Actions, mask: Array) -> Array:
    if actions.continuous:
        return np.zeros((len(mask), actions.dimensions), np.float32)
    return _best(actions.by_dimension(mask, False))


class Distribution:
    """A way to act. `keras.distributions` has the same classes, for losses and exports."""

    heads: ClassVar[dict[str, str]] = {}  # the heads that it reads, each with its meaning
    continuous: ClassVar[tuple[bool, ...]]  # whether it takes a Box, discrete actions, or both
    needs_bounds: ClassVar[bool] = False
    epsilons: ClassVar[tuple[float, ...]] = ()  # the values that `eval_actions` auto tries

    def __init__(self, combinations: Combinations) -> None:
        self.actions, self.scored = combinations.actions, combinations.scored
        self._combinations, self.epsilon = combinations, SAMPLING_EPSILON

    def _legal(self, scores: Array, mask: Array) -> Array:
        return legal_scores(self.scored, scores, self._combinations.mask(mask))

    def _best(self, scores: Array) -> Array:
        return self._combinations.action(_best(scores))

    def _best_legal(self, scores: Array, mask: Array) -> Array:
        if self.actions.dimensions == 1 and np.count_nonzero(mask) == mask.size:  # the quick case
            return scores.argmax(-1, keepdims=True).astype(np.int32)
        return self._best(self._legal(scores, mask))

    def _one_hot(self, action: Array) -> Array:
        flat = np.zeros((len(action), self.scored.choices), np.float32)
        np.put_along_axis(flat, self._combinations.index(action) + self.scored.offsets, 1, axis=1)
        return flat

    def best(self, outputs: Outputs, mask: Array) -> Array:
        raise NotImplementedError

    def draw(self, outputs: Outputs, mask: Array, rng: np.random.Generator) -> Array:
        raise NotImplementedError

    def centred_on(self, outputs: Outputs, action: Array) -> Outputs:
        """Change the outputs so that `action` is the best, and exploration varies around it."""
        return outputs | {"mean": np.arctanh(action.clip(-NEAR_BOUND, NEAR_BOUND))}

    def details(
        self, outputs: Outputs, mask: Array, as_return: Callable[[Array], Array]
    ) -> dict[str, Array]:
        """Return fields for a `Decision`. `as_return` puts values into the env's units."""
        return {}


class Uniform(Distribution):
    continuous = True, False

    def draw(self, outputs: Outputs, mask: Array, rng: np.random.Generator) -> Array:
        return at_random(self.actions, mask, rng)


class GreedyQ(Distribution):
    """Axes before the head's last, such as quantiles or an ensemble, are averaged."""

    heads: ClassVar = {Q_VALUES: "the value of each action"}
    continuous = (False,)
    epsilons = SAMPLING_EPSILON, 0.3, 1.0

    def best(self, outputs: Outputs, mask: Array) -> Array:
        return self._best_legal(_q_values(outputs), mask)

    def draw(self, outputs: Outputs, mask: Array, rng: np.random.Generator) -> Array:
        action = self.best(outputs, mask)
        explores = rng.random(action.shape) < self.epsilon
        if explores.any():
            return np.where(explores, at_random(self.actions, mask, rng), action)
        return action

    def centred_on(self, outputs: Outputs, action: Array) -> Outputs:
        chosen = self._one_hot(action)
        return {
            name: np.broadcast_to(np.expand_dims(chosen, tuple(range(1, x.ndim - 1))), x.shape)
            for name, x in outputs.items()
            if name in (Q_VALUES, Q_BY_DISCOUNT)
        }

    def details(
        self, outputs: Outputs, mask: Array, as_return: Callable[[Array], Array]
    ) -> dict[str, Array]:
        values = np.where(self._combinations.mask(mask), as_return(_q_values(outputs)), -np.inf)
        return {"q_values": self._combinations.best_by_choice(values)}


def _q_values(outputs: Outputs) -> Array:
    values = outputs[Q_VALUES]
    return values if values.ndim == 2 else values.mean(axis=tuple(range(1, values.ndim - 1)))


class Stochastic(Distribution):
    """Its noise can be drawn ahead, for a whole rollout at once."""

    def noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        raise NotImplementedError

    def sample(self, outputs: Outputs, mask: Array, noise: Array) -> Array:
        raise NotImplementedError

    def log_prob(self, outputs: Outputs, mask: Array, action: Array) -> Array:
        """The arguments may have any leading axes."""
        raise NotImplementedError

    def draw(self, outputs: Outputs, mask: Array, rng: np.random.Generator) -> Array:
        return self.sample(outputs, mask, self.noise((len(mask),), rng))


class Categorical(Stochastic):
    heads: ClassVar = {"logits": "the policy: a softmax over the legal choices"}
    continuous = (False,)

    def best(self, outputs: Outputs, mask: Array) -> Array:
        return self._best_legal(outputs["logits"], mask)

    def noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.gumbel(size=(*shape, *self.scored.exists.shape))

    def centred_on(self, outputs: Outputs, action: Array) -> Outputs:
        sizes = self.scored.spec.sizes
        at_random = np.repeat(SAMPLING_EPSILON / np.array(sizes, np.float32), sizes)
        shares = at_random + (1 - SAMPLING_EPSILON) * self._one_hot(action)
        return outputs | {"logits": np.log(shares)}

    def sample(self, outputs: Outputs, mask: Array, noise: Array) -> Array:
        if self.actions.dimensions == 1:
            return self._best_legal(outputs["logits"] + noise[:, 0], mask)
        return self._best(self._legal(outputs["logits"], mask) + noise)

    def log_prob(self, outputs: Outputs, mask: Array, action: Array) -> Array:
        action = self._combinations.index(action)
        rows = softmax(self._legal(outputs["logits"], mask)).reshape(action.size, -1)
        chosen = rows[np.arange(action.size), action.ravel()].reshape(action.shape)
        return np.log(chosen).sum(axis=-1)

    def details(
        self, outputs: Outputs, mask: Array, as_return: Callable[[Array], Array]
    ) -> dict[str, Array]:
        probabilities = softmax(self._legal(outputs["logits"], mask))[:, self.scored.exists]
        return {"probabilities": self._combinations.total_by_choice(probabilities)}


class Gaussian(Stochastic):
    heads: ClassVar = {
        "mean": "the policy: the centre of a Gaussian, with the action's bounds at -1 and 1",
        "log_std": "the Gaussian's log standard deviation",
    }
    continuous = (True,)

    def best(self, outputs: Outputs, mask: Array) -> Array:
        return outputs["mean"]

    def centred_on(self, outputs: Outputs, action: Array) -> Outputs:
        return outputs | {"mean": action}

    def noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.standard_normal((*shape, self.actions.dimensions), np.float32)

    def sample(self, outputs: Outputs, mask: Array, noise: Array) -> Array:
        return outputs["mean"] + np.exp(outputs["log_std"]) * noise

    def log_prob(self, outputs: Outputs, mask: Array, action: Array) -> Array:
        distance = (action - outputs["mean"]) * np.exp(-outputs["log_std"])
        return (-0.5 * distance**2 - outputs["log_std"] - LOG_SQRT_2PI).sum(axis=-1)


class TanhGaussian(Gaussian):
    heads: ClassVar = Gaussian.heads | {"mean": "the policy: the centre of a Gaussian, before tanh"}
    needs_bounds = True

    def best(self, outputs: Outputs, mask: Array) -> Array:
        return np.tanh(outputs["mean"])

    def centred_on(self, outputs: Outputs, action: Array) -> Outputs:
        return Distribution.centred_on(self, outputs, action)

    def sample(self, outputs: Outputs, mask: Array, noise: Array) -> Array:
        return np.tanh(super().sample(_with_bounded_spread(outputs), mask, noise))

    def log_prob(self, outputs: Outputs, mask: Array, action: Array) -> Array:
        action = np.clip(action, -LARGEST_TANH, LARGEST_TANH)
        stretch = np.log(1 - action * action).sum(axis=-1)
        return super().log_prob(_with_bounded_spread(outputs), mask, np.arctanh(action)) - stretch


def _with_bounded_spread(outputs: Outputs) -> Outputs:
    least, most = _LOG_STD_BOUNDS
    return outputs | {"log_std": np.minimum(np.maximum(outputs["log_std"], least), most)}


class Deterministic(Distribution):
    heads: ClassVar = {"mean": "the policy: the action, before tanh"}
    continuous = (True,)
    needs_bounds = True

    def best(self, outputs: Outputs, mask: Array) -> Array:
        return np.tanh(outputs["mean"])

    def draw(self, outputs: Outputs, mask: Array, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal(outputs["mean"].shape, np.float32)
        return (self.best(outputs, mask) + SAMPLING_NOISE * noise).clip(-1, 1)


DISTRIBUTIONS: dict[str | None, type[Distribution]] = {
    "greedy_q": GreedyQ,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "tanh_gaussian": TanhGaussian,
    "deterministic": Deterministic,
    "uniform": Uniform,
}


def distribution_of(spec: ModelSpec) -> Distribution:
    return DISTRIBUTIONS[spec.acting](Combinations(spec.env.actions, spec.joint))
