"""A model's outputs -> actions, in NumPy. Illegal actions are never chosen."""

from __future__ import annotations

import math

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.models.numpy_layers import softmax
from exarl_lite.models.numpy_network import Outputs
from exarl_lite.trajectory import Array

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def legal_scores(actions: Actions, scores: Array, mask: Array) -> Array:
    """(batch, width) -> (batch, dimensions, choices), minus infinity where illegal."""
    if np.count_nonzero(mask) < mask.size:
        scores = np.where(mask, scores, -np.inf)
    return actions.by_dimension(scores, -np.inf)


def _best(scores: Array) -> Array:
    return scores.argmax(axis=-1).astype(np.int32)


def greedy(actions: Actions, outputs: Outputs, mask: Array) -> Array:
    if actions.continuous:
        return outputs["mean"]
    scores = outputs["q_values"] if "q_values" in outputs else outputs["logits"]
    return _best(legal_scores(actions, scores, mask))


def epsilon_greedy(
    actions: Actions, q_values: Array, mask: Array, epsilon: Array | float, rng: np.random.Generator
) -> Array:
    """Each dimension explores on its own. `epsilon` is one number, or (batch, 1)."""
    action = _best(legal_scores(actions, q_values, mask))
    explores = rng.random(action.shape) < epsilon
    if np.count_nonzero(explores):  # faster than any()
        at_random = _best(legal_scores(actions, rng.random(mask.shape), mask))
        action = np.where(explores, at_random, action)
    return action


def sample(
    actions: Actions, outputs: Outputs, mask: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Actions drawn from an actor-critic's policy, and their log-probabilities."""
    if actions.continuous:
        noise = rng.standard_normal(outputs["mean"].shape, np.float32)
        log_prob = -0.5 * noise**2 - outputs["log_std"] - LOG_SQRT_2PI
        return outputs["mean"] + np.exp(outputs["log_std"]) * noise, log_prob.sum(axis=1)
    logits = legal_scores(actions, outputs["logits"], mask)
    action = _best(logits + rng.gumbel(size=logits.shape))
    rows = softmax(logits).reshape(action.size, -1)
    chosen = rows[np.arange(action.size), action.ravel()].reshape(action.shape)
    return action, np.log(chosen).sum(axis=1)
