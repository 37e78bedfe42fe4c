"""`backend.interface` on TensorFlow."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.client.device_lib import list_local_devices

from exarl_lite.backend.tensorflow_products import with_fast_gradients
from exarl_lite.backend.tensorflow_program import TensorFlowProgram, start_xla
from exarl_lite.trajectory import Array, Tensor

PROGRAM = TensorFlowProgram


def configure(threads: int | None, *, use_gpu: bool) -> None:
    start_xla()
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


def gpu_memory() -> int:
    if gpu_name() is None:
        return 0
    return next(x.memory_limit for x in list_local_devices() if x.device_type == "GPU")


class DeviceArray:
    """Its indices have 64 bits, as the kernels count its entries in their type."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._values = tf.Variable(tf.zeros(shape, dtype), trainable=False)

    def put(self, indices: Array, rows: Array) -> None:
        self._values.scatter_update(tf.IndexedSlices(rows, indices.astype(np.int64)))

    def take(self, indices: Array) -> Tensor:
        return self._values.sparse_read(indices.astype(np.int64))


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    *,
    reverse: bool = False,
    outputs: int = 1,
    is_light: bool = False,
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


def normal(shape: tuple[int, ...], key: Tensor, count: Tensor) -> Tensor:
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


def building(identity: object) -> contextlib.AbstractContextManager[None]:
    """TensorFlow compiles nothing for that."""
    return contextlib.nullcontext()


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy())
