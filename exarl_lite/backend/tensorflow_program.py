"""A compiled program on TensorFlow, which can be stored and loaded. See `compiling.Program`.

It is called by name, which skips TensorFlow's layers of Python. XLA keeps machine code only as files
in one folder for each process. So a program's files are in that folder only during its first call,
and the cache, which has checksums, keeps them between runs.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_call_module
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from exarl_lite.trajectory import Tensor
from exarl_lite.variables import set_to

_PLACEHOLDER = "exarl_lite"  # the prefix of the functions' names, until their hash is known
_CALL_VERSION = 9  # of XlaCallModule
_XLAS_FILES = "xla_compile_cache_*.pb"


class TensorFlowProgram:
    def __init__(self, text: bytes | None, files: dict[str, bytes], concrete: Any = None) -> None:
        """It runs the `concrete` function only if there is no `text`."""
        self.text, self._files, self._has_run = text, files, False
        self._context = context.context()
        self._context.ensure_initialized()
        self._function = concrete if text is None else _registered(text)
        self._name, self._captured = self._function.name, self._function.captured_inputs
        self._outputs = len(self._function.outputs)

    @classmethod
    def trace(
        cls, function: Callable[..., Any], inputs: list[Any], *, xla: bool, for_later_runs: bool
    ) -> TensorFlowProgram:
        traced = tf.function(function, jit_compile=xla, autograph=False)
        concrete = traced.get_concrete_function(*(tensors := _tensors(inputs)))
        if xla and for_later_runs and not concrete.captured_inputs:
            module = traced.experimental_get_compiler_ir(*tensors)("stablehlo_serialized")
            concrete = _as_one_operation(module, concrete.outputs).get_concrete_function(*tensors)
        return cls(_text_of(concrete), {}, concrete)

    @classmethod
    def load(cls, stored: bytes) -> TensorFlowProgram:
        return cls(*pickle.loads(stored))

    def store(self) -> bytes | None:
        """There are no files if this process has compiled the program before, or if XLA had read
        its flags before `start_xla`. Stored without them, it would be compiled in every run.
        """
        files, self._files = self._files, {}
        return pickle.dumps((self.text, files)) if files or not self._function.uses_xla else None

    @staticmethod
    def options() -> tuple[object, ...]:
        config, gpus = tf.config, tf.config.get_visible_devices("GPU")
        return (
            tf.version.GIT_VERSION,
            tf.__version__,
            sorted(tf.sysconfig.get_build_info().items()),
            [sorted(config.experimental.get_device_details(gpu).items()) for gpu in gpus],
            config.threading.get_intra_op_parallelism_threads() or os.cpu_count(),
            config.experimental.tensor_float_32_execution_enabled(),
        )

    @staticmethod
    def type_of(tensor: Tensor) -> tuple[Any, ...]:
        return tensor._datatype_enum(), tensor._shape_tuple()

    @staticmethod
    def as_floats(words: Tensor) -> Tensor:
        return tf.bitcast(words, tf.float32)

    def __call__(self, inputs: list[Any]) -> list[Tensor]:
        if self._has_run:
            return self._run(inputs)
        with _shared_with_xla(self._files):
            outputs, self._has_run = self._run(inputs), True
        return outputs

    def _run(self, inputs: list[Any]) -> list[Tensor]:
        given = _tensors(inputs) + self._captured
        return self._context.call_function(self._name, given, self._outputs) or []


def _as_one_operation(module: bytes, outputs: list[Tensor]) -> Any:
    """TensorFlow translates a graph for XLA in every run, even one whose machine code it has. That
    takes seconds, so a program holds the translation: a `module` of StableHLO.
    """
    shapes, dtypes = [x.shape for x in outputs], [x.dtype for x in outputs]
    on_any_device = {"platforms": ["CPU"], "disabled_checks": ["platform"]}

    def call(*inputs: Tensor) -> list[Tensor]:
        given = [x for x in inputs if x.shape.num_elements()]  # XLA has made the others constants
        return xla_call_module(given, _CALL_VERSION, module, shapes, dtypes, **on_any_device)

    return tf.function(call, jit_compile=True, autograph=False)


def _tensors(inputs: list[Any]) -> list[Tensor]:
    """Arrays are copied, as a tensor may share their memory. No device is given, as TensorFlow
    would run an operation to place each tensor, and the call places them anyway.
    """
    return [EagerTensor(x.copy(), None, None) if isinstance(x, np.ndarray) else x for x in inputs]


def _text_of(concrete: Any) -> bytes | None:
    """The function and all that it calls, without the numbers that count a process's traces."""
    known = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
    library, names = FunctionDefLibrary(), {concrete.function_def.signature.name: None}
    library.function.append(concrete.function_def)
    index = 0
    while index < len(library.function):
        for node in library.function[index].node_def:
            if "PyFunc" in node.op:
                return None
            node.attr.pop("_gradient_op_type", None)
            node.ClearField("experimental_debug_info")
            for name in (node.op, *(x.name for x in _called_by(node))):
                if name in known and name not in names:
                    names[name] = None
                    library.function.append(known[name])
        index += 1
    _rename(library, _PLACEHOLDER)
    return None if concrete.captured_inputs else library.SerializeToString(deterministic=True)


