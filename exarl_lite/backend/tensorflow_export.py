"""The exports that only TensorFlow can write."""

from __future__ import annotations

from pathlib import Path

import keras
import tensorflow as tf

from exarl_lite.errors import UsageError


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
