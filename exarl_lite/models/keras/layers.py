"""Each kind of layer without memory, as a Keras layer over rows of single steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import layers, ops

from exarl_lite.models.combinations import combined
from exarl_lite.models.spec import NORM_EPSILON, LayerSpec
from exarl_lite.trajectory import Tensor

_BATCH_NORM_MOMENTUM = 0.9  # Keras's 0.99 trails too far behind weights that keep moving


class Constant(layers.Layer):
    """A learned vector that is the same for every row."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, _: Any) -> None:
        self.vector = self.add_weight(shape=(self.units,), initializer="zeros", name="value")

    def call(self, x: Tensor) -> Tensor:
        return ops.zeros_like(x[:, :1]) + self.vector


class Ensemble(layers.Layer):
    """Several MLPs on the same rows. Each of their layers is one product of stacked matrices."""

    def __init__(self, options: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._options, self._activate = options, keras.activations.get(options["activation"])

    def build(self, shape: tuple[int, ...]) -> None:
        options, start = self._options, keras.initializers
        members, widths = options["shape"][0], (shape[-1], *options["hidden"], options["units"])
        self._kernels, self._biases = [], []
        for i, (inputs, units) in enumerate(itertools.pairwise(widths)):
            is_last = i == len(options["hidden"])
            kernel = start.RandomNormal(0, (options["gain"] if is_last else 1) * inputs**-0.5)
            bias = "zeros" if is_last else start.RandomUniform(-0.5, 0.5)
            self._kernels += [self.add_weight((members, inputs, units), kernel, name=f"kernel_{i}")]
            self._biases += [self.add_weight((members, 1, units), bias, name=f"bias_{i}")]

    def call(self, x: Tensor) -> Tensor:
        for i, (kernel, bias) in enumerate(zip(self._kernels, self._biases, strict=True)):
            product = (
                ops.matmul(self._activate(x), kernel) if i else ops.einsum("ri,mio->mro", x, kernel)
            )
            x = product + bias
        return ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, *self._options["shape"]))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], *self._options["shape"]


class Joint(layers.Layer):
    """The last layer of a joint head. `combined` is applied to the weights, as they are fewer."""

    def __init__(self, options: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._options = options

    def build(self, shape: tuple[int, ...]) -> None:
        units, sizes = self._options["units"], self._options["sizes"]
        terms = units + units // math.prod(sizes) * sum(sizes)
        start = keras.initializers.VarianceScaling(self._options["gain"] ** 2, "fan_avg", "uniform")
        self.kernel = self.add_weight((shape[-1], terms), start, name="kernel")
        self.bias = self.add_weight((terms,), "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        kernel, bias = (combined(w, self._options, ops) for w in (self.kernel, self.bias))
        return ops.matmul(x, kernel) + bias

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self._options["units"]

    def as_dense(self) -> keras.Layer:
        """Keras's own layer that does what this one does with its present weights."""
        dense = layers.Dense(self._options["units"], name=self.name)
        dense.build((None, self.kernel.shape[0]))
        dense.set_weights([combined(w, self._options) for w in self.get_weights()])
        return dense


def as_float32(x: Tensor) -> Tensor:
    return x if keras.backend.standardize_dtype(x.dtype) == "float32" else ops.cast(x, "float32")


def keras_layer(spec: LayerSpec, dtype: str = "float32") -> keras.Layer:
    """`dtype` is the policy of the layers that multiply matrices."""
    name, options = spec.name, spec.options
    match spec.kind:
        case "dense":
            start = keras.initializers.VarianceScaling(
                options.get("gain", 1.0) ** 2, "fan_avg", "uniform"
            )
            bias = (
                keras.initializers.RandomUniform(-0.5, 0.5) if "random_bias" in options else "zeros"
            )
            return layers.Dense(
                options["units"],
                options["activation"],
                kernel_initializer=start,
                bias_initializer=bias,
                dtype=dtype,
                name=name,
            )
        case "activation":
            return layers.Activation(options["activation"], name=name)
        case "layer_norm":
            return layers.LayerNormalization(epsilon=NORM_EPSILON, name=name)
        case "batch_norm":
            return layers.BatchNormalization(
                momentum=_BATCH_NORM_MOMENTUM, epsilon=NORM_EPSILON, name=name
            )
        case "dropout":
            return layers.Dropout(options["rate"], name=name)
        case "reshape":
            return layers.Reshape(options["shape"], name=name)
        case "permute":
            return layers.Permute(options["order"], name=name)
        case "conv":
            return layers.Conv2D(
                options["filters"],
                options["kernel"],
                options["stride"],
                activation="relu",
                data_format="channels_last",
                dtype=dtype,
                name=name,
            )
        case "window_lstm":
            return layers.LSTM(
                options["units"],
                return_sequences=options["sequences"],
                use_cudnn=False,
                dtype=dtype,
                name=name,
            )
        case "ensemble":
            return Ensemble(options, name=name)
        case "joint":
            return Joint(options, name=name)
        case "constant":
            return Constant(options["units"], name=name)
    raise ValueError(f"No Keras layer for a layer of kind {spec.kind!r}")
