"""Each kind of layer in NumPy. A test holds every one equal to its Keras twin.

A layer is bound once to views of the flat weights, so new weights need no rebinding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exarl_lite.models.spec import NORM_EPSILON
from exarl_lite.trajectory import Array

Outputs = dict[str, Array]  # of a network, by head
Weights = Mapping[str, Array]  # of one layer, without the layer's name
Options = Mapping[str, Any]
Layer = Callable[[Array], Array]
Core = Callable[..., tuple[Array, ...]]  # (x, *state) -> (output, *next state)


# On arrays this small, the cost is NumPy's overhead per call. `dot` has less than `@`, and an
# operand that is an array of the right rank has less than a Python number or one to broadcast.
_ZERO, _HALF = np.zeros((), np.float32), np.full((), 0.5, np.float32)


def _sigmoid(x: Array) -> Array:
    return _HALF * np.tanh(_HALF * x) + _HALF  # cannot overflow


def softmax(x: Array) -> Array:
    exp = np.exp(x - x.max(axis=-1, keepdims=True))
    return exp / exp.sum(axis=-1, keepdims=True)


_ACTIVATIONS: dict[str, Layer] = {
    "relu": lambda x: np.maximum(x, _ZERO),
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": _sigmoid,
    "linear": lambda x: x,
}


def _dense(w: Weights, options: Options) -> Layer:
    kernel, bias, name = w["kernel"], w["bias"][None], options["activation"]

    def apply(x: Array) -> Array:
        x = x.dot(kernel)
        x += bias
        if name == "relu":
            return np.maximum(x, _ZERO, out=x)
        return x if name == "linear" else _ACTIVATIONS[name](x)

    return apply


def _normalized(x: Array, gamma: Array, beta: Array) -> Array:
    centred = x - x.sum(axis=-1, keepdims=True) / x.shape[-1]
    variance = (centred * centred).sum(axis=-1, keepdims=True) / x.shape[-1]
    return centred / np.sqrt(variance + NORM_EPSILON) * gamma + beta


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


def _lstm(w: Weights, options: Options) -> Core:
    kernel, recurrent, bias = w["kernel"], w["recurrent_kernel"], w["bias"][None]
    n = options["units"]
    into, forget, new, out = (np.s_[:, k * n : (k + 1) * n] for k in range(4))  # Keras's order
    # One tanh serves all four: sigmoid(z) = tanh(z / 2) / 2 + 1 / 2.
    scale = np.repeat(np.array([[0.5, 0.5, 1, 0.5]], np.float32), n, axis=1)
    shift = 1 - scale

    def step(x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        gates = np.tanh((x.dot(kernel) + h.dot(recurrent) + bias) * scale) * scale + shift
        c = gates[forget] * c + gates[into] * gates[new]
        h = gates[out] * np.tanh(c)
        return h, h, c

    return step


def _window_lstm(w: Weights, options: Options) -> Layer:
    step = _lstm(w, options)

    def apply(x: Array) -> Array:
        h = c = np.zeros((len(x), options["units"]), np.float32)
        outputs = []
        for row in x.swapaxes(0, 1):
            _, h, c = step(row, h, c)
            outputs.append(h)
        return np.stack(outputs, axis=1) if options["sequences"] else h

    return apply


def _gru(w: Weights, options: Options) -> Core:
    kernel, recurrent, bias, n = w["kernel"], w["recurrent_kernel"], w["bias"], options["units"]

    def step(x: Array, h: Array) -> tuple[Array, ...]:
        from_x, from_h = x @ kernel + bias[0], h @ recurrent + bias[1]
        gates = _sigmoid(from_x[:, : 2 * n] + from_h[:, : 2 * n])
        update, reset = gates[:, :n], gates[:, n:]
        h = update * h + (1 - update) * np.tanh(from_x[:, 2 * n :] + reset * from_h[:, 2 * n :])
        return h, h

    return step


def _attention(w: Weights, options: Options) -> Core:
    """See `models.keras.cores.AttentionCore`."""
    units, heads = options["units"], options["heads"]
    depth = units // heads
    key_kernel = w["key/kernel"].reshape(units, heads, depth).transpose(1, 2, 0)
    value_kernel = w["value/kernel"].reshape(units, heads, depth).transpose(1, 0, 2)

    def dense(name: str, x: Array) -> Array:
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def step(x: Array, memory: Array, filled: Array) -> tuple[Array, ...]:
        x = dense("embed", x)
        now = _normalized(x, w["norm/gamma"], w["norm/beta"])
        seen = np.concatenate([memory, now[:, None]], axis=1)  # (batch, memory + 1, units)
        present = np.concatenate([filled, np.ones_like(filled[:, :1])], axis=1)
        query = (
            dense("query", now).reshape(-1, heads, depth).swapaxes(0, 1)
        )  # (heads, batch, depth)
        # The key and value kernels move to the query's side: one row, not the whole memory.
        logits = (query @ key_kernel).swapaxes(0, 1) @ seen.swapaxes(1, 2) * depth**-0.5
        logits += (query @ w["position/kernel"]).swapaxes(0, 1) + w["position/bias"]
        weights = softmax(np.where(present[:, None] > 0, logits, -np.inf))  # (batch, heads, seen)
        read = ((weights @ seen).swapaxes(0, 1) @ value_kernel).swapaxes(0, 1)
        x = x + dense("output", read.reshape(-1, units))
        hidden = dense("expand", _normalized(x, w["expand_norm/gamma"], w["expand_norm/beta"]))
        return x + dense("contract", np.maximum(hidden, 0)), seen[:, 1:], present[:, 1:]

    return step


LAYERS: dict[str, Callable[[Weights, Options], Layer]] = {
    "dense": _dense,
    "activation": lambda _, options: _ACTIVATIONS[options["activation"]],
    "layer_norm": lambda w, _: lambda x: _normalized(x, w["gamma"], w["beta"]),
    "batch_norm": _batch_norm,
    "dropout": lambda _w, _options: lambda x: x,
    "reshape": lambda _, options: lambda x: x.reshape(-1, *options["shape"]),
    "permute": lambda _, options: lambda x: x.transpose(0, *options["order"]),
    "conv": _conv,
    "window_lstm": _window_lstm,
    "constant": lambda w, _: lambda x: np.tile(w["value"], (len(x), 1)),
}
CORES: dict[str, Callable[[Weights, Options], Core]] = {
    "lstm": _lstm,
    "gru": _gru,
    "attention": _attention,
}
