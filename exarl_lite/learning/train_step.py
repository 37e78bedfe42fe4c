"""The compiled train step: gradients of an agent's loss, their mean over learners, one Adam step.

The step is a pure function of a few flat vectors. So the optimizer makes a handful of large
operations instead of many small ones, both backends run it alike, and it is simple to store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.learning.adam import Adam
from exarl_lite.learning.passes import Passes, Weights, constrained, joined
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.spec import CUSTOM_KINDS
from exarl_lite.trajectory import Array, Tensor

_WIDEST_CORE_FOR_XLA = 255  # beyond it, TensorFlow's own matrix kernels are faster on a CPU


class Loss(NamedTuple):
    value: Tensor  # a scalar: a mean over steps
    steps: Tensor  # how many, as a float, which is this batch's weight among the learners'
    metrics: Mapping[str, Tensor]  # scalars
    priorities: Tensor | None = None  # (batch,)


class TargetRule(NamedTuple):
    interval: int  # in updates
    tau: float


class TrainState(NamedTuple):
    weights: Weights
    gradient_mean: Tensor
    gradient_mean_square: Tensor
    updates: Tensor


class Trainer:
    def __init__(
        self,
        network: KerasNetwork,
        loss: Callable[[Passes, Any], Loss],
        adam: Adam,
        target_rule: TargetRule | None,
        replicas: Replicas,
        xla: bool | None = None,
    ) -> None:
        self.network = network
        self._loss, self._adam, self._target_rule = loss, adam, target_rule
        self._replicas = replicas
        self._metric_names: list[str] = []
        self._xla = _suits_xla(network) if xla is None else xla
        if not self._xla:
            network.fuse_lstms()
        self._run_updates = backend.compiled(self._updates, xla=self._xla)
        self._run_gradient = backend.compiled(self._weighted_gradient, xla=self._xla)
        self._run_apply = backend.compiled(self._apply_total, xla=self._xla)
        self._parameter_count = _flat(network.trainable.values()).size
        self.start_from(_flat((network.trainable | network.moving).values()))

    def start_from(self, weights: Array) -> None:
        zeros = np.zeros(self._parameter_count, np.float32)
        self.set_state(
            {
                "weights": weights,
                "target": weights if self._target_rule else zeros[:0],
                "gradient_mean": zeros,
                "gradient_mean_square": zeros,
                "updates": np.array(0),
            }
        )

    def get_state(self) -> dict[str, Array]:
        """All but dropout's seeds, whose type differs between the backends."""
        return {
            "weights": self.weights,
            "target": backend.to_numpy(self.state.weights.target),
            "gradient_mean": backend.to_numpy(self.state.gradient_mean),
            "gradient_mean_square": backend.to_numpy(self.state.gradient_mean_square),
            "updates": np.array(self.updates),
        }

    def set_state(self, stored: Mapping[str, Array]) -> None:
        def tensor(array: Array, dtype: type = np.float32) -> Tensor:
            return ops.convert_to_tensor(np.array(array, dtype))

        self.updates = int(stored["updates"])
        self.weights = np.array(stored["weights"], np.float32)  # parameters, then moving statistics
        parameters, moving = map(tensor, np.split(self.weights, [self._parameter_count]))
        seeds = [ops.convert_to_tensor(variable.numpy()) for variable in self.network.seeds]
        self.state = TrainState(
            Weights(parameters, moving, tensor(stored["target"]), seeds),
            tensor(stored["gradient_mean"]),
            tensor(stored["gradient_mean_square"]),
            tensor(stored["updates"], np.int32),
        )

    def update(self, batches: Any, count: int, statistics: Array) -> tuple[dict[str, float], Array]:
        """`count` updates, one per entry of axis 0 of `batches`.

        Among several learners, one with nothing to learn from passes None.
        Returns the mean of each metric, and the priorities as (updates, batch).
        """
        if self._replicas.size == 1:
            self.state, rows = self._run_updates(self.state, batches, statistics)
            rows = backend.to_numpy(rows)
        else:
            rows = np.array([self._update_together(batches, i, statistics) for i in range(count)])
        self.updates += count
        self.weights = backend.to_numpy(self.state.weights.parameters)
        if self.network.moving:
            moving = backend.to_numpy(self.state.weights.moving)
            self.weights = np.concatenate([self.weights, moving])
        names = ["loss", "gradient_norm", *(self._metric_names if batches is not None else ())]
        means = (rows[:, : len(names)].sum(axis=0) / count).tolist()
        return dict(zip(names, means, strict=True)), rows[:, len(names) :]

    def compile_inference(self, function: Callable[[Passes, Any], Any]) -> Callable[..., Any]:
        """`function(passes, batch)`, which gives some tensors, as a call of (batch, statistics)."""

        def run(weights: Weights, batch: Any, statistics: Tensor) -> Any:
            return function(Passes(self.network, weights, statistics), batch)

        call = backend.compiled(run, xla=self._xla)
        return lambda *inputs: [backend.to_numpy(x) for x in call(self.state.weights, *inputs)]

    def gradient(
        self, weights: Weights, batch: Any, statistics: Tensor
    ) -> tuple[Tensor, Loss, Weights]:
        """Also gives `weights` with the statistics and seeds that the training pass has moved."""

        def objective(parameters: Tensor) -> tuple[Tensor, Any]:
            passes = Passes(self.network, weights._replace(parameters=parameters), statistics)
            loss = self._loss(passes, batch)
            return loss.value + passes.penalty, (loss, passes.moving, passes.seeds)

        (loss, moving, seeds), gradient = backend.value_and_gradient(objective, weights.parameters)
        return gradient, loss, weights._replace(moving=moving, seeds=seeds)

    def _apply(self, state: TrainState, gradient: Tensor) -> tuple[TrainState, Tensor]:
        weights, updates = state.weights, state.updates + 1
        change, mean, mean_square, norm = self._adam.step(
            gradient, state.gradient_mean, state.gradient_mean_square, updates
        )
        weights = weights._replace(
            parameters=constrained(self.network, weights.parameters + change)
        )
        if self._target_rule is not None:
            interval, tau = self._target_rule
            rate = ops.where(ops.equal(updates % interval, 0), tau, 0.0)
            online = joined([weights.parameters, weights.moving])
            weights = weights._replace(target=(1 - rate) * weights.target + rate * online)
        return TrainState(weights, mean, mean_square, updates), norm

    def _details(self, loss: Loss) -> Tensor:
        self._metric_names = list(loss.metrics)
        priorities = [] if loss.priorities is None else [loss.priorities]
        return joined([*loss.metrics.values(), *priorities])

    def _updates(self, state: TrainState, batches: Any, statistics: Tensor) -> tuple[Any, Tensor]:
        """With one learner there is nothing to reduce, so many updates are one call."""

        def step(state: TrainState, batch: Any) -> tuple[TrainState, Tensor]:
            gradient, loss, weights = self.gradient(state.weights, batch, statistics)
            state, norm = self._apply(state._replace(weights=weights), gradient)
            return state, joined([loss.value, norm, self._details(loss)])

        if keras.tree.flatten(batches)[0].shape[0] > 1:
            return backend.scan(step, state, batches)
        state, row = step(state, keras.tree.map_structure(lambda x: x[0], batches))
        return state, ops.expand_dims(row, 0)

    def _update_together(self, batches: Any, index: int, statistics: Array) -> Array:
        if batches is None:
            own, details = np.zeros(self.weights.size + 2, np.float32), np.zeros(0)
        else:
            batch = keras.tree.map_structure(lambda array: array[index], batches)
            own, details, seeds = self._run_gradient(self.state.weights, batch, statistics)
            own, details = backend.to_numpy(own), backend.to_numpy(details)
            self.state = self.state._replace(weights=self.state.weights._replace(seeds=seeds))
        self.state, figures = self._run_apply(self.state, self._replicas.total(own))
        return np.concatenate([backend.to_numpy(figures), details])

    def _weighted_gradient(self, weights: Weights, batch: Any, statistics: Tensor) -> Any:
        """All that the learners average, in one vector that ends with its weight."""
        gradient, loss, weights = self.gradient(weights, batch, statistics)
        own = joined([gradient, weights.moving, loss.value, ops.ones(1)]) * loss.steps
        return own, self._details(loss), weights.seeds

    def _apply_total(self, state: TrainState, total: Tensor) -> tuple[TrainState, Tensor]:
        mean, count = total[:-1] / total[-1], self._parameter_count
        weights = state.weights._replace(moving=mean[count:-1])
        state, norm = self._apply(state._replace(weights=weights), mean[:count])
        return state, joined([mean[-1], norm])


def _flat(variables: Iterable[keras.Variable]) -> Array:
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables], dtype=np.float32)


def _suits_xla(network: KerasNetwork) -> bool:
    """XLA wins on small models. It is slow at convolutions on a CPU, and may lack a user's op."""
    layers = list(network.spec.layers())
    if any(layer.kind in CUSTOM_KINDS for layer in layers):
        return False
    return backend.gpu_name() is not None or not any(
        layer.kind == "conv"
        or (layer.kind in ("lstm", "gru") and layer.options["units"] > _WIDEST_CORE_FOR_XLA)
        for layer in layers
    )
