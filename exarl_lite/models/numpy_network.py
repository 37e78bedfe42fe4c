"""The forward pass for actors and policies: one step at a time, never in training mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy_layers import CORES, LAYERS, Core, Layer
from exarl_lite.models.preprocessing import Preprocessing
from exarl_lite.models.spec import CORE_KINDS, Block, Blueprint
from exarl_lite.trajectory import Array, Timesteps

Outputs = dict[str, Array]  # by head


class CustomBlock(Protocol):
    """A block of the user's, which only Keras can run."""

    def __call__(self, weights: Sequence[Array], *inputs: Array) -> tuple[Array, ...]: ...


class NumpyNetwork:
    def __init__(self, blueprint: Blueprint, custom: Mapping[str, CustomBlock]) -> None:
        spec = blueprint.spec
        self.blueprint = blueprint
        self.version = 0
        self.state_size = layout.size(blueprint.state)
        self._weights = np.zeros(layout.size(blueprint.weights), np.float32)
        self._statistics = np.zeros(layout.size(spec.statistics_layout()), np.float32)
        self.statistics = layout.views(spec.statistics_layout(), self._statistics)
        self._named_weights = layout.views(blueprint.weights, self._weights)
        self._custom = custom
        self._preprocessing = Preprocessing(spec, np, lambda x: x.astype(np.float32, copy=False))
        self._encoders = [self._chain(encoder.blocks) for encoder in spec.encoders]
        self._custom_model = spec.custom_model and self._bind_custom(spec.custom_model)
        self._dense = self._chain(spec.dense)
        self._trunk = [self._trunk_stage(block) for block in spec.trunk]
        self._heads = {name: self._chain(blocks) for name, blocks in spec.heads.items()}

    def load(self, snapshot: Snapshot) -> None:
        self.version = snapshot.version
        self._weights[:] = snapshot.weights
        self._statistics[:] = snapshot.statistics

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, self.state_size), np.float32)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        """`steps` is (batch, ...) and `state` (batch, state size). Neither is changed."""
        inputs = self._preprocessing.observation(steps.observation, self.statistics)
        if self._custom_model:
            (x,) = self._custom_model(*inputs)
        else:
            x = _join([encode(part) for encode, part in zip(self._encoders, inputs, strict=True)])
        x = _join([self._dense(x), *self._preprocessing.previous(steps, self.statistics)])
        if self.state_size:
            state = np.where(steps.episode_start[:, None], np.float32(0), state)
        for stage in self._trunk:
            x = stage(x, state)
        outputs = {name: head(x) for name, head in self._heads.items()}
        if "advantage" in outputs:
            advantage = outputs.pop("advantage")
            mean = advantage.sum(axis=1, keepdims=True) / advantage.shape[1]
            outputs["q_values"] = outputs.pop("state_value") + advantage - mean
        return outputs, state

    def _weights_of(self, block: Block) -> dict[str, Array]:
        prefix = f"{block.name}/"
        named = self._named_weights.items()
        return {
            name.removeprefix(prefix): array for name, array in named if name.startswith(prefix)
        }

    def _bind_custom(self, block: Block) -> Core:
        weights = self._weights_of(block)
        in_order = [weights[name] for name in sorted(weights, key=int)]
        return lambda *inputs: self._custom[block.name](in_order, *inputs)

    def _chain(self, blocks: Sequence[Block]) -> Layer:
        layers = [LAYERS[block.kind](self._weights_of(block), block.options) for block in blocks]

        def apply(x: Array) -> Array:
            for layer in layers:
                x = layer(x)
            return x

        return apply

    def _trunk_stage(self, block: Block) -> Callable[[Array, Array], Array]:
        """A function of the features and the flat state, whose share of it is updated in place."""
        if block.kind not in CORE_KINDS:
            layer = self._chain([block])
            return lambda x, _: layer(x)
        if block.kind in CORES:
            core = CORES[block.kind](self._weights_of(block), block.options)
        else:
            core = self._bind_custom(block)
        own = [
            (span, shape)
            for name, span, shape in layout.spans(self.blueprint.state)
            if name.startswith(f"{block.name}_")
        ]

        def apply(x: Array, state: Array) -> Array:
            x, *pieces = core(x, *(state[:, span].reshape(-1, *shape) for span, shape in own))
            for (span, _), piece in zip(own, pieces, strict=True):
                state[:, span] = piece.reshape(len(x), -1)
            return x

        return apply


def _join(features: list[Array]) -> Array:
    return features[0] if len(features) == 1 else np.concatenate(features, axis=1)
