"""A model's outputs -> actions, in NumPy. Illegal actions are never chosen."""

from __future__ import annotations

import math

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.models.numpy.layers import Outputs, softmax
from exarl_lite.trajectory import Array

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def legal_scores(actions: Actions, scores: Array, mask: Array) -> Array:
    """(batch, width) -> (batch, dimensions, choices), minus infinity where illegal."""
    if np.count_nonzero(mask) < mask.size:
        scores = np.where(mask, scores, -np.inf)
    return actions.by_dimension(scores, -np.inf)


def _best(scores: Array) -> Array:
    return scores.argmax(-1).astype(np.int32)


def greedy(actions: Actions, outputs: Outputs, mask: Array) -> Array:
    if actions.continuous:
        return outputs["mean"]
    scores = outputs["q_values"] if "q_values" in outputs else outputs["logits"]
    return _best(legal_scores(actions, scores, mask))


def at_random(actions: Actions, mask: Array, rng: np.random.Generator) -> Array:
    """Uniform over the legal choices, or between a box's bounds."""
    if actions.continuous:
        return rng.uniform(-1, 1, (len(mask), actions.dimensions)).astype(np.float32)
    return _best(legal_scores(actions, rng.random(mask.shape), mask))


def noise(actions: Actions, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """What `sample` needs, for any leading `shape`."""
    if actions.continuous:
        return rng.standard_normal((*shape, actions.dimensions), np.float32)
    return rng.gumbel(size=(*shape, *actions.exists.shape))


def sample(actions: Actions, outputs: Outputs, mask: Array, noise: Array) -> Array:
    """Actions drawn from an actor-critic's policy."""
    if actions.continuous:
        return outputs["mean"] + np.exp(outputs["log_std"]) * noise
    return _best(legal_scores(actions, outputs["logits"], mask) + noise)


def log_prob(actions: Actions, outputs: Outputs, mask: Array, action: Array) -> Array:
    """Of actions under an actor-critic's policy, for any leading axes."""
    if actions.continuous:
        distance = (action - outputs["mean"]) * np.exp(-outputs["log_std"])
        return (-0.5 * distance**2 - outputs["log_std"] - LOG_SQRT_2PI).sum(axis=-1)
    rows = softmax(legal_scores(actions, outputs["logits"], mask)).reshape(action.size, -1)
    chosen = rows[np.arange(action.size), action.ravel()].reshape(action.shape)
    return np.log(chosen).sum(axis=-1)
