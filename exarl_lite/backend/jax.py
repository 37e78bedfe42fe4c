"""`backend.interface` on JAX."""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from exarl_lite import storage
from exarl_lite.backend import cache
from exarl_lite.trajectory import Array, Tensor

# Each avoids a fault of XLA in JAX 0.11. `benchmarks/gpu --parts every_model` finds such faults.
GPU_OPTIONS: dict[str, bool | str] = {
    "xla_gpu_enable_triton_gemm": False,  # these kernels do not compile for TD3's loss
    # It would hand cuBLAS a part of the flat weights, at an address that cuBLAS cannot use.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
if jax.__version_info__ >= (0, 10):  # this option ends the process in JAX 0.5
    GPU_OPTIONS["xla_disable_hlo_passes"] = "triton-softmax-rewriter"  # which fails on attention
_LIGHT_STEPS_AT_ONCE = 4  # on a GPU. More are hardly faster, and take longer to compile
_LEAST_PINNED_BYTES = 1 << 19
_TEMPORARY_BYTES = 50 << 20  # far more than the programs that make first weights


def configure(threads: int | None, *, use_gpu: bool) -> None:
    """JAX takes its threads from a variable, which `startup` has set."""
    # Updates are so small that dispatching them to another thread slows them.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not use_gpu:
        jax.config.update("jax_platforms", "cpu")  # which holds if no device has started yet
        if jax.devices()[0].platform != "cpu":
            jax.config.update("jax_default_device", jax.devices("cpu")[0])


def gpu_name() -> str | None:
    return str(device.device_kind) if (device := _device()).platform == "gpu" else None


def _device() -> Any:
    with jax.ensure_compile_time_eval():  # as a function that is being traced may ask
        (device,) = jax.device_put(np.zeros(())).devices()
    return device


def gpu_memory() -> int:
    return 0 if gpu_name() is None else int((_device().memory_stats() or {}).get("bytes_limit", 0))


_put = jax.jit(lambda values, indices, rows: values.at[indices].set(rows), donate_argnums=0)
_take = jax.jit(lambda values, indices: values[indices])


class DeviceArray:
    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._values = jax.numpy.zeros(shape, dtype)

    def put(self, indices: Array, rows: Array) -> None:
        self._values = _put(self._values, indices, rows)

    def take(self, indices: Array) -> Tensor:
        return _take(self._values, indices)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    *,
    reverse: bool = False,
    outputs: int = 1,
    is_light: bool = False,
) -> tuple[Any, Any]:
    unroll = _LIGHT_STEPS_AT_ONCE if is_light and gpu_name() else 1
    return jax.lax.scan(step, carry, inputs, reverse=reverse, unroll=unroll)


def cond(condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return jax.lax.cond(condition, if_true, if_false)


def normal(shape: tuple[int, ...], key: Tensor, count: Tensor) -> Tensor:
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


@contextlib.contextmanager
def building(identity: object) -> Iterator[None]:
    """JAX compiles each operation that makes a first weight, which takes seconds in all."""
    if not cache.is_usable() or not _has_temporary_room():
        yield
        return
    name = cache.name_for(cache.machine(), JaxProgram.options(), identity)
    known = pickle.loads(stored) if (stored := cache.read(name)) else {}
    with tempfile.TemporaryDirectory() as folder, _keeping_programs_in(folder):
        with contextlib.suppress(OSError):  # it compiles what it does not find
            for file, content in known.items():
                with storage.replacing(Path(folder, file)) as draft:
                    draft.write_bytes(content)
        yield
        added = {x.name: x.read_bytes() for x in Path(folder).iterdir() if x.name not in known}
    if added and _has_temporary_room():
        cache.write(name, pickle.dumps(known | added))


def _has_temporary_room() -> bool:
    """Without room, JAX warns of each program, and leaves a part of its file."""
    with contextlib.suppress(OSError):
        is_unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
        return is_unlimited and shutil.disk_usage(tempfile.gettempdir()).free >= _TEMPORARY_BYTES
    return False


@contextlib.contextmanager
def _keeping_programs_in(folder: str) -> Iterator[None]:
    own = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    own["jax_persistent_cache_enable_xla_caches"] = "none"  # or `folder` would be in JAX's keys
    before = {name: jax.config.values[name] for name in own}

    def use(options: Mapping[str, object]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        reset_cache()

    use(own)
    try:
        yield
    finally:
        use(before)


class JaxProgram:
    """See `compiling.Program`."""

    def __init__(self, text: bytes | None, lowered: Any = None, executable: Any = None) -> None:
        self.text, self._lowered, self._executable = text, lowered, executable
        self._stored: bytes | None = None

    @classmethod
    def trace(
        cls, function: Callable[..., Any], inputs: list[Any], *, xla: bool, for_later_runs: bool
    ) -> JaxProgram:
        """JAX has no compiler but XLA."""
        lowered = jax.jit(function, keep_unused=True).lower(*inputs)
        text = lowered.as_text().encode()
        return cls(None if b"callback" in text else text, lowered)

    @classmethod
    def load(cls, stored: bytes) -> JaxProgram:
        arguments = pickle.loads(stored)
        devices = [_device()]
        return cls(None, executable=deserialize_and_load(*arguments, execution_devices=devices))

    def store(self) -> bytes | None:
        stored, self._stored = self._stored, None
        return stored

    @staticmethod
    def options() -> tuple[object, ...]:
        device = _device()
        hardware = device.id, device.device_kind, device.client.platform_version, os.cpu_count()
        config = sorted((name, str(value)) for name, value in jax.config.values.items())
        return jax.__version__, version("jaxlib"), hardware, config

    @staticmethod
    def type_of(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.dtype, None

    @staticmethod
    def as_floats(words: Tensor) -> Tensor:
        return jax.lax.bitcast_convert_type(words, np.float32)

    def __call__(self, inputs: list[Any]) -> list[Tensor]:
        if self._executable is None:
            options = GPU_OPTIONS if gpu_name() else None
            self._executable, self._lowered = self._lowered.compile(options), None
            # Not every device or operation can be stored, and a sort only before it has run.
            with contextlib.suppress(ValueError, RuntimeError):
                self._stored = self.text and pickle.dumps(serialize(self._executable))
        outputs: list[Tensor] = self._executable(*inputs)
        return outputs


PROGRAM = JaxProgram


def to_numpy(tensor: Tensor) -> Array:
    """A GPU writes to pinned memory several times as fast as to any other."""
    if _is_large_and_on_a_gpu(tensor):
        tensor = jax.device_put(tensor, tensor.sharding.with_memory_kind("pinned_host"))
    return np.asarray(tensor)


def _is_large_and_on_a_gpu(x: Tensor) -> bool:
    return x.nbytes >= _LEAST_PINNED_BYTES and getattr(x.device, "platform", None) == "gpu"
