"""The JAX side of `backend`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from exarl_lite.trajectory import Array, Tensor


def configure(threads: int | None, *, use_gpu: bool) -> None:
    """JAX takes its threads and devices from variables, which `startup` has set."""
    jax.config.update(
        "jax_cpu_enable_async_dispatch", False
    )  # a hand-over costs more than it hides


def gpu_name() -> str | None:
    device = jax.devices()[0]
    return str(device.device_kind) if device.platform == "gpu" else None


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    *,
    reverse: bool = False,
    outputs: int = 1,
) -> tuple[Any, Any]:
    return jax.lax.scan(step, carry, inputs, reverse=reverse)


def cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return jax.lax.cond(condition, if_true, if_false)


def normal(shape: tuple[int, ...], key: int, count: Tensor) -> Tensor:
    return jax.random.normal(jax.random.fold_in(jax.random.key(key), count), shape)


def value_and_gradient(
    function: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor
) -> tuple[Any, Tensor]:
    gradient, extra = jax.grad(function, has_aux=True)(x)
    return extra, gradient


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    function.defvjp(forward, backward)
    return function


def compiled(function: Callable[..., Any], *, xla: bool) -> Callable[..., Any]:
    return jax.jit(function)  # JAX has no compiler but XLA


def to_numpy(tensor: Tensor) -> Array:
    return np.asarray(tensor)
