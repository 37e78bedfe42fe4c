"""The user's own encoder or cell, wrapped as a Keras model with flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops

from exarl_lite import references, storage
from exarl_lite.envs import spaces
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.models import backend
from exarl_lite.trajectory import Array, Tensor


def build_encoder(
    source: references.Reference, config: Mapping[str, Any], env: EnvDescription
) -> keras.Model:
    """One input per part of the observation -> [features]."""
    function = references.load(source, "custom_model")
    space = spaces.rebuild(env.observation_space)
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
        raise UsageError(f"{name} cannot take observations of {shapes}: {_gist(error)}") from None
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
    x, *state = (keras.Input((size,)) for size in (width, *sizes))
    try:
        output, next_state = cell(x, state)
    except Exception as error:
        raise UsageError(f"{label} fails as cell(x, states): {_gist(error)}") from None
    outputs = [output, *keras.tree.flatten(next_state)]
    shapes = [tuple(tensor.shape) for tensor in outputs]
    if len(shapes[0]) != 2 or shapes[1:] != [(None, size) for size in sizes]:
        raise UsageError(
            f"{label} must give (batch, features) and states of sizes {sizes}, but gives {shapes}."
        )
    return keras.Model([x, *state], outputs, name=name)


def _gist(error: Exception) -> str:
    """Keras wraps a cause in colour codes and a dump of the arguments."""
    text = str(error).split("Arguments received")[0].replace("\x1b[1m", "").replace("\x1b[0m", "")
    return " ".join(text.split())


def float_weights(layer: keras.Layer) -> Iterator[keras.Variable]:
    return (weight for weight in layer.weights if "float" in weight.dtype)


class CompiledBlock:
    """Runs a custom block for the NumPy network, as one compiled call in inference mode."""

    def __init__(self, model: keras.Model) -> None:
        def call(weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
            with keras.StatelessScope(list(zip(float_weights(model), weights, strict=True))):
                return tuple(keras.tree.flatten(model(list(inputs), training=False)))

        self._call = backend.compiled(call, xla=False)

    def __call__(self, weights: Sequence[Array], *inputs: Array) -> tuple[Array, ...]:
        outputs: tuple[Array, ...] = self._call(list(weights), inputs)
        return outputs


def compile_blocks(models: Mapping[str, keras.Model]) -> dict[str, CompiledBlock]:
    return {name: CompiledBlock(model) for name, model in models.items()}


def save_block(model: keras.Model, weights: Mapping[str, Array], path: Path) -> None:
    """`weights` holds the whole network's, by name."""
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


def load_block(path: Path) -> keras.Model | None:
    """None if the block cannot be rebuilt without the user's code, which is never run here."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError, OSError, NotImplementedError):
        return None
