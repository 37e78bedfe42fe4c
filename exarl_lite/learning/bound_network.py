"""Runs a network in the ways that a loss needs, on weights that are given as flat vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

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


# "train" is differentiated, and alone has `training` true. "online" is the network as actors run
# it, and "target" its target copy. Neither of those gives its weights a gradient.
Mode = Literal["train", "online", "target"]


class BoundNetwork:
    """A network with values for its variables. A training pass updates `moving` and `seeds`."""

    def __init__(self, network: KerasNetwork, weights: Weights, statistics: Named) -> None:
        self.network, self._weights, self.statistics = network, weights, statistics
        self.moving, self.seeds = weights.moving, weights.seeds
        self._penalties: dict[str, Tensor] = {}
        self._kept: dict[Mode, list[tuple[keras.Variable, Tensor]]] = {}

    @property
    def penalty(self) -> Tensor:
        """What its training passes add to a loss."""
        return sum(self._penalties.values(), 0.0)

    @property
    def has_target(self) -> bool:
        return bool(self._weights.target.shape[0])

    def state(self, flat: Tensor) -> Named:
        """Split a flat state into its pieces. An empty one gives None, which stands for zero."""
        shapes = self.network.blueprint.state
        return split(shapes, flat) if flat.shape[-1] else dict.fromkeys(shapes)

    def run(
        self,
        mode: Mode,
        steps: Timesteps,
        state: Named,
        valid: Tensor | None = None,
        *,
        scaled: bool = False,
    ) -> tuple[Named, Named]:
        """`scaled` steps are a loss's own, so a gradient flows back to their `state` too."""
        training = mode == "train"
        if not (training or scaled):
            state = {name: x if x is None else ops.stop_gradient(x) for name, x in state.items()}
        with self._scope(mode):
            result = self.network(
                steps, state, self.statistics, training=training, valid=valid, scaled=scaled
            )
            if training:
                self._penalties["layers"] = self.network.penalty()
            if training and not scaled:  # a loss's own pass may be inside a loop
                self._penalties["attention"] = self.network.attention_penalty()
        return result

    def scaled_observation(self, steps: Timesteps) -> list[Tensor]:
        """Each part as the network's first layer gets it, with one row per step."""
        rows = [ops.reshape(x, (-1, *x.shape[2:])) for x in steps.observation]
        return self.network.preprocessing.observation(rows, self.statistics)

    def on_action(
        self, mode: Mode, features: Tensor, action: Tensor, valid: Tensor | None = None
    ) -> Named:
        with self._scope(mode):
            return self.network.on_action(features, action, training=mode == "train", valid=valid)

    def parameters(self, mode: Mode) -> Named:
        """By name. Later passes reuse them, so a loop need not split the vector in each step."""
        self._kept[mode] = self._parameters(mode)
        return {x: y for x, (_, y) in zip(self.network.trainable, self._kept[mode], strict=True)}

    def _parameters(self, mode: Mode) -> list[tuple[keras.Variable, Tensor]]:
        flat = self._weights.parameters
        return self._kept.get(mode) or _paired(
            self.network.trainable, flat if mode == "train" else ops.stop_gradient(flat)
        )

    @contextmanager
    def _scope(self, mode: Mode) -> Iterator[None]:
        network, weights = self.network, self._weights
        if mode == "target":
            values = _paired(network.trainable | network.moving, weights.target)
        else:
            moving = self.moving if mode == "train" else weights.moving
            values = self._parameters(mode) + _paired(network.moving, moving)
        values += zip(network.seeds, self.seeds, strict=True)
        with keras.StatelessScope(values, collect_losses=mode == "train") as scope:
            yield
        if mode == "train":
            if network.moving:
                self.moving = joined([scope.get_current_value(v) for v in network.moving.values()])
            self.seeds = [scope.get_current_value(variable) for variable in network.seeds]


def constrained(network: KerasNetwork, parameters: Tensor) -> Tensor:
    """Apply the constraints on the user's weights, which the optimizer does not know of."""
    if not any(variable.constraint for variable in network.trainable.values()):
        return parameters
    pairs = _paired(network.trainable, parameters)
    return joined([(variable.constraint or ops.copy)(value) for variable, value in pairs])


def joined(pieces: Sequence[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(piece, (-1,)) for piece in pieces])


def split(shapes: layout.Layout, flat: Tensor) -> Named:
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
    values = split({name: tuple(variable.shape) for name, variable in variables.items()}, flat)
    return [(variables[name], values[name]) for name in variables]
