"""Calls an algorithm's losses, and reduces their values per step to one number and priorities."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras import ops

from exarl_lite import references, seeding
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError
from exarl_lite.learning.batch import Batch, Sequences
from exarl_lite.learning.batch_networks import NetworkOnBatch
from exarl_lite.learning.bound_network import BoundNetwork
from exarl_lite.learning.groups import Group, LossInputs, LossValue
from exarl_lite.models.keras.network import Named
from exarl_lite.trajectory import Tensor

Functions = Mapping[
    str, Callable[..., Any] | str
]  # losses, by name; the built-in imitation's is ""


class SourceLosses:
    """The losses that learn from one source. Those that train the same network are added up."""

    sequences: Callable[[Any, Named], Sequences]  # the source's, which is built after its trainer

    def __init__(
        self,
        settings: Settings,
        first_stream: int,  # of noise; each network has one of its own
        priority_max_share: float,
        coefficients: Mapping[str, float],  # the settings that the losses get as tensors
        metric_owners: dict[str, object],  # the metrics that have been named, by any source
    ) -> None:
        self._settings, self._first_stream = settings, first_stream
        self._priority_max_share, self._metric_owners = priority_max_share, metric_owners
        self._coefficients = {name: np.float32(x) for name, x in coefficients.items()}
        self._prioritizer: str | None = None  # the loss that gives TD errors

    def bind(
        self, groups: Mapping[str, Group], losses: Mapping[str, Functions]
    ) -> dict[str, Group]:
        """The `groups`, each with the sum of its `losses`, which are given by network."""
        bound = dict(groups)
        for name, functions in losses.items():
            total = functools.partial(self._total, name, functions, groups[name].always_learns)
            stream = self._first_stream + list(groups).index(name)
            key = seeding.derive_seed(self._settings.seed, seeding.Stream.LOSS_NOISE, stream)
            inputs = LossInputs(np.int32(key), self._coefficients)
            bound[name] = groups[name]._replace(loss=total, loss_inputs=inputs)
        return bound

    def _total(
        self,
        name: str,
        functions: Functions,
        always_learns: bool,
        bound: Mapping[str, BoundNetwork],
        given: Any,
        number: Tensor,
        inputs: LossInputs,
    ) -> LossValue:
        """The sum of the `functions` that train the network `name`, on the batch `given`."""
        s = self._settings.model_copy(update=inputs.coefficients)
        sequences = self.sequences(given, bound[name].statistics)
        acting = next(x for x in bound.values() if x.network.spec.acting)
        batch = Batch(sequences, acting, inputs.noise_key, number)
        networks = {x: NetworkOnBatch(x, bound[x], sequences, learns=x == name) for x in bound}
        values, metrics, priorities = [], dict[str, Tensor](), None
        for own, reference in functions.items():
            function = references.load(reference, "agent")
            references.check_call(function, "agent", s, networks, batch)
            networks[name].was_trained = False
            loss = _reduced(function(s, networks, batch), sequences, self._priority_max_share)
            if not networks[name].was_trained:
                raise UsageError(
                    f"The agent's loss {own} is for the network {name}, but never calls its now() "
                    "or apply(), so cannot train it."
                )
            logged = {**loss.metrics, **({} if own in (name, "") else {f"{own}_loss": loss.value})}
            for metric in logged:
                if self._metric_owners.setdefault(metric, (self, own)) != (self, own):
                    raise UsageError(
                        f"The agent has a metric {metric}, but that name is taken. Rename it."
                    )
            if loss.priorities is not None:
                priorities, self._prioritizer = loss.priorities, self._prioritizer or own
                if self._prioritizer != own or not always_learns:
                    raise UsageError(
                        "Only one loss may give td_error, and its period must be 1, with no delay."
                    )
            values.append(loss.value)
            metrics |= logged
        return LossValue(sum(values[1:], values[0]), loss.steps, metrics, priorities)


def _reduced(result: Any, sequences: Sequences, priority_max_share: float) -> LossValue:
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
        return LossValue(ops.mean(losses), ops.sum(ops.ones_like(losses)), metrics)
    if td_error is not None:
        errors = _per_step("td_error", td_error, shape)
        priorities = sequence_priority(errors, valid, priority_max_share)
    steps = ops.sum(ops.cast(valid, "float32"))
    return LossValue(weighted_mean(losses, valid, weight), steps, metrics, priorities)


def _per_step(name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
    if not ops.is_tensor(values) or tuple(values.shape) != shape:
        given = tuple(values.shape) if ops.is_tensor(values) else type(values).__name__
        raise UsageError(f"The agent's {name} must give a value per step, {shape}, not {given}.")
    return ops.cast(values, "float32")


def weighted_mean(losses: Tensor, valid: Tensor, weight: Tensor) -> Tensor:
    """The mean over the valid steps of (batch, time), with a weight per sequence."""
    total = ops.sum(ops.where(valid, losses, 0.0) * ops.expand_dims(weight, 1))
    return total / ops.sum(ops.cast(valid, "float32"))


def sequence_priority(td_error: Tensor, valid: Tensor, max_share: float) -> Tensor:
    """A mix of the largest and the mean absolute error: (batch, time) -> (batch,)."""
    size = ops.where(valid, ops.abs(td_error), 0.0)
    mean = ops.sum(size, axis=1) / ops.sum(ops.cast(valid, "float32"), axis=1)
    return max_share * ops.max(size, axis=1) + (1 - max_share) * mean
