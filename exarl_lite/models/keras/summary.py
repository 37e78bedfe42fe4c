"""Reads the summary's rows off layers that are built, so that it cannot differ from the model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import keras

from exarl_lite.models.spec import LayerRow

_CORE_NAMES = {"LSTMCell": "LSTM", "GRUCell": "GRU"}


def summary_rows(name: str, layer: keras.Layer) -> Iterator[LayerRow]:
    inner = [
        child
        for child in (layer.layers if isinstance(layer, keras.Model) else ())
        if not isinstance(child, keras.layers.InputLayer)
    ]
    for child in inner:
        yield from summary_rows(f"{name}/{child.name}", child)
    parameters = _count(layer) - sum(_count(child) for child in inner)
    if parameters or not inner:
        # A core's state is listed apart, so its row shows the features alone.
        is_core = hasattr(layer, "state_size") and not isinstance(layer, keras.layers.RNN)
        shapes = (_shapes(layer, side, first_only=is_core) for side in ("input", "output"))
        yield LayerRow(name, _describe(layer), next(shapes), next(shapes), parameters)


def _count(layer: keras.Layer) -> int:
    return sum(math.prod(weight.shape) for weight in layer.weights)


def _describe(layer: keras.Layer) -> str:
    kind = type(layer).__name__
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    if isinstance(layer, keras.layers.Dropout):
        return f"{kind} ({layer.rate})"
    if activation == "linear" or hasattr(layer, "state_size") or hasattr(layer, "cell"):
        return _CORE_NAMES.get(kind, kind)
    return f"{kind} ({activation})"


def _shapes(layer: keras.Layer, side: str, *, first_only: bool) -> str:
    try:
        tensors: list[Any] = keras.tree.flatten(getattr(layer, side))
    except AttributeError:  # a layer inside a subclassed model is never called on symbols
        return "?"
    tensors = tensors[:1] if first_only else tensors
    return ", ".join(str(tuple(tensor.shape[1:])) for tensor in tensors)
