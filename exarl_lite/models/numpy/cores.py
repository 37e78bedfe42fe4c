"""The memory cores in NumPy, one step at a time. Tests compare each with its Keras version."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from exarl_lite.models.history import LARGEST_CHANGE, per_usual_change, span_weights
from exarl_lite.models.numpy.layers import (
    LAYERS,
    Layer,
    Options,
    Weights,
    sigmoid,
    softmax,
    weights_of,
)
from exarl_lite.models.spec import CHANGE_SIZE
from exarl_lite.trajectory import Array

Step = Callable[..., tuple[Array, ...]]  # (x, *state) -> (output, *next state)
_CHANGE_BOUNDS = -LARGEST_CHANGE, LARGEST_CHANGE


def lstm(w: Weights, options: Options) -> Step:
    kernel, recurrent, bias = w["kernel"], w["recurrent_kernel"], w["bias"][None]
    n = options["units"]
    into, forget, new, out = (np.s_[:, k * n : (k + 1) * n] for k in range(4))  # Keras's order
    # One tanh serves all four: sigmoid(z) = tanh(z / 2) / 2 + 1 / 2.
    scale = np.repeat(np.array([[0.5, 0.5, 1, 0.5]], np.float32), n, axis=1)
    shift = 1 - scale

    def step(x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        gates = x.dot(kernel)
        gates += h.dot(recurrent)
        gates += bias
        gates *= scale
        np.tanh(gates, out=gates)
        gates *= scale
        gates += shift
        c = gates[forget] * c + gates[into] * gates[new]
        h = gates[out] * np.tanh(c)
        return h, h, c

    return step


def gru(w: Weights, options: Options) -> Step:
    kernel, recurrent, bias, n = w["kernel"], w["recurrent_kernel"], w["bias"], options["units"]

    def step(x: Array, h: Array) -> tuple[Array, ...]:
        from_x, from_h = x.dot(kernel) + bias[0], h.dot(recurrent) + bias[1]
        gates = sigmoid(from_x[:, : 2 * n] + from_h[:, : 2 * n])
        update, reset = gates[:, :n], gates[:, n:]
        h = update * h + (1 - update) * np.tanh(from_x[:, 2 * n :] + reset * from_h[:, 2 * n :])
        return h, h

    return step


def _residual_layer(w: Weights, remember: Step) -> Step:
    """See `models.keras.cores._ResidualLayer`."""
    embed, output, contract = (_dense(w, name) for name in ("embed", "output", "contract"))
    expand = _dense(w, "expand", "relu")
    norm, expand_norm = (
        LAYERS["layer_norm"](weights_of(name, w), {}) for name in ("norm", "expand_norm")
    )

    def step(x: Array, *state: Array) -> tuple[Array, ...]:
        x = embed(x)
        read, *later = remember(norm(x), *state)
        x += output(read)
        return x + contract(expand(expand_norm(x))), *later

    return step


def _dense(w: Weights, name: str, activation: str = "linear") -> Layer:
    return LAYERS["dense"](weights_of(name, w), {"activation": activation})


def attention(w: Weights, options: Options) -> Step:
    """See `models.keras.cores.AttentionCore`."""
    units, heads = options["units"], options["heads"]
    depth, to_query = units // heads, _dense(w, "query")
    key_kernel = w["key/kernel"].reshape(units, heads, depth).transpose(1, 2, 0)
    value_kernel = w["value/kernel"].reshape(units, heads, depth).transpose(1, 0, 2)

    def attend(now: Array, memory: Array, filled: Array) -> tuple[Array, ...]:
        every = np.concatenate([memory, now[:, None]], axis=1)  # (batch, memory + 1, units)
        present = np.concatenate([filled, np.ones_like(filled[:, :1])], axis=1)
        first = present.any(axis=0).argmax()  # no episode reaches further back
        seen, visible = every[:, first:], present[:, None, first:] > 0
        query = to_query(now).reshape(-1, heads, depth).swapaxes(0, 1)
        # The key and value kernels move to the query's side: one row, not the whole memory.
        logits = (query @ key_kernel).swapaxes(0, 1) @ seen.swapaxes(1, 2) * depth**-0.5
        logits += (query @ w["position/kernel"][:, :, first:]).swapaxes(0, 1)
        logits += w["position/bias"][:, first:]
        weights = softmax(np.where(visible, logits, -np.inf))  # (batch, heads, seen)
        read = ((weights @ seen).swapaxes(0, 1) @ value_kernel).swapaxes(0, 1)
        return read.reshape(-1, units), every[:, 1:], present[:, 1:]

    return _residual_layer(w, attend)


def lru_factors(w: Weights) -> tuple[Array, Array, Array]:
    """Lambda's real and imaginary parts, and the size of the input; each (1, units)."""
    rates = np.exp(w["lambda/kernel"])
    n = rates.shape[1] // 2
    magnitude, angle = np.exp(-rates[:, :n]), rates[:, n:]
    input_size = np.sqrt(1 + 1e-6 - magnitude * magnitude)
    return magnitude * np.cos(angle), magnitude * np.sin(angle), input_size


def lru(w: Weights, options: Options) -> Step:
    """See `models.keras.cores.LinearRecurrentCore`."""
    n, gate = options["units"], _dense(w, "gate", "relu")
    factors_for = functools.lru_cache(1)(lambda _: lru_factors(w))  # until the weights change

    def recur(now: Array, real: Array, imaginary: Array) -> tuple[Array, ...]:
        cosine, sine, size = factors_for(w["lambda/kernel"].tobytes())
        given = now.dot(w["input/kernel"]) * gate(now)
        real, imaginary = (
            cosine * real - sine * imaginary + size * given[:, :n],
            sine * real + cosine * imaginary + size * given[:, n:],
        )
        return np.concatenate([real, imaginary], axis=1), real, imaginary

    return _residual_layer(w, recur)


def history(w: Weights, options: Options) -> Step:
    """See `models.history`. `w` has the statistics, as the core has no weights."""
    observed = options["observed"]
    weights_for = functools.cache(functools.partial(span_weights, options))

    def step(x: Array, last: Array, begun: Array, records: Array) -> tuple[Array, ...]:
        now, (sums, gains) = x[:, :observed], weights_for(x.shape[1])
        change = ((now - last) * per_usual_change(w[CHANGE_SIZE])).clip(*_CHANGE_BOUNDS)
        record = np.concatenate([change, x[:, observed:], begun], axis=1) * begun
        records = np.concatenate([records[:, :, 1:], record[:, :, None]], axis=2)
        spans = (records.dot(sums) * gains).reshape(len(x), -1)
        return np.concatenate([now, spans], axis=1), now, np.ones_like(begun), records

    return step


def window_lstm(w: Weights, options: Options) -> Layer:
    """An encoder, not a core: it runs down the rows of one observation."""
    step = lstm(w, options)

    def apply(x: Array) -> Array:
        h = c = np.zeros((len(x), options["units"]), np.float32)
        outputs = []
        for row in x.swapaxes(0, 1):
            _, h, c = step(row, h, c)
            outputs.append(h)
        return np.stack(outputs, axis=1) if options["sequences"] else h

    return apply
