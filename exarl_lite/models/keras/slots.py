"""A slot of memory for each discrete action, in Keras. `numpy.slots` says what it computes.

The slots of every step would make a large tensor. They are only ever read linearly, so each step
attends to the earlier steps instead, and adds the result to the actions that were taken there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers, ops

from exarl_lite.models.combinations import Combinations
from exarl_lite.models.numpy.slots import TERMS, TRACE_DECAY, shape_of_scores, tallies
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Tensor

Scores = Callable[[Tensor], Tensor]  # of the features before the heads
_GAIN = 0.1  # on the initial weights that give the scores


class Slots:
    def __init__(self, spec: ModelSpec, width: int) -> None:
        assert spec.slots is not None
        name, options = spec.slots.name, spec.slots.options
        self._shape = shape_of_scores(spec)
        self._flags = Combinations(spec.env.actions, spec.joint, ops).flags
        self._joined, self._depth = options["joined"], options["depth"]
        rows, actions = self._joined + 2 * self._depth, self._shape[-1]
        self.state: dict[str, tuple[int, ...]] = {
            **{f"{name}_{piece}": (actions,) for piece in ("last", "count", "trace")},
            f"{name}_sums": (rows, actions),
        }

        def small(units: int, own: str) -> keras.Layer:
            start = keras.initializers.VarianceScaling(_GAIN**2, "fan_avg", "uniform")
            return layers.Dense(units, kernel_initializer=start, name=f"{name}_{own}")

        self._parts = {
            "write": layers.Dense(rows, "tanh", name=f"{name}_write"),
            **{
                f"table_{i}": layers.Dense(width, use_bias=False, name=f"{name}_table_{i}")
                for i in range(self._joined)
            },
            "query": small(2 * self._depth, "query"),
            "gains": small(TERMS * math.prod(self._shape[:-1]), "gains"),
        }
        self.layers = {f"{name}/{own}": layer for own, layer in self._parts.items()}

    def __call__(
        self, x: Tensor, previous: Sequence[Tensor], running: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, Scores, list[Tensor]]:
        """`x` and `previous` have a row for each step. The others are as a `Core` takes them."""
        part, joined, time = self._parts, self._joined, running.shape[1]
        last, old_count, old_trace, old_sums = state

        def in_time(rows: Tensor) -> Tensor:
            return ops.reshape(rows, (-1, time, rows.shape[1]))

        taken = in_time(self._flags(previous[0]))
        written = in_time(part["write"](ops.concatenate([x, *previous[1:]], axis=1)))
        shared, first, second = ops.split(written, [joined, joined + self._depth], axis=2)
        if last is not None:  # the state's last action still lacks its second step
            late = ops.expand_dims(second[:, 0], 2) * ops.expand_dims(last, 1)
            old_sums += ops.pad(late, ((0, 0), (joined + self._depth, 0), (0, 0)))
        if time > 1:  # each step now has what the next one writes for its action
            second = ops.pad(second[:, 1:], ((0, 0), (0, 1), (0, 0)))

        episode = ops.expand_dims(ops.cumsum(1 - running, axis=1), 2)  # the state's is number 0
        old, lag = 1 - ops.minimum(episode, 1.0), np.arange(time)[:, None] - np.arange(time)
        same = ops.cast(ops.equal(episode, ops.transpose(episode, (0, 2, 1))), "float32")
        seen, earlier = (same * (lag >= least).astype("float32") for least in (0, 1))
        fading = (TRACE_DECAY ** np.abs(lag)).astype("float32")
        count, trace = ops.matmul(seen, taken), ops.matmul(seen * fading, taken)
        pairs = (shared, seen), (first, seen), (second, earlier)
        by_step = [ops.transpose(values, (0, 2, 1)) * mask[:, time - 1 :] for values, mask in pairs]
        sums = ops.matmul(ops.concatenate(by_step, axis=1), taken)
        if last is not None:
            count += old * ops.expand_dims(old_count, 1)
            trace += old * (TRACE_DECAY * fading[:, :1]) * ops.expand_dims(old_trace, 1)
            sums += old[:, time - 1 :] * old_sums
        share = 1 / ops.maximum(count, 1.0)

        tables = [part[f"table_{i}"] for i in range(joined)]
        values = ops.split(shared, joined, axis=2)
        of_step = sum(x * y for x, y in zip(values, _rows_of(tables, taken), strict=True))
        added = ops.matmul(seen * _products(share, taken), of_step)
        if last is not None:
            added += sum(tables[i](old * share * old_sums[:, i : i + 1]) for i in range(joined))

        def scores(x: Tensor) -> Tensor:
            query = in_time(part["query"](x)) * self._depth**-0.5
            for_first, for_second = ops.split(query, 2, axis=2)
            by_step = seen * _products(for_first, first) + earlier * _products(for_second, second)
            read = ops.matmul(by_step, taken)
            if last is not None:
                read += old * ops.matmul(query, old_sums[:, joined:])
            terms = (*tallies(count, trace, ops), share * read)
            rows = [ops.reshape(term, (-1, term.shape[2])) for term in terms]
            return ops.reshape(_weighted(part["gains"](x), rows), (-1, *self._shape))

        later = [piece[:, time - 1] for piece in (taken, count, trace)]
        return x + ops.reshape(added, (-1, x.shape[1])), scores, [*later, sums]


def _rows_of(tables: list[keras.Layer], taken: Tensor) -> list[Tensor]:
    """Each table's row for the action taken. Where none was, it may be any row."""
    if taken.shape[1] == 1:
        return [table(taken) for table in tables]
    index = ops.cast(ops.sum(taken * np.arange(taken.shape[2], dtype="float32"), axis=2), "int32")
    return [ops.take(table.kernel, index, axis=0) for table in tables]


def _products(now: Tensor, then: Tensor) -> Tensor:
    """Of each step's `now` with each step's `then`: (batch, time, time)."""
    return ops.einsum("btk,bsk->bts", now, then)


def _weighted(gains: Tensor, terms: list[Tensor]) -> Tensor:
    """(rows, terms * discounts) on terms of (rows, actions) -> (rows, discounts, actions).

    The last term's gain starts at 1. XLA takes four times as long over one broadcast product.
    """
    each = ops.split(gains, gains.shape[1], axis=1)
    count = len(each) // len(terms)
    pairs = (zip(each[index::count], terms, strict=True) for index in range(count))
    return ops.stack([sum((x * y for x, y in own), terms[-1]) for own in pairs], axis=1)
