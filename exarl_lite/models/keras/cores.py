"""The memory cores in Keras. Each zeroes its own state wherever an episode starts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import layers, ops

from exarl_lite.backend import interface as backend
from exarl_lite.models.history import LARGEST_CHANGE, per_usual_change, span_weights
from exarl_lite.models.keras.fused_lstm import lstm_over_time
from exarl_lite.models.keras.layers import as_float32
from exarl_lite.models.spec import NORM_EPSILON, LayerSpec
from exarl_lite.trajectory import Tensor

_Complex = tuple[Tensor, ...]  # the real part, and the imaginary
_MASKED_LOGIT = -1e9
_LONG_SEQUENCE = 128  # steps; from here on the fused LSTM is faster even under XLA
_CHUNK = 256  # steps that attend at once, so that the cost of a long sequence is linear
_LONGEST_TIMESCALE = 1024  # steps, of an LRU's slowest unit at first


class Core(Protocol):
    layers: dict[str, keras.Layer]  # by the name that their weights are stored under
    state: dict[str, tuple[int, ...]]

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """`x` is (batch, time, features). `running` is (batch, time): 0 at an episode's start.

        Each piece of `state` is None where all of it is known to be zero.
        """


class CellCore(Core):
    """A recurrent cell in a scan. `layers.LSTM` could not reset the state mid-sequence."""

    def __init__(self, name: str, cell: keras.Layer, state: Mapping[str, int]) -> None:
        self.layers = {name: cell}
        self.state = {f"{name}_{piece}": (size,) for piece, size in state.items()}
        self._cell, self.fused = cell, False
        self.can_fuse = isinstance(cell, layers.LSTMCell)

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

        if state[0] is None:
            state = [ops.zeros((x.shape[0], *shape)) for shape in self.state.values()]
        if x.shape[1] == 1:
            state, output = step(list(state), (ops.squeeze(x, 1), running))
            return ops.expand_dims(output, 1), state
        x, running = ops.transpose(x, (1, 0, 2)), ops.expand_dims(ops.transpose(running), -1)
        if self.fused or (self.can_fuse and x.shape[0] >= _LONG_SEQUENCE):
            x = as_float32(x)
            outputs, state = lstm_over_time(self._cell, x, running, state, training=training)
        else:
            state, outputs = backend.scan(step, list(state), (x, running))
        return ops.transpose(outputs, (1, 0, 2)), list(state)


class _ResidualLayer(Core):
    """A residual stream through a layer that remembers, and then through a small MLP."""

    def __init__(self, spec: LayerSpec) -> None:
        self._name, self._units = spec.name, spec.options["units"]
        self._parts: dict[str, keras.Layer] = {}
        self.layers = {}
        self._add("embed", layers.Dense, self._units)
        self._add("norm", layers.LayerNormalization, epsilon=NORM_EPSILON)
        self._add_own(spec)
        self._add("output", layers.Dense, self._units)
        self._add("expand_norm", layers.LayerNormalization, epsilon=NORM_EPSILON)
        self._add("expand", layers.Dense, self._units, activation="relu")
        self._add("contract", layers.Dense, self._units)

    def _add(self, name: str, kind: Any, *args: Any, **kwargs: Any) -> None:
        layer = kind(*args, name=f"{self._name}_{name}", **kwargs)
        self._parts[name] = self.layers[f"{self._name}/{name}"] = layer

    def _add_own(self, spec: LayerSpec) -> None:
        raise NotImplementedError

    def _read_memory(
        self, now: Tensor, running: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        raise NotImplementedError

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        part = self._parts
        x = part["embed"](x)
        read, state = self._read_memory(part["norm"](x), running, state)
        x = x + part["output"](read)
        return x + part["contract"](part["expand"](part["expand_norm"](x))), state


class AttentionCore(_ResidualLayer):
    """A pre-norm transformer layer over the current step and the `memory` steps before it.

    Position enters as a learned key per head and distance (Shaw et al., 2018), so a step is seen
    alike wherever it lies in a sequence. The state is the normalised input of the last `memory`
    steps, oldest first, and a flag for each that says whether this episode filled it.
    """

    def __init__(self, spec: LayerSpec, dtype: str) -> None:
        self._heads, self._memory = spec.options["heads"], spec.options["memory"]
        super().__init__(spec)
        self._narrowness: list[Callable[[], Tensor]] = []  # of each chunk of the latest pass
        self.state = {
            f"{spec.name}_memory": (self._memory, self._units),
            f"{spec.name}_filled": (self._memory,),
        }

    def _add_own(self, spec: LayerSpec) -> None:
        self._add("query", layers.Dense, self._units)
        self._add("key", layers.Dense, self._units, use_bias=False)
        self._add("value", layers.Dense, self._units, use_bias=False)
        shape = None, self._heads, self._memory + 1
        self._add("position", layers.EinsumDense, "bthd,hdm->bthm", shape, bias_axes="hm")

    def _read_memory(
        self, now: Tensor, running: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        size, self._narrowness = max(_CHUNK, self._memory), []
        if now.shape[1] <= size + 1:
            return self._attend(now, running, *state)
        reads = []
        for start in range(0, now.shape[1], size):
            chunk = np.s_[:, start : start + size]
            read, state = self._attend(now[chunk], running[chunk], *state)
            reads.append(read)
        return ops.concatenate(reads, axis=1), list(state)

    def _attend(
        self, now: Tensor, running: Tensor, memory: Tensor, filled: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        part, time, depth = self._parts, now.shape[1], self._units // self._heads
        # Episodes are numbered from 0, the one in memory. Empty memory belongs to none: -1.
        seen, seen_episode = now, (episode := ops.cumsum(1 - running, axis=1))
        if memory is not None:
            seen = ops.concatenate([memory, now], axis=1)
            seen_episode = ops.concatenate([filled - 1, episode], axis=1)
        span = seen.shape[1]
        same = ops.equal(ops.expand_dims(episode, 2), ops.expand_dims(seen_episode, 1))
        lag = np.arange(span - time, span)[:, None] - np.arange(span)
        visible = ops.cast(same, "float32") * ((lag >= 0) & (lag <= self._memory)).astype("float32")

        query = ops.reshape(part["query"](now), (-1, time, self._heads, depth))
        key, value = (
            ops.reshape(part[name](seen), (-1, span, self._heads, depth))
            for name in ("key", "value")
        )
        logits = ops.einsum("bthd,bshd->bhts", query, key) * depth**-0.5
        logits = logits + self._by_position(query, span)
        logits = logits + ops.expand_dims((1 - visible) * _MASKED_LOGIT, 1)
        self._narrowness.append(functools.partial(_narrowness, logits, visible))
        read = ops.einsum("bhts,bshd->bthd", ops.softmax(logits), value)
        read = ops.reshape(read, (-1, time, self._units))

        kept = np.s_[:, max(0, span - self._memory) :]
        filled = ops.cast(ops.equal(seen_episode[kept], episode[:, time - 1 :]), "float32")
        memory = seen[kept] * ops.expand_dims(filled, -1)
        if span < self._memory:
            empty = (0, 0), (self._memory - span, 0)
            memory, filled = ops.pad(memory, (*empty, (0, 0))), ops.pad(filled, empty)
        return read, [memory, filled]

    def narrowness(self) -> Tensor:
        """How far the latest pass was from attending to all that it could see."""
        return ops.mean(ops.stack([of_chunk() for of_chunk in self._narrowness]))

    def _by_position(self, query: Tensor, span: int) -> Tensor:
        """The logits of distance, (batch, heads, time, span)."""
        layer, time = self._parts["position"], query.shape[1]
        if span <= self._memory:  # the greater distances cannot occur
            kernel, bias = (
                ops.convert_to_tensor(x)[..., -span - 1 :] for x in (layer.kernel, layer.bias)
            )
            by_distance = ops.transpose(
                ops.einsum("bthd,hdm->bthm", query, kernel) + bias, (0, 2, 1, 3)
            )
            # Read as rows that are one shorter, each moves one further. What wraps round is masked.
            flat = ops.reshape(by_distance, (-1, self._heads, time * (span + 1)))
            return ops.reshape(flat[:, :, time:], (-1, self._heads, time, span))
        by_distance = ops.transpose(layer(query), (0, 2, 1, 3))
        if time == 1:
            return by_distance
        # Row t moves t to the right.
        width = by_distance.shape[3] - 1 + time
        padded = ops.pad(by_distance, ((0, 0), (0, 0), (0, 0), (0, time)))
        flat = ops.reshape(padded, (-1, self._heads, time * (width + 1)))
        shifted = ops.reshape(flat[:, :, : time * width], (-1, self._heads, time, width))
        return shifted[:, :, :, width - span :]


def _narrowness(logits: Tensor, visible: Tensor) -> Tensor:
    """The cross-entropy from even attention. Its gradient stays when a softmax has saturated."""
    even = ops.expand_dims(visible / ops.sum(visible, axis=-1, keepdims=True), 1)
    return -ops.mean(ops.sum(even * ops.log_softmax(logits), axis=-1))


class LinearRecurrentCore(_ResidualLayer):
    """An LRU (Orvieto et al., 2023): h = lambda h + sqrt(1 - |lambda|^2) B x, in complex numbers.

    Each lambda is exp(-exp(a) + i exp(b)), so no unit can grow. B x is gated by the same input, so
    that a unit can sum a product, such as the rewards that followed one action.
    """

    def __init__(self, spec: LayerSpec, dtype: str) -> None:
        super().__init__(spec)
        self.state = {f"{spec.name}_{piece}": (self._units,) for piece in ("real", "imaginary")}

    def _add_own(self, spec: LayerSpec) -> None:
        # Timescales are spread evenly on a log scale. Each unit has its own angle, small if slow.
        timescale = np.geomspace(1, _LONGEST_TIMESCALE, self._units)
        angle = np.pi * (np.arange(1, self._units + 1) * 0.618 % 1 + 1e-3) / np.sqrt(timescale)
        start = keras.initializers.Constant([np.log([*1 / timescale, *angle]).tolist()])
        self._add("input", layers.Dense, 2 * self._units, use_bias=False)
        self._add("gate", layers.Dense, 2 * self._units, activation="relu")
        # This layer only holds the weights. It is called once, which builds it.
        self._add("lambda", layers.Dense, 2 * self._units, use_bias=False, kernel_initializer=start)
        self._parts["lambda"](keras.Input((1, 1)))

    def _read_memory(
        self, now: Tensor, running: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        n = self._units
        # No product of matrices may touch lambda. A GPU rounds their inputs to 10 bits (TF32), and
        # an error in lambda grows with every step.
        kernel = ops.convert_to_tensor(self._parts["lambda"].kernel)
        rates = ops.exp(ops.ones_like(now[:1, :1, :1]) * kernel)
        magnitude, angle = ops.exp(-rates[:, :, :n]), rates[:, :, n:]
        real, imaginary = ops.unstack(_computed_once(ops.stack([ops.cos(angle), ops.sin(angle)])))
        factor = magnitude * real, magnitude * imaginary
        given = self._parts["input"](now) * self._parts["gate"](now)
        size = ops.sqrt(1 + 1e-6 - magnitude * magnitude)
        inputs = given[:, :, :n] * size, given[:, :, n:] * size
        linked = ops.expand_dims(running, -1)
        before = None if state[0] is None else tuple(ops.expand_dims(x, 1) for x in state)
        real, imaginary = _linear_recurrence(factor, inputs, linked, before)
        return ops.concatenate([real, imaginary], axis=2), [real[:, -1], imaginary[:, -1]]


class HistoryCore(Core):
    """See `models.history`. The network sets `change_size` before each call.

    The state is the last observation, a 1 if there has been one, and the records, oldest first.
    """

    change_size: Tensor

    def __init__(self, spec: LayerSpec, width: int) -> None:
        self._observed, self._memory = spec.options["observed"], spec.options["memory"]
        self._sums, self._gains = span_weights(spec.options, width)
        shapes = {"last": (self._observed,), "begun": (1,), "records": (width + 1, self._memory)}
        self.layers, self.state = {}, {f"{spec.name}_{x}": shape for x, shape in shapes.items()}

    def __call__(
        self, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        if state[0] is None:
            state = [ops.zeros((x.shape[0], *shape)) for shape in self.state.values()]
        (last, begun, records), time, memory = state, x.shape[1], self._memory
        now, ones = x[:, :, : self._observed], ops.ones_like(running)
        before, linked = ops.expand_dims(last, 1), running * begun
        if time > 1:
            before = ops.concatenate([before, now[:, :-1]], axis=1)
            linked = ops.concatenate([linked[:, :1], running[:, 1:]], axis=1)
        change = (now - before) * per_usual_change(self.change_size)
        pieces = [ops.clip(change, -LARGEST_CHANGE, LARGEST_CHANGE), ops.expand_dims(ones, 2)]
        if x.shape[2] > self._observed:
            pieces.insert(1, x[:, :, self._observed :])
        new = ops.transpose(ops.concatenate(pieces, axis=2) * ops.expand_dims(linked, 2), (0, 2, 1))
        if time == 1:
            seen = records = ops.concatenate([records * ops.expand_dims(running, 2), new], 2)[
                :, :, 1:
            ]
        else:
            seen, records = self._windows(ops.concatenate([records, new], axis=2), running)
        spans = ops.matmul(ops.reshape(seen, (-1, memory)), self._sums)
        spans = ops.reshape(spans, (-1, time, self._gains.size)) * self._gains.ravel()
        return ops.concatenate([now, spans], axis=2), [now[:, -1], ones[:, :1], records]

    def _windows(self, records: Tensor, running: Tensor) -> tuple[Tensor, Tensor]:
        """What each step sees of its own episode, (batch, time, record, memory), and the last."""
        memory, episode = self._memory, ops.cumsum(1 - running, axis=1)
        episodes = ops.pad(episode, ((0, 0), (memory, 0)))  # those in the state are number 0
        places = np.add.outer(np.arange(running.shape[1]), np.arange(1, memory + 1), dtype="int32")
        same = ops.equal(ops.take(episodes, places, axis=1), ops.expand_dims(episode, 2))
        same = ops.expand_dims(ops.cast(same, "float32"), 2)
        seen = ops.transpose(ops.take(records, places, axis=2), (0, 2, 1, 3)) * same
        return seen, records[:, :, -memory:] * same[:, -1]


def _computed_once(x: Tensor) -> Tensor:
    """XLA would recompute a cosine for every step that uses it, but it keeps a sum's result."""
    return ops.sum(ops.stack([x, ops.zeros_like(x)]), axis=0)


