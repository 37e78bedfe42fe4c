"""A gradient for products of matrices, in the form that XLA runs fastest on a CPU.

A kernel's gradient is the transposed input times the upstream gradient. XLA folds that transpose
into the product, and then has only a slow routine for it, on another thread. So the smaller of the
two is transposed beforehand, behind a barrier that XLA leaves alone.
"""

from __future__ import annotations

import contextlib

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier
from tensorflow.python.framework.ops import get_default_graph
from tensorflow.python.ops import math_grad
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from exarl_lite.trajectory import Tensor

_NAME = "ExarlLiteProduct"


def with_fast_gradients() -> contextlib.AbstractContextManager[None]:
    """Use this gradient for products traced inside `with`. A loop's body must call it again."""
    graph = get_default_graph()
    applies = GraphOrParentsInXlaContext(graph) and not tf.config.get_visible_devices("GPU")
    return graph.gradient_override_map({"MatMul": _NAME} if applies else {})


@tf.RegisterGradient(_NAME)  # type: ignore[untyped-decorator]
def _gradient(product: tf.Operation, upstream: Tensor) -> tuple[Tensor, Tensor]:
    x, kernel = product.inputs
    if product.get_attr("transpose_a") or product.get_attr("transpose_b"):
        return math_grad._MatMulGrad(product, upstream)
    if kernel.shape[1] < kernel.shape[0]:
        d_kernel = tf.transpose(_barrier(tf.matmul(_barrier(tf.transpose(upstream)), x)))
    else:
        d_kernel = tf.matmul(_barrier(tf.transpose(x)), upstream)
    return tf.matmul(upstream, kernel, transpose_b=True), d_kernel


def _barrier(x: Tensor) -> Tensor:
    return tf.ensure_shape(xla_optimization_barrier([x])[0], x.shape)