def _called_by(node: Any) -> Iterator[Any]:
    for _, value in sorted(node.attr.items()):
        yield from [value.func] if value.HasField("func") else value.list.func


def _rename(library: Any, prefix: str) -> None:
    names = {x.signature.name: f"{prefix}_{i}" for i, x in enumerate(library.function)}
    for function in library.function:
        function.signature.name = names[function.signature.name]
        for node in function.node_def:
            node.op = names.get(node.op, node.op)
            for called in _called_by(node):
                called.name = names.get(called.name, called.name)


class _Registered:
    """A stored function, which TensorFlow knows by a hash for as long as this object lives."""

    def __init__(self, text: bytes) -> None:
        library, runtime = FunctionDefLibrary.FromString(text), context.context()
        _rename(library, f"{_PLACEHOLDER}_{hashlib.sha256(text).hexdigest()[:32]}")
        for function in reversed(library.function):
            if not runtime.has_function(function.signature.name):
                runtime.add_function_def(function)
            weakref.finalize(self, runtime.remove_function, function.signature.name).atexit = False
        main = library.function[0]
        self.name = main.signature.name.encode()
        self.outputs = range(len(main.signature.output_arg))
        self.captured_inputs: list[Tensor] = []
        self.uses_xla = main.attr["_XlaMustCompile"].b


_in_use = weakref.WeakValueDictionary[bytes, _Registered]()


def _registered(text: bytes) -> _Registered:
    return _in_use.get(text) or _in_use.setdefault(text, _Registered(text))


@functools.cache
def _xlas_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="exarl_lite-xla-", ignore_cleanup_errors=True)


def start_xla() -> None:
    """XLA reads its flags once, when TensorFlow first looks for devices."""
    own = f'--tf_xla_persistent_cache_directory="{_xlas_folder().name}"'
    with set_to({"TF_XLA_FLAGS": f"{os.environ.get('TF_XLA_FLAGS', '')} {own}"}):
        tf.config.list_physical_devices()


@contextlib.contextmanager
def _shared_with_xla(files: dict[str, bytes]) -> Iterator[None]:
    """XLA finds the `files` inside `with`. Afterwards they are replaced by any that it wrote."""
    folder, given = Path(_xlas_folder().name), set(files)
    folder.mkdir(0o700, exist_ok=True)
    try:
        while files:
            name, content = files.popitem()
            (folder / name).write_bytes(content)
        yield
        files |= {x.name: x.read_bytes() for x in folder.glob(_XLAS_FILES) if x.name not in given}
    finally:
        for path in folder.glob(_XLAS_FILES):
            path.unlink(missing_ok=True)
