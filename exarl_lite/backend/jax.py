"""`backend.interface` on JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from exarl_lite.trajectory import Array, Tensor


def configure(threads: int | None, *, use_gpu: bool) -> None:
    """JAX takes its threads from a variable, which `startup` has set."""
    # Updates are so small that dispatching them to another thread slows them.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not use_gpu:
        jax.config.update("jax_platforms", "cpu")  # which holds if no device has started yet
        if jax.devices()[0].platform != "cpu":
            jax.config.update("jax_default_device", jax.devices("cpu")[0])


def gpu_name() -> str | None:
    (device,) = jax.device_put(np.zeros(())).devices()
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
