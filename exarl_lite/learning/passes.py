"""The ways in which a loss may run the network, on weights that are given as flat vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.models import layout
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.trajectory import Tensor, Timesteps


class Weights(NamedTuple):
    """The network's variables as values."""

    parameters: Tensor  # all that is trained, flat
    moving: Tensor  # batch norm's statistics, flat
    target: Tensor  # the target network's parameters and moving statistics; empty without one
    seeds: Sequence[Tensor]  # of dropout, and whatever else a training pass counts


class Passes:
    """Only `train` has `training` true. Afterwards `moving` and `seeds` are as it left them."""

    def __init__(self, network: KerasNetwork, weights: Weights, statistics: Tensor) -> None:
        self._network, self._weights = network, weights
        self.statistics = _split(network.spec.statistics_layout(), statistics)
        self.training_matters = network.training_matters
        self.moving, self.seeds = weights.moving, weights.seeds
        self.penalty: Tensor = 0.0

    def state(self, flat: Tensor) -> Named:
        return _split(self._network.blueprint.state, flat)

    def train(
        self, steps: Timesteps, state: Named, valid: Tensor | None = None
    ) -> tuple[Named, Named]:
        """The pass that is differentiated. Call it once per loss."""
        network, weights = self._network, self._weights
        values = _paired(network.trainable, weights.parameters)
        values += _paired(network.moving, weights.moving)
        with self._scope(values, collect_losses=True) as scope:
            result = network(steps, state, self.statistics, training=True, valid=valid)
            self.penalty = network.penalty()
        if network.moving:
            self.moving = joined([scope.get_current_value(v) for v in network.moving.values()])
        self.seeds = [scope.get_current_value(variable) for variable in network.seeds]
        return result

    def online(self, steps: Timesteps, state: Named) -> tuple[Named, Named]:
        """The network as actors run it, with no gradient."""
        network, weights = self._network, self._weights
        state = {name: ops.stop_gradient(piece) for name, piece in state.items()}
        values = _paired(network.trainable, ops.stop_gradient(weights.parameters))
        with self._scope(values + _paired(network.moving, weights.moving)):
            return network(steps, state, self.statistics, training=False)

    def target(self, steps: Timesteps, state: Named) -> tuple[Named, Named]:
        network = self._network
        with self._scope(_paired(network.trainable | network.moving, self._weights.target)):
            return network(steps, state, self.statistics, training=False)

    def _scope(self, values: list[tuple[keras.Variable, Tensor]], **options: bool) -> Any:
        seeds = zip(self._network.seeds, self._weights.seeds, strict=True)
        return keras.StatelessScope([*values, *seeds], **options)


def constrained(network: KerasNetwork, parameters: Tensor) -> Tensor:
    """The optimizer sees only the flat vector, so not the constraints on the user's weights."""
    if not any(variable.constraint for variable in network.trainable.values()):
        return parameters
    pairs = _paired(network.trainable, parameters)
    return joined([(variable.constraint or ops.copy)(value) for variable, value in pairs])


def joined(pieces: Sequence[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(piece, (-1,)) for piece in pieces])


def _split(shapes: layout.Layout, flat: Tensor) -> Named:
    """(..., size) -> tensors of (..., *shape). One split, as its gradient is cheap."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1].tolist()
    pieces = ops.split(flat, ends, axis=-1) if ends else [flat] * len(shapes)
    return {
        name: ops.reshape(piece, (*flat.shape[:-1], *shape))
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def _paired(
    variables: Mapping[str, keras.Variable], flat: Tensor
) -> list[tuple[keras.Variable, Tensor]]:
    values = _split({name: tuple(variable.shape) for name, variable in variables.items()}, flat)
    return [(variables[name], values[name]) for name in variables]
