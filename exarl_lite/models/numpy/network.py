"""The forward pass for actors and policies: one step at a time, never in training mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from exarl_lite import references
from exarl_lite.config.cores import CORES_BY_KIND
from exarl_lite.models import layout
from exarl_lite.models.centring import Centring
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.cores import Step, window_lstm
from exarl_lite.models.numpy.distributions import distribution_of
from exarl_lite.models.numpy.layers import LAYERS, Layer, Outputs, Weights, averaging, weights_of
from exarl_lite.models.numpy.slots import Slots
from exarl_lite.models.observation_vector import ObservationVector
from exarl_lite.models.preprocessing import Preprocessing
from exarl_lite.models.request import Q_BY_DISCOUNT, Q_VALUES, VALUE
from exarl_lite.models.spec import ACTING_DISCOUNT, CORE_GAIN, SLOTS, Blueprint, LayerSpec
from exarl_lite.trajectory import Array, Timesteps

_LAYERS = {**LAYERS, "window_lstm": window_lstm}


class NumpyNetwork:
    """`custom` runs the user's layers in Keras, each as a function of (weights, *inputs)."""

    def __init__(self, blueprint: Blueprint, custom: Mapping[str, Step]) -> None:
        spec = blueprint.spec
        self.blueprint = blueprint
        self.version = 0
        self.samples = False  # whether a saved policy samples its actions
        if spec.acting:
            self.distribution = distribution_of(spec)
            self.best_action = self.distribution.best
        self.state_size = layout.size(blueprint.state)
        self._weights = np.zeros(layout.size(blueprint.weights), np.float32)
        self._statistics = np.zeros(layout.size(spec.statistics_layout()), np.float32)
        self.statistics = layout.views(spec.statistics_layout(), self._statistics)
        self._named_weights = layout.views(blueprint.weights, self._weights)
        self._custom = custom
        self._mean = averaging(spec.head_shape("advantage")[-1]) if spec.dueling else None
        self._has_discounts = bool(spec.discounts)
        self._centring = Centring(spec)
        self._preprocessing = Preprocessing(spec, np, lambda x: x.astype(np.float32, copy=False))
        self._encoders = [self._chain(encoder.layers) for encoder in spec.encoders]
        self._custom_model = spec.custom_model and self._bind_custom(spec.custom_model)
        self._dense = self._chain(spec.dense)
        self._slots = spec.slots and Slots(self._weights_of(spec.slots), spec)
        self._slot_pieces = self._pieces_of(SLOTS)
        self._trunk = [None if x.kind == SLOTS else self._trunk_stage(x) for x in spec.trunk]
        self._heads = [(name, self._chain(layers)) for name, layers in spec.heads.items()]

    def load(self, snapshot: Snapshot) -> None:
        self.version = snapshot.version
        self._weights[:] = snapshot.weights
        self._statistics[:] = snapshot.statistics
        self._centring.load(self._statistics)

    def carried_over(self, state: Array, statistics: Array) -> Array:
        """A `state` from earlier `statistics`, for the current ones.

        A History core keeps the last scaled observation. A new mean would look like a change in it.
        """
        if (core := self.blueprint.spec.history) is None:
            return state
        old, new = (
            ObservationVector(self.blueprint.spec, x) for x in (statistics, self._statistics)
        )
        last = layout.views(self.blueprint.state, state := state.copy())[f"{core.name}_last"]
        last[...] = (last / old.scale + (old.mean - new.mean)) * new.scale
        return state

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, self.state_size), np.float32)

    def __call__(
        self, steps: Timesteps, state: Array, with_value: bool = True, action: Array | None = None
    ) -> tuple[Outputs, Array]:
        """`steps` is (batch, ...) and `state` (batch, state size). Neither is changed.

        `action` is for a network that takes one.
        """
        parts = steps.observation
        if self._centring.is_needed:
            parts = self._centring.observation(parts)
        inputs = self._preprocessing.observation(parts, self.statistics)
        if self._custom_model:
            (x,) = self._custom_model(*inputs)
        elif len(inputs) == 1:
            x = self._encoders[0](inputs[0])
        else:
            encoders = zip(self._encoders, inputs, strict=True)
            x = np.concatenate([encode(part) for encode, part in encoders], axis=1)
        x = self._dense(encoded := x)
        if previous := self._preprocessing.previous(steps, self.statistics):
            x = np.concatenate([x, *previous], axis=1)
        if self.state_size:
            state = state.copy()
            if np.count_nonzero(steps.episode_start):
                state[steps.episode_start] = 0
        for stage in self._trunk:
            if stage is not None:
                x = stage(x, state)
            elif self._slots:
                x, slots = self._slots.step(x, previous, self._slot_pieces(state))
        if action is not None:
            if self.state_size and not self.blueprint.spec.history:
                x = np.concatenate([CORE_GAIN * x, encoded], axis=1)
            x = np.concatenate([x, self._preprocessing.action(action)], axis=1)
        outputs = {name: head(x) for name, head in self._heads if with_value or name != VALUE}
        if self._slots and (name := self.blueprint.spec.scoring_head):
            outputs[name] += self._slots.scores(x, slots)
        if self._mean is not None:
            advantage = outputs.pop("advantage")
            outputs[Q_VALUES] = advantage + (outputs.pop("state_value") - advantage.dot(self._mean))
        if self._has_discounts:
            outputs[Q_BY_DISCOUNT] = every = outputs[Q_VALUES]
            outputs[Q_VALUES] = every[:, int(self.statistics[ACTING_DISCOUNT])]
        return outputs, state

    def _weights_of(self, layer: LayerSpec) -> Weights:
        return weights_of(layer.name, self._named_weights)

    def _bind_custom(self, layer: LayerSpec) -> Step:
        weights = self._weights_of(layer)
        in_order = [weights[name] for name in sorted(weights, key=int)]
        return lambda *inputs: self._custom[layer.name](in_order, *inputs)

    def _chain(self, layers: Sequence[LayerSpec]) -> Layer:
        bound = [_LAYERS[layer.kind](self._weights_of(layer), layer.options) for layer in layers]
        if len(bound) == 1:
            return bound[0]

        def apply(x: Array) -> Array:
            for function in bound:
                x = function(x)
            return x

        return apply

    def _pieces_of(self, layer: str) -> Callable[[Array], list[Array]]:
        """Return a function of the whole state, which gives views of the layer's own pieces."""
        own = [
            (np.s_[:, span], shape)
            for name, span, shape in layout.spans(self.blueprint.state)
            if name.startswith(f"{layer}_")
        ]
        return lambda state: [
            state[index] if len(shape) == 1 else state[index].reshape(-1, *shape)
            for index, shape in own
        ]

    def _trunk_stage(self, layer: LayerSpec) -> Callable[[Array, Array], Array]:
        """Return a function of the features and the state, which updates the state in place."""
        if layer.kind not in CORES_BY_KIND:
            function = self._chain([layer])
            return lambda x, _: function(x)
        if builder := CORES_BY_KIND[layer.kind].numpy:
            weights = self._weights_of(layer) or self.statistics
            core = references.load(builder, "model_type")(weights, layer.options)
        else:
            core = self._bind_custom(layer)
        pieces_of = self._pieces_of(layer.name)

        def apply(x: Array, state: Array) -> Array:
            pieces = pieces_of(state)
            x, *updated = core(x, *pieces)
            for position, piece in enumerate(pieces):
                piece[...] = updated[position]
            return x

        return apply
