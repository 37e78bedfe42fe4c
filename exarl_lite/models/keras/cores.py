"""The memory cores in Keras. Each zeroes its own state wherever an episode starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import layers, ops

from exarl_lite.backend import interface as backend
from exarl_lite.models.keras.fused_lstm import lstm_over_time
from exarl_lite.models.keras.layers import as_float32
from exarl_lite.models.spec import NORM_EPSILON, LayerSpec
from exarl_lite.trajectory import Tensor

_NEVER = -1e9


class Core(Protocol):
    layers: dict[str, keras.Layer]  # by the name that their weights are stored under
    state: dict[str, tuple[int, ...]]

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """`x` is (batch, time, features). `running` is (batch, time): 0 at an episode's start."""


class CellCore(Core):
    """A recurrent cell in a scan. `layers.LSTM` could not reset the state mid-sequence."""

    def __init__(self, name: str, cell: keras.Layer, state: Mapping[str, int]) -> None:
        self.layers = {name: cell}
        self.state = {f"{name}_{piece}": (size,) for piece, size in state.items()}
        self.fused = False
        self._cell = cell

    def fuse_if_possible(self) -> None:
        cell = self._cell
        self.fused = isinstance(cell, layers.LSTMCell) and cell.compute_dtype == "float32"

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        def step(state: list[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
            x, running = inputs
            state = [piece * running for piece in state]
            if isinstance(self._cell, keras.Model):  # the user's cell, wrapped
                output, *state = self._cell([x, *state], training=training)
            else:
                output, state = self._cell(x, state, training=training)
            return [as_float32(piece) for piece in state], as_float32(output)

        if x.shape[1] == 1:
            state, output = step(list(state), (ops.squeeze(x, 1), running))
            return ops.expand_dims(output, 1), state
        in_time = ops.transpose(x, (1, 0, 2)), ops.expand_dims(ops.transpose(running), -1)
        if self.fused:
            outputs, state = lstm_over_time(self._cell, *in_time, state, training=training)
        else:
            state, outputs = backend.scan(step, list(state), in_time)
        return ops.transpose(outputs, (1, 0, 2)), list(state)


class AttentionCore(Core):
    """A pre-norm transformer layer over the current step and the `memory` steps before it.

    Position enters as a learned key per head and distance (Shaw et al., 2018), so a step is seen
    alike wherever it lies in a sequence. The state is the normalised input of the last `memory`
    steps, oldest first, and a flag for each that says whether this episode filled it.
    """

    def __init__(self, spec: LayerSpec, dtype: str) -> None:
        units, heads, memory = (spec.options[key] for key in ("units", "heads", "memory"))
        self._units, self._heads, self._memory = units, heads, memory
        self.state = {f"{spec.name}_memory": (memory, units), f"{spec.name}_filled": (memory,)}
        self._parts: dict[str, keras.Layer] = {}

        def add(name: str, kind: Any, *args: Any, **kwargs: Any) -> None:
            self._parts[name] = kind(*args, name=f"{spec.name}_{name}", **kwargs)

        add("embed", layers.Dense, units)
        add("norm", layers.LayerNormalization, epsilon=NORM_EPSILON)
        add("query", layers.Dense, units)
        add("key", layers.Dense, units, use_bias=False)
        add("value", layers.Dense, units, use_bias=False)
        add(
            "position",
            layers.EinsumDense,
            "bthd,hdm->bthm",
            (None, heads, memory + 1),
            bias_axes="hm",
        )
        add("output", layers.Dense, units)
        add("expand_norm", layers.LayerNormalization, epsilon=NORM_EPSILON)
        add("expand", layers.Dense, units, activation="relu")
        add("contract", layers.Dense, units)
        self.layers = {f"{spec.name}/{name}": layer for name, layer in self._parts.items()}

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        part, (memory, filled) = self._parts, state
        time, span, depth = x.shape[1], self._memory + x.shape[1], self._units // self._heads
        x = part["embed"](x)
        now = part["norm"](x)
        seen = ops.concatenate([memory, now], axis=1)  # (batch, span, units)

        # Episodes are numbered from 0, the one in memory. Empty memory belongs to none: -1.
        episode = ops.cumsum(1 - running, axis=1)
        seen_episode = ops.concatenate([filled - 1, episode], axis=1)
        same = ops.equal(ops.expand_dims(episode, 2), ops.expand_dims(seen_episode, 1))
        lag = np.arange(time)[:, None] + self._memory - np.arange(span)
        visible = ops.cast(same, "float32") * ((lag >= 0) & (lag <= self._memory)).astype("float32")

        query = ops.reshape(part["query"](now), (-1, time, self._heads, depth))
        key, value = (
            ops.reshape(part[name](seen), (-1, span, self._heads, depth))
            for name in ("key", "value")
        )
        logits = ops.einsum("bthd,bshd->bhts", query, key) * depth**-0.5
        by_distance = ops.transpose(part["position"](query), (0, 2, 1, 3))
        logits = logits + self._slide(by_distance, time)
        weights = ops.softmax(logits + ops.expand_dims((1 - visible) * _NEVER, 1))
        read = ops.einsum("bhts,bshd->bthd", weights, value)
        x = x + part["output"](ops.reshape(read, (-1, time, self._units)))
        x = x + part["contract"](part["expand"](part["expand_norm"](x)))

        filled = ops.cast(ops.equal(seen_episode[:, time:], episode[:, time - 1 :]), "float32")
        return x, [seen[:, time:] * ops.expand_dims(filled, -1), filled]

    def _slide(self, by_distance: Tensor, time: int) -> Tensor:
        """(batch, heads, time, memory + 1) -> (batch, heads, time, span): row t moves t right."""
        if time == 1:
            return by_distance
        span = self._memory + time
        padded = ops.pad(by_distance, ((0, 0), (0, 0), (0, 0), (0, time)))
        flat = ops.reshape(padded, (-1, self._heads, time * (span + 1)))
        return ops.reshape(flat[:, :, : time * span], (-1, self._heads, time, span))


# `dtype` is the policy of a cell. Its state, and all of attention, stay in float32.


def lstm(spec: LayerSpec, dtype: str) -> Core:
    units = spec.options["units"]
    cell = layers.LSTMCell(units, dtype=dtype, name=spec.name)
    return CellCore(spec.name, cell, {"h": units, "c": units})


def gru(spec: LayerSpec, dtype: str) -> Core:
    units = spec.options["units"]
    return CellCore(spec.name, layers.GRUCell(units, dtype=dtype, name=spec.name), {"h": units})