def _carried(factor: _Complex, earlier: _Complex, linked: Tensor, inputs: _Complex) -> _Complex:
    (a, b), (c, d) = factor, earlier
    return inputs[0] + linked * (a * c - b * d), inputs[1] + linked * (a * d + b * c)


def _linear_recurrence(
    factor: _Complex, inputs: _Complex, linked: Tensor, before: _Complex | None
) -> _Complex:
    """h[t] = linked[t] factor h[t - 1] + inputs[t], on (batch, time, units), from h = `before`.

    Neighbouring steps are joined in pairs, which leaves the same problem at half the length. So
    the work is in proportion to the time, and the depth to its logarithm (Blelloch, 1990).
    """
    time = linked.shape[1]
    if time == 1:
        return inputs if before is None else _carried(factor, before, linked, inputs)

    def halves(x: Tensor) -> list[Tensor]:
        x = ops.pad(x, ((0, 0), (0, 1), (0, 0))) if time % 2 else x
        return ops.unstack(ops.reshape(x, (-1, x.shape[1] // 2, 2, x.shape[2])), axis=2)

    (first, second), (into_first, into_second) = (
        zip(*map(halves, inputs), strict=True),
        halves(linked),
    )
    squared = factor[0] * factor[0] - factor[1] * factor[1], 2 * factor[0] * factor[1]
    pairs = _carried(factor, first, into_second, second)
    odd = _linear_recurrence(squared, pairs, into_first * into_second, before)
    start = before or tuple(ops.zeros_like(x[:, :1]) for x in odd)
    earlier = tuple(
        ops.concatenate([s, x[:, :-1]], axis=1) for s, x in zip(start, odd, strict=True)
    )
    even = _carried(factor, earlier, into_first, first)
    interleaved = (ops.stack(pair, axis=2) for pair in zip(even, odd, strict=True))
    return tuple(ops.reshape(x, (-1, 2 * x.shape[1], x.shape[3]))[:, :time] for x in interleaved)


# `dtype` is the policy of a cell. Its state, and all of the other cores, stay in float32.


def lstm(spec: LayerSpec, dtype: str) -> Core:
    """Always in float32: `fused_lstm` is faster on a GPU than Keras's cell is in bfloat16."""
    units = spec.options["units"]
    cell = layers.LSTMCell(units, dtype="float32", name=spec.name)
    return CellCore(spec.name, cell, {"h": units, "c": units})


def gru(spec: LayerSpec, dtype: str) -> Core:
    units = spec.options["units"]
    return CellCore(spec.name, layers.GRUCell(units, dtype=dtype, name=spec.name), {"h": units})
