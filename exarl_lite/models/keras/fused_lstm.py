"""An LSTM over whole sequences, with its gradient written out. A test holds it equal to Keras's.

In a plain loop over a cell, each step multiplies by both kernels and adds to both their gradients.
Here only the product with the recurrent kernel is in the loops. The rest is a few large products,
which run nearer to the processor's peak, and there is less to trace and compile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.trajectory import Tensor


def lstm_over_time(
    cell: Any, x: Tensor, running: Tensor, state: Sequence[Tensor], *, training: bool
) -> tuple[Tensor, list[Tensor]]:
    """Use `cell`'s weights. `x` is (time, batch, features), and `running` (time, batch, 1)."""
    time, batch, width = x.shape
    kernel, recurrent, bias = (w.value for w in (cell.kernel, cell.recurrent_kernel, cell.bias))
    # As a row of the kernel, the bias and its gradient need no passes of their own over the gates.
    rows = ops.concatenate([ops.reshape(x, (-1, width)), ops.ones((time * batch, 1))], axis=1)
    inputs = ops.reshape(ops.matmul(rows, ops.concatenate([kernel, bias[None]])), (time, batch, -1))
    arguments = inputs, ops.convert_to_tensor(recurrent), running, *state
    if training:
        outputs, c = backend.with_gradient(_forward, _backward)(*arguments)
    else:
        (_, c), outputs = _loop(_stepper(arguments[1], keep=False), tuple(state), (inputs, running))
    return outputs, [outputs[-1], c]


def _loop(step: Any, carry: Any, inputs: Sequence[Tensor], **options: Any) -> tuple[Any, Any]:
    """A scan that reads its inputs in place. TensorFlow's copies them for its own gradient."""
    times = ops.arange(inputs[0].shape[0], dtype="int32")
    return backend.scan(
        lambda x, t: step(x, [y[t] for y in inputs]), carry, times, is_light=True, **options
    )


def _stepper(recurrent: Tensor, *, keep: bool) -> Any:
    def step(state: Sequence[Tensor], now: Sequence[Tensor]) -> tuple[Any, Any]:
        inputs, running = now
        h, c = (piece * running for piece in state)
        into, forget, new, out = _gates(inputs + ops.matmul(h, recurrent))
        carried = forget * c
        c = carried + into * new
        squashed = ops.tanh(c)
        h = out * squashed
        return (h, c), (h, carried, squashed, into, forget, new, out) if keep else h

    return step


def _gates(z: Tensor) -> tuple[Tensor, ...]:
    into, forget, new, out = ops.split(z, 4, axis=-1)  # Keras's order
    return ops.sigmoid(into), ops.sigmoid(forget), ops.tanh(new), ops.sigmoid(out)


def _forward(inputs: Tensor, recurrent: Tensor, running: Tensor, h: Tensor, c: Tensor) -> Any:
    """Return every output and the last cell state, and what the backward pass needs."""
    (_, last), (hs, *inner) = _loop(
        _stepper(recurrent, keep=True), (h, c), (inputs, running), outputs=7
    )
    return (hs, last), (recurrent, running, h, hs, *inner)


def _backward(kept: Sequence[Tensor], upstream: Sequence[Tensor]) -> tuple[Tensor, ...]:
    (recurrent, running, h, hs, *inner), (d_outputs, d_last) = kept, upstream
    h_before = ops.concatenate([h[None], hs[:-1]]) * running
    transposed = ops.transpose(recurrent)

    def step(later: Sequence[Tensor], now: Sequence[Tensor]) -> tuple[Any, Tensor]:
        d_output, running, carried, squashed, into, forget, new, out = now
        d_h = later[0] + d_output
        d_c = later[1] + d_h * out * (1 - squashed * squashed)
        d_z = ops.concatenate(
            [
                d_c * new * into * (1 - into),
                d_c * carried * (1 - forget),
                d_c * into * (1 - new * new),
                d_h * squashed * out * (1 - out),
            ],
            axis=-1,
        )
        return (ops.matmul(d_z, transposed) * running, d_c * forget * running), d_z

    in_time = d_outputs, running, *inner
    (d_h, d_c), d_zs = _loop(step, (ops.zeros_like(h), d_last), in_time, reverse=True)
    rows, d_rows = (ops.reshape(x, (-1, x.shape[-1])) for x in (h_before, d_zs))
    return d_zs, ops.matmul(ops.transpose(rows), d_rows), ops.zeros_like(running), d_h, d_c
