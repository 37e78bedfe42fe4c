"""Fits of the usual kinds of controller to a log: linear, with an override, or curved.

Each takes what was known at each step as (rows, inputs), the actions, and the number of inputs at
the start that are the present readings. It returns a law, which predicts actions from such inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from exarl_lite.trajectory import Array

Law = Callable[[Array], Array]
_HINGES, _SPLITS, _ROUNDS, _OVERRIDE_ROWS = 96, 4, 12, 2000


def least_squares(inputs: Array, targets: Array) -> Array:
    products = inputs.T @ inputs
    ridge = 1e-9 * np.diag(products) + 1e-12
    return np.linalg.solve(products + np.diag(ridge), inputs.T @ targets)


def _linear(past: Array, action: Array, readings: int) -> Law:
    gains = least_squares(past, action)
    return lambda x: x @ gains


def _with_override(past: Array, action: Array, readings: int) -> Law:
    """The lower or the higher of two linear laws, by alternating least squares (Breiman, 1993)."""
    every = -(-len(past) // max(_OVERRIDE_ROWS, 6 * past.shape[1]))  # it takes a hundred fits
    past, action = past[::every], action[::every]
    laws = [_linear(past, action, readings)]
    errors = np.abs(action - laws[0](past))
    # A first guess at the steps of each law comes from the readings that go most with the errors.
    telling = np.argsort(-np.abs((errors - errors.mean()) @ past[:, :readings]))[:_SPLITS]
    for sign, values in itertools.product((1, -1), past[:, telling].T):
        first = values > np.median(values)
        for _ in range(_ROUNDS):
            gains = np.column_stack([least_squares(past[x], action[x]) for x in (first, ~first)])
            first = sign * past @ (gains[:, 0] - gains[:, 1]) > 0
        laws.append(_selector(gains, sign))
    return min(laws, key=lambda law: np.square(action - law(past)).sum())


def _selector(gains: Array, sign: int) -> Law:
    return lambda x: sign * (sign * x @ gains).max(axis=1)


def _curved(past: Array, action: Array, readings: int) -> Law:
    """A linear law, plus rectified random mixes of the present readings and of that law."""
    linear, rng = _linear(past, action, readings), np.random.default_rng(0)

    def present(x: Array) -> Array:
        return np.column_stack([x[:, :readings], linear(x)])

    usual = present(past)
    mixes = rng.normal(size=(usual.shape[1], _HINGES)) / (usual.std(axis=0)[:, None] + 1e-3)
    mixes *= rng.random(mixes.shape) < 2 / len(mixes)
    bends = (usual[rng.integers(len(usual), size=_HINGES)] * mixes.T).sum(axis=1)

    def inputs(x: Array) -> Array:
        return np.hstack([x, np.maximum(present(x) @ mixes - bends, 0)])

    gains = least_squares(inputs(past), action)
    return lambda x: inputs(x) @ gains


FITS = (_linear, _with_override, _curved)
