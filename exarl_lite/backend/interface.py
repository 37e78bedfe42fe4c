"""All that differs between TensorFlow and JAX: loops, gradients and compilation.

The rest is Keras. Both backends have these functions:

- `configure(threads, use_gpu=)` sizes the thread pools, before anything has run.
- `gpu_name()` is the GPU on which the work will run, or None.
- `gpu_memory()` is its size in bytes, or 0.
- `DeviceArray(shape, dtype)` stays on that GPU, and is changed in place. `put(indices, rows)`
  writes rows of it, and `take(indices)` gives rows as a tensor.
- `scan(step, carry, inputs, reverse=, outputs=, is_light=)` runs `carry, output = step(carry,
  input)` down axis 0, and stacks the outputs. Each is a float32 tensor, or a tuple of `outputs` of
  them. A light step has so few operations that the backend may compile several copies in a row.
- `cond(condition, if_true, if_false)` runs one of two functions, whose results are alike.
- `normal(shape, key, count)` is standard normal noise, decided by two integers.
- `value_and_gradient(function, x)`, for `value, extra = function(x)`, gives the extra and
  d value / d x. The extra must be a nest of tensors. It works only inside `compiled`.
- `with_gradient(forward, backward)` is a function with a gradient of its own. `forward` gives a
  tuple of results and what to keep; `backward(kept, d_results)` gives a gradient per argument.
- `compiled(function, xla=, identity=)` is a `compiling.Compiled` for the backend's `PROGRAM`.
- `with building(identity)` makes building networks quicker, once they have been built before.
- `to_numpy` fetches a tensor.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import keras
from keras.src.utils import module_utils

from exarl_lite.backend.compiling import Compiled

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from exarl_lite.backend import tensorflow as _backend
else:
    from exarl_lite.backend import jax as _backend

DeviceArray = _backend.DeviceArray
configure = _backend.configure
gpu_name = _backend.gpu_name
gpu_memory = _backend.gpu_memory
scan = _backend.scan
cond = _backend.cond
normal = _backend.normal
value_and_gradient = _backend.value_and_gradient
with_gradient = _backend.with_gradient
compiled = functools.partial(Compiled, _backend.PROGRAM)
building = _backend.building
to_numpy = _backend.to_numpy


def keras_finds_tensorflow() -> bool:
    """Keras looks only once, by importing it, and keeps the answer."""
    return bool(module_utils.tensorflow.available)
