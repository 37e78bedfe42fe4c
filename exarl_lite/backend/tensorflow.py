"""`backend.interface` on TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from exarl_lite.backend.tensorflow_products import with_fast_gradients
from exarl_lite.trajectory import Array, Tensor

_LARGEST_PACKED = 1 << 13  # bytes
_NUMBERS = (float, int, np.generic)
_flatten: Callable[[Any], tuple[list[Any], Any]] = optree.tree_flatten  # far faster than tf.nest


def configure(threads: int | None, *, use_gpu: bool) -> None:
    # TensorFlow refuses these once it has run anything. Its first settings then stand.
    with contextlib.suppress(RuntimeError):
        if threads is not None:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(1)
        if not use_gpu:
            tf.config.set_visible_devices([], "GPU")


@functools.cache
def gpu_name() -> str | None:
    for device in tf.config.get_visible_devices("GPU"):
        return str(tf.config.experimental.get_device_details(device).get("device_name", "GPU"))
    return None


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    *,
    reverse: bool = False,
    outputs: int = 1,
) -> tuple[Any, Any]:
    """On TensorFlow, `keras.ops.scan` needs each output to have the shape of the carry."""
    length = tf.nest.flatten(inputs)[0].shape[0]
    readers = tf.nest.map_structure(lambda x: tf.TensorArray(x.dtype, length).unstack(x), inputs)

    def body(count: Tensor, carry: Any, writers: list[Any]) -> tuple[Tensor, Any, list[Any]]:
        t = length - 1 - count if reverse else count
        with with_fast_gradients():
            carry, output = step(carry, tf.nest.map_structure(lambda x: x.read(t), readers))
        pairs = zip(writers, tf.nest.flatten(output), strict=True)
        return count + 1, carry, [writer.write(t, value) for writer, value in pairs]

    _, carry, writers = tf.while_loop(
        lambda count, *_: count < length,
        body,
        (0, carry, [tf.TensorArray(tf.float32, length) for _ in range(outputs)]),
        maximum_iterations=length,  # XLA needs a bound to differentiate the loop
        parallel_iterations=1,
    )
    stacked = [tf.ensure_shape(x := w.stack(), (length, *x.shape[1:])) for w in writers]
    return carry, stacked if outputs > 1 else stacked[0]


def cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return tf.cond(condition, if_true, if_false)


def normal(shape: tuple[int, ...], key: int, count: Tensor) -> Tensor:
    return tf.random.stateless_normal(shape, tf.stack([key, count]))


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*arguments: Tensor) -> Any:
        results, kept = forward(*arguments)
        return results, lambda *upstream: backward(kept, upstream)

    return function


def value_and_gradient(
    function: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor
) -> tuple[Any, Tensor]:
    x = tf.identity(x)  # other uses of the same tensor are constants
    with with_fast_gradients():
        value, extra = function(x)
    return extra, tf.convert_to_tensor(tf.gradients(value, x, unconnected_gradients="zero")[0])


def compiled(function: Callable[..., Any], *, xla: bool) -> Callable[..., Any]:
    traces: dict[Any, _Trace] = {}

    def call(*args: Any) -> Any:
        leaves, structure = _flatten(args)
        key: list[Any] = [structure]
        for index, x in enumerate(leaves):
            if isinstance(x, _NUMBERS):
                x = leaves[index] = _as_array(x)
            if isinstance(x, np.ndarray):
                key += x.shape, x.dtype
            else:  # a tensor, whose `shape` and `dtype` are slow to make and to compare
                key += x._datatype_enum(), x._shape_tuple()
        if (trace := traces.get(tuple(key))) is None:
            trace = _Trace(lambda flat: function(*structure.unflatten(flat)), leaves, xla)
            traces[tuple(key)] = trace
        return trace(leaves)

    return call


def _as_array(number: Any) -> Array:
    """Python's numbers take 32 bits, as in JAX."""
    return np.array(number, {float: np.float32, int: np.int32}.get(type(number)))


class _Trace:
    """A function compiled for one set of shapes and dtypes, and called with little overhead.

    TensorFlow takes tens of microseconds over each argument, which adds up to more than a small
    update does. So small arrays go in as one vector of 32-bit words, and its layers of Python are
    skipped.
    """

    def __init__(self, function: Callable[[list[Any]], Any], leaves: list[Any], xla: bool) -> None:
        arrays = (i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray))
        small = [i for i in arrays if leaves[i].nbytes <= _LARGEST_PACKED]
        self._floats = [i for i in small if leaves[i].dtype == np.float32]
        self._integers = [i for i in small if np.can_cast(leaves[i].dtype, np.int32)]
        packed = self._floats + self._integers
        self._whole = [i for i in range(len(leaves)) if i not in packed]
        shapes, dtypes = [leaf.shape for leaf in leaves], [leaf.dtype for leaf in leaves]

        def flat(words: Tensor, *whole: Tensor) -> list[Tensor]:
            given = dict(zip(self._whole, whole, strict=True))
            pieces = tf.split(words, [math.prod(shapes[i]) for i in packed]) if packed else ()
            for i, piece in zip(packed, pieces, strict=True):
                convert = tf.bitcast if i in self._floats else tf.cast
                given[i] = tf.reshape(convert(piece, dtypes[i]), shapes[i])
            results, self._structure = _flatten(function([given[i] for i in sorted(given)]))
            return results

        traced = tf.function(flat, jit_compile=xla, autograph=False)
        self._context = context.context()
        self._context.ensure_initialized()
        self._concrete = traced.get_concrete_function(*self._tensors(leaves))  # kept alive
        self._captured, self._name = self._concrete.captured_inputs, self._concrete.name
        self._outputs = len(self._concrete.outputs)

    def __call__(self, leaves: list[Any]) -> Any:
        inputs = self._tensors(leaves) + self._captured
        results = self._context.call_function(self._name, inputs, self._outputs)
        return self._structure.unflatten(results)

    def _tensors(self, leaves: list[Any]) -> list[Tensor]:
        pieces = [leaves[i].view(np.int32) for i in self._floats]
        pieces += [leaves[i] for i in self._integers]
        words = np.concatenate(pieces or [[]], axis=None, dtype=np.int32, casting="unsafe")
        # Arrays are copied, as a tensor may share their memory. No device is given, as TensorFlow
        # would run an operation to place each tensor, and the call places them anyway.
        whole = (leaves[i] for i in self._whole)
        inputs = words, *(x.copy() if isinstance(x, np.ndarray) else x for x in whole)
        return [EagerTensor(x, None, None) if isinstance(x, np.ndarray) else x for x in inputs]


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy())
