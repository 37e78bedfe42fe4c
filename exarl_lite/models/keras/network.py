"""A spec as Keras layers, called on (batch, time, ...) with explicit state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from exarl_lite import references
from exarl_lite.config.cores import CORES_BY_KIND
from exarl_lite.envs.actions import Actions
from exarl_lite.errors import UsageError
from exarl_lite.models.keras import custom_layers
from exarl_lite.models.keras.cores import AttentionCore, CellCore, Core, HistoryCore
from exarl_lite.models.keras.layers import Joint, as_float32, keras_layer
from exarl_lite.models.keras.slots import Scores, Slots
from exarl_lite.models.keras.summary import summary_rows
from exarl_lite.models.preprocessing import Preprocessing
from exarl_lite.models.request import Q_VALUES
from exarl_lite.models.spec import (
    CHANGE_SIZE,
    CORE_GAIN,
    CUSTOM_KINDS,
    SLOTS,
    Blueprint,
    LayerSpec,
    ModelSpec,
)
from exarl_lite.references import Reference
from exarl_lite.seeding import global_generators_seeded
from exarl_lite.trajectory import Tensor, Timesteps

Named = dict[str, Tensor]
FEATURES = "_features"  # the one output of a network that takes an action, for `on_action`
_NARROW_ATTENTION_COST = 0.01


class KerasNetwork:
    """Layers work on rows, one per step; only the cores see batch and time apart.

    A custom layer is taken from `ready` if it is there. Otherwise the user's code builds it:
    `custom_model` with `custom_model_config`, and `custom_core`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        custom_model: Reference | None = None,
        custom_model_config: Mapping[str, Any] | None = None,
        custom_core: Reference | None = None,
        ready: Mapping[str, keras.Model] | None = None,
        mixed_precision: bool = False,
    ) -> None:
        self.spec = spec
        # bfloat16 has the range of float32, so the loss needs no scaling. Heads stay exact.
        self._dtype = "mixed_bfloat16" if mixed_precision else "float32"
        heads = {layer.name for layers in spec.heads.values() for layer in layers}
        self.preprocessing = Preprocessing(spec, ops, lambda x: ops.cast(x, "float32"))
        self.custom: dict[str, keras.Model] = dict(ready or {})
        self._custom_core = custom_core
        self._cores: dict[str, Core | Slots] = {}
        with global_generators_seeded(spec.seed):
            keras.utils.set_random_seed(spec.seed)
            if spec.custom_model is not None and "custom_model" not in self.custom:
                assert custom_model is not None
                self.custom["custom_model"] = custom_layers.build_encoder(
                    custom_model, custom_model_config or {}, spec
                )
            self._layers = {
                layer.name: keras_layer(layer, "float32" if layer.name in heads else self._dtype)
                for layer in spec.layers()
                if layer.kind not in (*CORES_BY_KIND, *CUSTOM_KINDS, SLOTS)
            }
            self._trace_one_step()

        layers = self._named_layers()
        weights = {
            f"{prefix}/{index if prefix in self.custom else weight.name}": weight
            for prefix, layer in layers.items()
            for index, weight in enumerate(custom_layers.float_weights(layer))
        }
        self.trainable = {name: weight for name, weight in weights.items() if weight.trainable}
        self.moving = {name: weight for name, weight in weights.items() if not weight.trainable}
        # What else a pass in training mode may change, such as dropout's seeds.
        changing = {id(v): v for layer in layers.values() for v in layer.non_trainable_variables}
        self.seeds = [v for v in changing.values() if not any(v is w for w in weights.values())]
        self.blueprint = Blueprint(
            spec,
            {name: tuple(weight.shape) for name, weight in (self.trainable | self.moving).items()},
            {name: shape for core in self._cores.values() for name, shape in core.state.items()},
            tuple(row for name, layer in layers.items() for row in summary_rows(name, layer)),
            {name: custom_layers.probe(model) for name, model in self.custom.items()},
        )

    def check_same_as(self, original: Blueprint) -> None:
        built, expected = self.blueprint.weights, original.weights
        for name in sorted(built.keys() | expected.keys()):
            if built.get(name) != expected.get(name):
                raise UsageError(
                    f"The model differs from the one that is trained: expected {name} of "
                    f"{expected.get(name)}, but was given {built.get(name)}. Has its code changed?"
                )
        for name, outputs in self.blueprint.probes.items():
            if not np.allclose(outputs, original.probes[name], rtol=0.01, atol=0.001):
                raise UsageError(
                    f"{name} gives other outputs than the one that is trained, from the same "
                    "weights. Either its code has changed, or it draws constants from a random "
                    "generator of its own: seed that, or keep them in add_weight."
                )

    @property
    def trainable_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.trainable.items()}

    @property
    def training_matters(self) -> bool:
        kinds = ("batch_norm", "dropout", *CUSTOM_KINDS)
        return any(layer.kind in kinds for layer in self.spec.layers())

    def __call__(
        self,
        steps: Timesteps,
        state: Named,
        statistics: Named,
        *,
        training: bool,
        valid: Tensor | None = None,
        scaled: bool = False,  # the observation has been preprocessed already
    ) -> tuple[Named, Named]:
        """Each head's output, (batch, time, ...), and the next state.

        `valid` is (batch, time), false for padding, which batch norm then ignores.
        """
        time = steps.episode_start.shape[1]
        rows = steps.map(lambda x: ops.reshape(x, (x.shape[0] * time, *x.shape[2:])))
        parts = rows.observation
        outputs, state = self.on_rows(
            parts if scaled else self.preprocessing.observation(parts, statistics),
            self.preprocessing.previous(rows, statistics),
            1 - ops.cast(steps.episode_start, "float32"),
            state,
            statistics,
            training=training,
            valid=None if valid is None else ops.reshape(valid, (-1,)),
        )
        return _with_time_axis(outputs, time), state

    def on_action(
        self, features: Tensor, action: Tensor, *, training: bool, valid: Tensor | None = None
    ) -> Named:
        """The heads of a network that takes an action. Both inputs are (batch, time, ...)."""
        x, action = (ops.reshape(x, (-1, x.shape[-1])) for x in (features, action))
        x = _join([x, self.preprocessing.action(action)])
        valid = None if valid is None else ops.reshape(valid, (-1,))
        return _with_time_axis(self._heads(x, training, valid), features.shape[1])

    def on_rows(
        self,
        observation: Sequence[Tensor],
        previous: Sequence[Tensor],
        running: Tensor,
        state: Named,
        statistics: Named,
        *,
        training: bool,
        valid: Tensor | None = None,
    ) -> tuple[Named, Named]:
        """The pipeline, on preprocessed (batch * time, ...). `running` is (batch, time)."""
        if self.spec.custom_model is not None:
            features = keras.tree.flatten(
                self.custom["custom_model"](list(observation), training=training)
            )
        else:
            encoders = zip(self.spec.encoders, observation, strict=True)
            features = [self._chain(x.layers, part, training, valid) for x, part in encoders]
        x = _join([self._chain(self.spec.dense, _join(features), training, valid), *previous])
        next_state: Named = {}
        scores: Scores | None = None
        for layer in self.spec.trunk:
            if layer.kind in CORES_BY_KIND:
                x, pieces = self._run_core(layer, x, running, state, statistics, training)
                next_state |= pieces
            elif layer.kind == SLOTS:
                slots, before = self._core_and_state(layer, x.shape[1], state)
                x, scores, after = slots(x, previous, running, before)
                next_state |= zip(slots.state, after, strict=True)
            else:
                x = self._chain([layer], x, training, valid)
        if not self.spec.takes_action:
            return self._heads(x, training, valid, scores), next_state
        if next_state and not self.spec.history:
            x = _join([CORE_GAIN * x, *features])
        return {FEATURES: x}, next_state

    def _chain(
        self, layers: Sequence[LayerSpec], x: Tensor, training: bool, valid: Tensor | None
    ) -> Tensor:
        for layer in layers:
            if layer.kind == "batch_norm":
                x = self._layers[layer.name](x, training=training, mask=valid)
                x = x if valid is None else x + 0  # a new tensor, to which Keras attaches no mask
            else:
                x = as_float32(self._layers[layer.name](x, training=training))
        return x

    def _heads(
        self, x: Tensor, training: bool, valid: Tensor | None, scores: Scores | None = None
    ) -> Named:
        heads = self.spec.heads.items()
        outputs = {name: self._chain(layers, x, training, valid) for name, layers in heads}
        if scores is not None and (name := self.spec.scoring_head):
            outputs[name] += scores(x)
        if self.spec.dueling:
            advantage = outputs.pop("advantage")
            mean = ops.mean(advantage, axis=-1, keepdims=True)
            outputs[Q_VALUES] = outputs.pop("state_value") + advantage - mean
        return outputs

    def fuse_lstms(self) -> None:
        """See `fused_lstm`. Long sequences always use it, as they gain even under XLA on a CPU."""
        for core in self._cores.values():
            if isinstance(core, CellCore):
                core.fused = core.can_fuse

    def use_plain_layers(self) -> None:
        """For an export, which must load without this package. Later weights have no effect."""
        self._layers |= {x: y.as_dense() for x, y in self._layers.items() if isinstance(y, Joint)}

    def penalty(self) -> Tensor:
        """What the regularisers and `add_loss` calls of the user's layers ask to be minimised."""
        return sum(ops.sum(loss) for model in self.custom.values() for loss in model.losses)

    def attention_penalty(self) -> Tensor:
        """Of the latest pass, for a network that takes an action and remembers by attention alone.

        It may need a past step only in combination with the action, which it learns late. By then
        its attention could have saturated on other steps, and would never find that one.
        """
        attending = [core for core in self._cores.values() if isinstance(core, AttentionCore)]
        if not self.spec.takes_action or len(attending) < len(self._cores):
            return 0.0
        return _NARROW_ATTENTION_COST * sum(core.narrowness() for core in attending)

    def _run_core(
        self,
        layer: LayerSpec,
        x: Tensor,
        running: Tensor,
        state: Named,
        statistics: Named,
        training: bool,
    ) -> tuple[Tensor, Named]:
        core, before = self._core_and_state(layer, x.shape[1], state)
        if isinstance(core, HistoryCore):
            core.change_size = statistics[CHANGE_SIZE]
        sequences = ops.reshape(x, (-1, running.shape[1], x.shape[1]))
        x, pieces = core(sequences, running, before, training=training)
        return ops.reshape(x, (-1, x.shape[2])), dict(zip(core.state, pieces, strict=True))

    def _core_and_state(
        self, layer: LayerSpec, width: int, state: Named
    ) -> tuple[Any, list[Tensor]]:
        if layer.name not in self._cores:  # the first trace: only now is the input's width known
            self._cores[layer.name] = core = self._make_core(layer, width)
            state = {name: keras.Input(shape) for name, shape in core.state.items()}
        core = self._cores[layer.name]
        return core, [state[name] for name in core.state]

    def _make_core(self, layer: LayerSpec, width: int) -> Core | Slots:
        if layer.kind == SLOTS:
            return Slots(self.spec, width)
        if layer == self.spec.history:
            return HistoryCore(layer, width)
        if builder := CORES_BY_KIND[layer.kind].keras:
            return references.load(builder, "model_type")(layer, self._dtype)
        if layer.name not in self.custom:
            assert self._custom_core is not None
            self.custom[layer.name] = custom_layers.build_cell(
                self._custom_core, layer.options["units"], width, layer.name
            )
        cell = self.custom[layer.name]
        sizes = {f"state_{i}": piece.shape[1] for i, piece in enumerate(cell.inputs[1:])}
        return CellCore(layer.name, cell, sizes)

    def _trace_one_step(self) -> None:
        """Build every layer, by a call on symbols."""
        statistics = {
            name: ops.zeros(shape) for name, shape in self.spec.statistics_layout().items()
        }
        parts = [
            keras.Input(part.shape, dtype="float32" if part.precise else part.dtype)
            for part in self.spec.env.parts
        ]
        widths = [Actions(self.spec.env.actions).width] * self.spec.use_prev_action
        widths += [1] * self.spec.use_prev_reward
        previous = [keras.Input((width,)) for width in widths]
        observation = self.preprocessing.observation(parts, statistics)
        outputs, _ = self.on_rows(
            observation, previous, keras.Input((1,)), {}, statistics, training=False
        )
        if self.spec.takes_action:
            action = keras.Input((Actions(self.spec.env.actions).width,))
            self._heads(_join([outputs[FEATURES], action]), False, None)

    def _named_layers(self) -> dict[str, keras.Layer]:
        named: dict[str, keras.Layer] = {}
        for layer in self.spec.layers():
            if layer.name in self._cores:
                named |= self._cores[layer.name].layers
            else:
                named[layer.name] = (self._layers | self.custom)[layer.name]
        return named


def _with_time_axis(outputs: Named, time: int) -> Named:
    return {name: ops.reshape(x, (-1, time, *x.shape[1:])) for name, x in outputs.items()}


def _join(features: Sequence[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else ops.concatenate(list(features), axis=1)
