"""Scores of discrete actions, in `keras.ops`. `models.choosing` is the NumPy counterpart."""

from __future__ import annotations

import numpy as np
from keras import ops

from exarl_lite.envs.actions import Actions
from exarl_lite.trajectory import Tensor

ILLEGAL = -1e30  # finite, so that 0 * it is 0


def by_dimension(actions: Actions, flat: Tensor) -> Tensor:
    """(..., width) -> (..., dimensions, most choices). Where there is no choice, any value."""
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
