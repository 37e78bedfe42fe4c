"""The user's own encoder or cell, wrapped as a Keras model with flat inputs and outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from exarl_lite import references, storage
from exarl_lite.backend import interface as backend
from exarl_lite.envs import spaces
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import ModelSpec
from exarl_lite.seeding import global_generators_restored
from exarl_lite.trajectory import Array, Tensor


def build_encoder(
    source: references.Reference, config: Mapping[str, Any], spec: ModelSpec
) -> keras.Model:
    """One input per part of the observation -> [features]."""
    function = references.load(source, "custom_model")
    env = spec.env
    space = spaces.rebuild(env.observation_space)
    space.seed(spec.seed)
    references.check_call(function, "custom_model", space, **config)
    layer = function(space, **config)
    name = f"custom_model {references.name_of(source)}"
    if not isinstance(layer, keras.Layer):
        raise UsageError(f"{name} must return a Keras layer or model, not {type(layer).__name__}.")
    inputs = {
        part.path: keras.Input(part.shape, dtype="int32" if part.sizes else "float32")
        for part in env.parts
    }
    observation = _nest(env.observation_space, inputs, ())
    try:
        features = layer(observation)
    except Exception as error:
        shapes = keras.tree.map_structure(lambda x: str(getattr(x, "shape", x)), observation)
        raise UsageError(f"{name} cannot take observations of {shapes}: {_cause(error)}") from None
    shape = getattr(features, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] is not None or shape[1] is None:
        raise UsageError(
            f"{name} must give one tensor of shape (batch, features), but gives "
            f"{shape or type(features).__name__}. End it with Flatten, pooling or Dense."
        )
    return keras.Model(list(inputs.values()), [features], name="custom_model")


def _nest(space: dict[str, Any], inputs: Mapping[Any, Tensor], path: tuple[Any, ...]) -> Any:
    if space["type"] == "Dict":
        return {key: _nest(item, inputs, (*path, key)) for key, item in space["items"]}
    if space["type"] == "Tuple":
        return tuple(_nest(item, inputs, (*path, i)) for i, item in enumerate(space["items"]))
    return inputs.get(path)


def build_cell(source: references.Reference, units: int, width: int, name: str) -> keras.Model:
    """[features, *state] -> [output, *next state]."""
    function = references.load(source, "model_type")
    references.check_call(function, "model_type", units)
    cell = function(units)
    label = f"model_type {references.name_of(source)}"
    sizes = keras.tree.flatten(getattr(cell, "state_size", None))
    if not isinstance(cell, keras.Layer) or not all(isinstance(size, int) for size in sizes):
        raise UsageError(f"{label} must return a Keras RNN cell, with a state_size of integers.")
    if any(_trains_differently(layer) for layer in cell._flatten_layers()):
        raise UsageError(
            f"{label} holds dropout or batch norm, which cannot run inside the loop over time. "
            "Use the dropout and batch_norm settings instead."
        )
    x, *state = (keras.Input((size,)) for size in (width, *sizes))
    try:
        output, next_state = cell(x, state)
    except Exception as error:
        raise UsageError(f"{label} fails as cell(x, states): {_cause(error)}") from None
    outputs = [output, *keras.tree.flatten(next_state)]
    shapes = [tuple(tensor.shape) for tensor in outputs]
    if len(shapes[0]) != 2 or shapes[1:] != [(None, size) for size in sizes]:
        raise UsageError(
            f"{label} must give (batch, features) and states of sizes {sizes}, but gives {shapes}."
        )
    return keras.Model([x, *state], outputs, name=name)


def _trains_differently(layer: keras.Layer) -> bool:
    rates = (getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout"))
    is_noisy = isinstance(layer, keras.layers.Dropout | keras.layers.BatchNormalization)
    return is_noisy or any(isinstance(rate, float) and rate > 0 for rate in rates)


def _cause(error: Exception) -> str:
    """Keras wraps a cause in colour codes and a dump of the arguments."""
    text = str(error).split("Arguments received")[0].replace("\x1b[1m", "").replace("\x1b[0m", "")
    return " ".join(text.split())


def float_weights(layer: keras.Layer) -> Iterator[keras.Variable]:
    return (weight for weight in layer.weights if "float" in weight.dtype)


def _infer(model: keras.Model, weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    with keras.StatelessScope(list(zip(float_weights(model), weights, strict=True))):
        return keras.tree.flatten(model(list(inputs), training=False))


def probe(model: keras.Model) -> tuple[float, ...]:
    """A few outputs for fixed weights and inputs. Two builds of one model must agree on them."""

    def ramp(shape: Sequence[int], dtype: str) -> Array:  # integers come out as 0
        return np.linspace(0.1, 0.9, math.prod(shape)).reshape(shape).astype(dtype)

    weights = [ramp(w.shape, w.dtype) / math.prod(w.shape[:-1]) for w in float_weights(model)]
    inputs = [ramp((1, *x.shape[1:]), x.dtype) for x in model.inputs]
    output = ops.convert_to_numpy(ops.cast(_infer(model, weights, inputs)[0], "float32"))
    return tuple(np.nan_to_num(output[0, :: -(-output.size // 16)]).tolist())


def compile_layers(models: Mapping[str, keras.Model]) -> dict[str, Any]:
    """For the NumPy network: each layer as one compiled call, in inference mode."""

    def compiled(model: keras.Model) -> Any:
        call = backend.compiled(functools.partial(_infer, model), xla=False)
        return lambda weights, *inputs: tuple(map(backend.to_numpy, call(weights, inputs)))

    return {name: compiled(model) for name, model in models.items()}


def seed_keras(seed: int) -> None:
    """Seed the generators of Keras and its backend, which every rank's build seeded alike."""
    with global_generators_restored():
        keras.utils.set_random_seed(seed)


def save_layer(model: keras.Model, weights: Mapping[str, Array], path: Path) -> None:
    """`weights` has the whole network's weights, by name."""
    variables = list(float_weights(model))
    live = [ops.convert_to_numpy(variable) for variable in variables]
    try:
        for index, variable in enumerate(variables):
            variable.assign(weights[f"{model.name}/{index}"])
        with storage.replacing(path) as draft:
            model.save(draft)
    except (NotImplementedError, TypeError):
        # A layer without get_config. Its weights are kept with the rest of the policy, which
        # then asks for the layer's code when it is loaded.
        return
    finally:
        for variable, value in zip(variables, live, strict=True):
            variable.assign(value)


def load_layer(path: Path) -> keras.Model | None:
    """None if the layer cannot be rebuilt without the user's code, which is never run here."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError, OSError, NotImplementedError):
        return None
