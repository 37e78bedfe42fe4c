"""From what a loss gives for each step to one number, the metrics' means, and priorities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keras import ops

from exarl_lite.errors import UsageError
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.groups import Loss
from exarl_lite.trajectory import Tensor


def reduced(result: Any, sequences: Sequences, priority_max_share: float) -> Loss:
    """`result` is the loss of each step, or a dict of "loss", any "td_error", and metrics."""
    given = dict(result) if isinstance(result, Mapping) else {"loss": result}
    shape = tuple(sequences.action.shape[:2])
    losses = _per_step("loss", given.pop("loss", None), shape)
    valid, weight = sequences.valid, sequences.weight

    def mean(name: str, metric: Any) -> Tensor:
        if not (isinstance(name, str) and name[:1].isalpha() and name.isprintable()):
            raise UsageError(
                f"The agent's metric {name!r} must begin with a letter, and be one line."
            )
        if isinstance(metric, int | float) or (ops.is_tensor(metric) and not len(metric.shape)):
            return ops.cast(metric, "float32")
        return sequences.mean(_per_step(name, metric, shape))

    td_error, priorities = given.pop("td_error", None), None
    metrics = {name: mean(name, metric) for name, metric in given.items()}
    if valid is None:
        return Loss(ops.mean(losses), ops.sum(ops.ones_like(losses)), metrics)
    if td_error is not None:
        errors = _per_step("td_error", td_error, shape)
        priorities = sequence_priority(errors, valid, priority_max_share)
    steps = ops.sum(ops.cast(valid, "float32"))
    return Loss(weighted_mean(losses, valid, weight), steps, metrics, priorities)


def _per_step(name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
    if not ops.is_tensor(values) or tuple(values.shape) != shape:
        given = tuple(values.shape) if ops.is_tensor(values) else type(values).__name__
        raise UsageError(f"The agent's {name} must give a value per step, {shape}, not {given}.")
    return ops.cast(values, "float32")


def weighted_mean(losses: Tensor, valid: Tensor, weight: Tensor) -> Tensor:
    """Over the valid steps of (batch, time), with a weight per sequence."""
    total = ops.sum(ops.where(valid, losses, 0.0) * ops.expand_dims(weight, 1))
    return total / ops.sum(ops.cast(valid, "float32"))


def sequence_priority(td_error: Tensor, valid: Tensor, max_share: float) -> Tensor:
    """A mix of the largest and the mean absolute error: (batch, time) -> (batch,)."""
    size = ops.where(valid, ops.abs(td_error), 0.0)
    mean = ops.sum(size, axis=1) / ops.sum(ops.cast(valid, "float32"), axis=1)
    return max_share * ops.max(size, axis=1) + (1 - max_share) * mean
