"""The TensorFlow side of `backend`, and the exports that only TensorFlow can write."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array, Tensor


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
        carry, output = step(carry, tf.nest.map_structure(lambda reader: reader.read(t), readers))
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


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*arguments: Tensor) -> Any:
        results, kept = forward(*arguments)
        return results, lambda *upstream: backward(kept, upstream)

    return function  # type: ignore[no-any-return]


def value_and_gradient(
    function: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor
) -> tuple[Any, Tensor]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value, extra = function(x)
    return extra, tf.convert_to_tensor(tape.gradient(value, x))


def compiled(function: Callable[..., Any], *, xla: bool) -> Callable[..., Any]:
    traces: dict[Any, Any] = {}

    def call(*args: Any) -> Any:
        arrays = tf.nest.flatten(args)
        tensors = [tf.constant(array) for array in arrays]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in traces:

            def flat(*leaves: Tensor) -> Any:
                return function(*tf.nest.pack_sequence_as(args, leaves))

            # Calling the concrete function skips tf.function's slow matching of arguments.
            traced = tf.function(flat, jit_compile=xla, autograph=False)
            traces[shapes] = traced.get_concrete_function(*tensors)
        return traces[shapes](*tensors)

    return call


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy())


def export(model: keras.Model, path: Path, *, onnx: bool) -> None:
    """A model with named inputs and outputs, as a SavedModel or as ONNX, keeping those names."""
    specs = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in model.input.items()}
    if not onnx:
        model.export(str(path), "tf_saved_model", verbose=False, input_signature=[specs])
        return
    import tf2onnx
    from onnx import checker

    # Keras's own exporter names ONNX outputs after the last op, not after the model's outputs.
    function = tf.function(lambda *xs: model(dict(zip(specs, xs, strict=True)), training=False))
    tf2onnx.convert.from_function(function, list(specs.values()), opset=17, output_path=str(path))
    try:
        checker.check_model(str(path))  # the converter only logs an op that it cannot translate
    except checker.ValidationError as error:
        raise UsageError(
            f"This model has no ONNX form: {str(error).splitlines()[0]}. Use saved_model or keras."
        ) from None
