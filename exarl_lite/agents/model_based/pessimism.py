"""Keeps a policy to where the model is sure, in a run that has no env to correct the model.

An imagined step costs extra where the members disagree more than on the logged steps (Yu et al.,
2020), and where a reading is outside the logged range. Both costs are in units of what a logged
step usually falls short of the best one, which is about all that a policy could gain there.
"""

from __future__ import annotations

import numpy as np
from keras import ops

from exarl_lite.agents.model_based.predictions import disagreement_of
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import NetworkOnBatch
from exarl_lite.trajectory import Tensor

_FREE_DISAGREEMENT = 1.5  # times that on the logged steps
_PER_DISAGREEMENT, _PER_DEVIATION = 0.3, 3.0


def cost_of_doubt(
    model: NetworkOnBatch, batch: Batch, is_predicted: Tensor, disagreement: Tensor, seen: Tensor
) -> Tensor:
    """(rows, steps), for steps with this `disagreement` that lead to the observations `seen`."""
    logged = ops.stop_gradient(disagreement_of(model.now(batch.action), is_predicted, ops))
    beyond = ops.relu(disagreement[..., 0] / batch.mean(logged[..., 0]) - _FREE_DISAGREEMENT)
    low, high = (_scaled_range(model, side, sign) for side, sign in (("low", -1), ("high", 1)))
    outside = ops.sum(ops.relu(ops.maximum(low - seen, seen - high)) * is_predicted, axis=-1)
    usual = batch.scales.best - batch.scales.centre + batch.scales.unit / 2
    return usual * (_PER_DISAGREEMENT * beyond + _PER_DEVIATION * outside)


def _scaled_range(model: NetworkOnBatch, side: str, sign: int) -> Tensor:
    """(width,). A part whose range is not kept has no end."""
    known, ends = model.statistics, []
    for part in model.spec.env.parts:
        end, mean, scale = (known.get(f"{part.name}/{x}") for x in (side, "mean", "scale"))
        if end is None or mean is None:
            ends.append(np.full(part.width, sign * 1e9, np.float32))
        else:
            ends.append(ops.reshape((end - mean) * scale, (-1,)))
    return ops.concatenate(ends)
