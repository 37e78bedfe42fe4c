"""The layers without state, in NumPy. Tests compare each with its Keras version.

A layer is bound once to views of the flat weights, so new weights need no rebinding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exarl_lite.models.combinations import combined
from exarl_lite.models.spec import NORM_EPSILON
from exarl_lite.trajectory import Array

Outputs = dict[str, Array]  # of a network, by head
Weights = Mapping[str, Array]  # of one layer, without the layer's name
Options = Mapping[str, Any]
Layer = Callable[[Array], Array]


# On small arrays, NumPy's overhead per call is the main cost. `dot` has less than `@`, and
# an array of the right rank has less than a Python number or an array that must be broadcast.
_ZERO, _HALF = np.zeros((), np.float32), np.full((), 0.5, np.float32)
_EPSILON = np.full((), NORM_EPSILON, np.float32)


def weights_of(name: str, weights: Weights) -> Weights:
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def sigmoid(x: Array) -> Array:
    return _HALF * np.tanh(_HALF * x) + _HALF  # cannot overflow


def softmax(x: Array) -> Array:
    exp = np.exp(x - x.max(axis=-1, keepdims=True))
    return exp / exp.sum(axis=-1, keepdims=True)


_ACTIVATIONS: dict[str, Layer] = {
    "relu": lambda x: np.maximum(x, _ZERO),
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": sigmoid,
    "linear": lambda x: x,
}


def _dense(w: Weights, options: Options) -> Layer:
    kernel, bias, name = w["kernel"], w["bias"][None], options["activation"]
    activation = _ACTIVATIONS[name]

    def apply(x: Array) -> Array:
        x = x.dot(kernel)
        x += bias
        if name == "relu":
            return np.maximum(x, _ZERO, out=x)
        return x if name == "linear" else activation(x)

    return apply


def averaging(width: int) -> Array:
    """A product with it is the mean of each row, and takes a fraction of `mean`'s time."""
    return np.full((width, 1), 1 / width, np.float32)


def _layer_norm(w: Weights, _: Options) -> Layer:
    gamma, beta, mean = w["gamma"][None], w["beta"][None], averaging(len(w["beta"]))

    def apply(x: Array) -> Array:
        x = x - x.dot(mean)
        x /= np.sqrt((x * x).dot(mean) + _EPSILON)
        x *= gamma
        x += beta
        return x

    return apply


def _batch_norm(w: Weights, _: Options) -> Layer:
    def apply(x: Array) -> Array:
        deviation = np.sqrt(w["moving_variance"] + NORM_EPSILON)
        return (x - w["moving_mean"]) / deviation * w["gamma"] + w["beta"]

    return apply


def _conv(w: Weights, options: Options) -> Layer:
    side, stride = options["kernel"], options["stride"]

    def apply(x: Array) -> Array:
        patches = sliding_window_view(x, (side, side), axis=(1, 2))[:, ::stride, ::stride]
        patches = patches.transpose(0, 1, 2, 4, 5, 3)  # (batch, y, x, side, side, channels)
        return np.maximum(np.tensordot(patches, w["kernel"], axes=3) + w["bias"], 0)

    return apply


def _ensemble(w: Weights, options: Options) -> Layer:
    activation = _ACTIVATIONS[options["activation"]]

    def apply(x: Array) -> Array:
        for i in range(len(options["hidden"]) + 1):
            x = (activation(x) if i else x) @ w[f"kernel_{i}"] + w[f"bias_{i}"]
        return x.swapaxes(0, 1).reshape(-1, *options["shape"])

    return apply


def _joint(w: Weights, options: Options) -> Layer:
    return lambda x: combined(x.dot(w["kernel"]) + w["bias"], options)


LAYERS: dict[str, Callable[[Weights, Options], Layer]] = {
    "dense": _dense,
    "activation": lambda _, options: _ACTIVATIONS[options["activation"]],
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "dropout": lambda _w, _options: lambda x: x,
    "reshape": lambda _, options: lambda x: x.reshape(-1, *options["shape"]),
    "permute": lambda _, options: lambda x: x.transpose(0, *options["order"]),
    "conv": _conv,
    "ensemble": _ensemble,
    "joint": _joint,
    "constant": lambda w, _: lambda x: np.tile(w["value"], (len(x), 1)),
}
