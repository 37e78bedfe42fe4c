"""The compiled train step: gradients of an agent's loss, then one optimizer step, many times over.

All trainable weights live in one flat vector. The optimizer then makes a handful of large
operations instead of many small ones, and the target network is just a second vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.models import backend, layout
from exarl_lite.models.keras_network import KerasNetwork, Named
from exarl_lite.models.spec import CUSTOM_KINDS
from exarl_lite.trajectory import Array, Tensor, Timesteps

_WIDEST_CORE_FOR_XLA = 255  # beyond it, TensorFlow's own matrix kernels are faster on a CPU


class Loss(NamedTuple):
    value: Tensor  # a scalar
    metrics: Mapping[str, Tensor]  # scalars
    priorities: Tensor | None = None  # (batch,)


class TargetRule(NamedTuple):
    interval: int  # in updates
    tau: float


class Passes:
    """The three ways in which a loss may run the network. Only `train` has `training` true."""

    def __init__(self, trainer: Trainer, parameters: Tensor, statistics: Tensor) -> None:
        self._network, self._parameters = trainer.network, parameters
        self._target = trainer.target
        self.statistics = _split(self._network.spec.statistics_layout(), statistics)
        self.training_matters = self._network.training_matters
        self.changes: list[tuple[keras.Variable, Tensor]] = []
        self.penalty: Tensor = 0.0

    def state(self, flat: Tensor) -> Named:
        return _split(self._network.blueprint.state, flat)

    def train(
        self, steps: Timesteps, state: Named, valid: Tensor | None = None
    ) -> tuple[Named, Named]:
        """The pass that is differentiated. Call it once per loss."""
        network = self._network
        with _scope(network.trainable, self._parameters, collect_losses=True) as scope:
            result = network(steps, state, self.statistics, training=True, valid=valid)
            self.penalty = network.penalty()
        values = ((variable, scope.get_current_value(variable)) for variable in network.changing)
        self.changes = [(variable, value) for variable, value in values if value is not None]
        return result

    def online(self, steps: Timesteps, state: Named) -> tuple[Named, Named]:
        """The network as actors run it, with no gradient."""
        state = {name: ops.stop_gradient(piece) for name, piece in state.items()}
        with _scope(self._network.trainable, ops.stop_gradient(self._parameters)):
            return self._network(steps, state, self.statistics, training=False)

    def target(self, steps: Timesteps, state: Named) -> tuple[Named, Named]:
        with _scope(self._network.trainable | self._network.moving, self._target):
            return self._network(steps, state, self.statistics, training=False)


class Trainer:
    def __init__(
        self,
        network: KerasNetwork,
        loss: Callable[[Passes, Any], Loss],
        optimizer: keras.Optimizer,
        max_grad_norm: float,
        target_rule: TargetRule | None = None,
    ) -> None:
        self.network = network
        self.updates = 0
        self._loss, self._optimizer = loss, optimizer
        self._max_grad_norm, self._target_rule = max_grad_norm, target_rule
        initial = [np.ravel(weight.numpy()) for weight in network.trainable.values()]
        self.parameters = keras.Variable(np.concatenate(initial), name="parameters")
        self.target = keras.Variable(self.weights(), trainable=False) if target_rule else None
        optimizer.build([self.parameters])
        self._metric_names: list[str] = []
        self._xla = _suits_xla(network)
        self._run_block = backend.compiled(self._block, xla=self._xla)

    def weights(self) -> Array:
        variables = (self.parameters, *self.network.moving.values())
        return np.concatenate([np.ravel(variable.numpy()) for variable in variables])

    def update(self, batches: Any, statistics: Array) -> tuple[dict[str, float], Array]:
        """One update per entry of axis 0 of `batches`, in one call.

        Returns the mean of each metric, and the priorities as (updates, batch).
        """
        rows = self._run_block(batches, statistics)
        self.updates += len(rows)
        count = len(self._metric_names)
        means = rows[:, :count].mean(axis=0).tolist()
        return dict(zip(self._metric_names, means, strict=True)), rows[:, count:]

    def compile_inference(self, function: Callable[[Passes, Any], Any]) -> Callable[..., Any]:
        """`function(passes, batch)` as a compiled call of (batch, statistics)."""

        def run(batch: Any, statistics: Tensor) -> Any:
            return function(Passes(self, self.parameters, statistics), batch)

        return backend.compiled(run, xla=self._xla)

    def _block(self, batches: Any, statistics: Tensor) -> Tensor:
        def step(_: Any, batch: Any) -> tuple[Any, Tensor]:
            gradient, loss, passes = self.gradient(batch, statistics)
            norm = self._apply(gradient, passes)
            metrics = {"loss": loss.value, "gradient_norm": norm, **loss.metrics}
            self._metric_names = list(metrics)
            row = ops.stack(list(metrics.values()))
            return (), row if loss.priorities is None else ops.concatenate([row, loss.priorities])

        return backend.scan(step, (), batches)[1]

    def gradient(self, batch: Any, statistics: Tensor) -> tuple[Tensor, Loss, Passes]:
        def objective(parameters: Tensor) -> tuple[Tensor, tuple[Loss, Passes]]:
            passes = Passes(self, parameters, statistics)
            loss = self._loss(passes, batch)
            return loss.value + passes.penalty, (loss, passes)

        _, extra, gradient = backend.value_and_gradient(
            objective, ops.convert_to_tensor(ops.copy(self.parameters))
        )
        return gradient, *extra

    def _apply(self, gradient: Tensor, passes: Passes) -> Tensor:
        norm = ops.sqrt(ops.sum(gradient * gradient))
        clipped = gradient * (self._max_grad_norm / ops.maximum(norm, self._max_grad_norm))
        self._optimizer.apply([clipped], [self.parameters])
        self._constrain()
        for variable, value in passes.changes:
            variable.assign(value)
        if self._target_rule is not None and self.target is not None:
            interval, tau = self._target_rule
            rate = ops.where(ops.equal(self._optimizer.iterations % interval, 0), tau, 0.0)
            moving = (ops.reshape(variable, (-1,)) for variable in self.network.moving.values())
            online = ops.concatenate([self.parameters, *moving])
            self.target.assign((1 - rate) * self.target + rate * online)
        return norm

    def _constrain(self) -> None:
        """The optimizer sees only the flat vector, so not the constraints on the user's weights."""
        variables = self.network.trainable
        if any(variable.constraint for variable in variables.values()):
            pieces = [
                ops.reshape((variables[name].constraint or ops.copy)(value), (-1,))
                for name, value in _values_of(variables, self.parameters).items()
            ]
            self.parameters.assign(ops.concatenate(pieces))


def _split(shapes: layout.Layout, flat: Tensor) -> Named:
    """(..., size) -> tensors of (..., *shape). One split, as its gradient is cheap."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1].tolist()
    pieces = ops.split(flat, ends, axis=-1) if ends else [flat] * len(shapes)
    return {
        name: ops.reshape(piece, (*flat.shape[:-1], *shape))
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def _values_of(variables: Mapping[str, keras.Variable], flat: Tensor) -> Named:
    return _split({name: tuple(variable.shape) for name, variable in variables.items()}, flat)


def _scope(variables: Mapping[str, keras.Variable], flat: Tensor, **options: bool) -> Any:
    """A scope in which `variables` take their values from `flat`."""
    values = _values_of(variables, flat)
    return keras.StatelessScope([(variables[name], values[name]) for name in variables], **options)


def _suits_xla(network: KerasNetwork) -> bool:
    """XLA wins on small models. It is slow at convolutions on a CPU, and may lack a user's op."""
    return not any(
        block.kind in ("conv", *CUSTOM_KINDS)
        or (block.kind in ("lstm", "gru") and block.options["units"] > _WIDEST_CORE_FOR_XLA)
        for block in network.spec.blocks()
    )
