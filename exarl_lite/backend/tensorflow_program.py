"""A compiled program on TensorFlow, which can be stored and loaded. See `compiling.Program`.

It is called by name, which skips TensorFlow's layers of Python. XLA can keep machine code only as
files in one folder for each process, and fails if it cannot write there. So that folder is in
TensorFlow's file system in memory. A program's files are in it only during its first call. Between
runs they are in the cache, which has checksums.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_call_module
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.framework.ops import EagerTensor

from exarl_lite.backend import cache
from exarl_lite.trajectory import Tensor
from exarl_lite.variables import set_to

_PLACEHOLDER = "exarl_lite"  # the prefix of the functions' names, until their hash is known
_FOLDER_FLAG, _XLAS_FOLDER = "--tf_xla_persistent_cache_directory", "ram://exarl_lite-xla"
_CALL_VERSION = 9  # of XlaCallModule


class TensorFlowProgram:
    def __init__(
        self, text: bytes | None, make: Callable[[], Any], files: dict[str, bytes] | None = None
    ) -> None:
        """At the first call, `make` gives a concrete function or a `_Registered`."""
        self.text, self._files = text, files or {}
        self._make: Callable[[], Any] | None = make
        self._context = context.context()
        self._context.ensure_initialized()

    @classmethod
    def trace(
        cls, function: Callable[..., Any], inputs: list[Any], *, xla: bool, for_later_runs: bool
    ) -> TensorFlowProgram:
        context.ensure_initialized()
        traced, tensors = tf.function(function, jit_compile=xla, autograph=False), _tensors(inputs)
        concrete = traced.get_concrete_function(*tensors)
        if (text := _text_of(concrete)) is None:
            return cls(None, lambda: concrete)
        if xla and for_later_runs:
            return cls(text, lambda: _registered(_as_one_operation(traced, tensors)))
        return cls(text, lambda: _registered(text))

    @classmethod
    def load(cls, stored: bytes) -> TensorFlowProgram:
        text, files = pickle.loads(stored)
        return cls(text, lambda: _registered(text), files)

    def store(self) -> bytes | None:
        """There are no files if this process has compiled the program before, or if XLA had read
        its flags before `start_xla`. Stored without them, it would be compiled in every run.
        """
        files, self._files, function = self._files, {}, self._function
        return pickle.dumps((function.text, files)) if files or not function.uses_xla else None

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
            is_op_determinism_enabled(),
        )

    @staticmethod
    def type_of(tensor: Tensor) -> tuple[Any, ...]:
        return tensor._datatype_enum(), tensor._shape_tuple()

    @staticmethod
    def as_floats(words: Tensor) -> Tensor:
        return tf.bitcast(words, tf.float32)

    def __call__(self, inputs: list[Any]) -> list[Tensor]:
        if self._make is None:
            return self._run(inputs)
        self._function = function = self._make()
        self._name, self._captured = function.name, function.captured_inputs
        self._outputs, self._make = len(function.outputs), None
        self._uses_xla = getattr(function, "uses_xla", False)
        if not self._uses_xla:
            return self._run(inputs)
        with _in_xlas_folder(self._files) as self._files:
            return self._run(inputs)

    def _run(self, inputs: list[Any]) -> list[Tensor]:
        given = _tensors(inputs) + self._captured
        if not self._uses_xla:
            return self._context.call_function(self._name, given, self._outputs) or []
        # That call also passes options for graphs, which XLA ignores and which are slow to read.
        results: list[Tensor] = execute.execute(self._name, self._outputs, given, (), self._context)
        return results


def _as_one_operation(traced: Any, tensors: list[Tensor]) -> bytes:
    """TensorFlow translates a graph for XLA in every run, even one whose machine code it has. That
    takes seconds, so this gives the text of a function that holds the translation.
    """
    module = traced.experimental_get_compiler_ir(*tensors)("stablehlo_serialized")
    outputs = traced.get_concrete_function(*tensors).outputs
    shapes, dtypes = [x.shape for x in outputs], [x.dtype for x in outputs]
    on_any_device = {"platforms": ["CPU"], "disabled_checks": ["platform"]}

    def call(*inputs: Tensor) -> Any:
        given = [x for x in inputs if x.shape.num_elements()]  # XLA has made the others constants
        return xla_call_module(given, _CALL_VERSION, module, shapes, dtypes, **on_any_device)

    concrete = tf.function(call, jit_compile=True, autograph=False).get_concrete_function(*tensors)
    text = _text_of(concrete)
    assert text is not None
    return text


def _tensors(inputs: list[Any]) -> list[Tensor]:
    """Arrays are copied, as a tensor may share their memory. No device is given, as TensorFlow
    would run an operation to place each tensor, and the call places them anyway.
    """
    return [EagerTensor(x.copy(), None, None) if isinstance(x, np.ndarray) else x for x in inputs]


def _text_of(concrete: Any) -> bytes | None:
    """The function and all that it calls, without the numbers that count a process's traces.

    None if it needs a variable or a Python function of this process.
    """
    if concrete.captured_inputs:
        return None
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
    return bytes(library.SerializeToString(deterministic=True))


def _called_by(node: Any) -> Iterator[Any]:
    for _, value in sorted(node.attr.items()):
        yield from [value.func] if value.HasField("func") else value.list.func


def _rename(library: Any, prefix: str) -> None:
    names = {x.signature.name: f"{prefix}_{i}" for i, x in enumerate(library.function)}
    for function in library.function:
        function.signature.name = names[function.signature.name]
        for index, argument in enumerate(function.signature.input_arg):
            if "___redundant_placeholder" in argument.name:  # it has the function's name in it
                argument.name = f"unused_{index}"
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
        self.text, self.name = text, main.signature.name.encode()
        self.outputs = range(len(main.signature.output_arg))
        self.captured_inputs: list[Tensor] = []
        self.uses_xla = main.attr["_XlaMustCompile"].b


_in_use = weakref.WeakValueDictionary[bytes, _Registered]()


def _registered(text: bytes) -> _Registered:
    return _in_use.get(text) or _in_use.setdefault(text, _Registered(text))


@contextlib.contextmanager
def _in_xlas_folder(files: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
    """Inside `with`, XLA finds these `files`. Afterwards, the yielded dict has those it added."""
    gfile, added = tf.io.gfile, dict[str, bytes]()

    def take_all() -> dict[str, bytes]:
        found = {}
        for path in gfile.glob(f"{_XLAS_FOLDER}/*"):
            with gfile.GFile(path, "rb") as file:
                found[path.removeprefix(f"{_XLAS_FOLDER}/")] = file.read()
            gfile.remove(path)
        return found

    take_all()  # which the user's own functions have left
    for name, content in files.items():
        with gfile.GFile(f"{_XLAS_FOLDER}/{name}", "wb") as file:
            file.write(content)
    try:
        yield added
    finally:
        added |= {name: content for name, content in take_all().items() if name not in files}


def start_xla() -> None:
    """XLA reads its flags once, when TensorFlow first looks for devices."""
    flags = os.environ.get("TF_XLA_FLAGS", "").strip()
    names_a_file = bool(flags) and not flags.startswith("--")
    if cache.is_usable() and not names_a_file and _FOLDER_FLAG not in flags:
        with set_to({"TF_XLA_FLAGS": f"{flags} {_FOLDER_FLAG}={_XLAS_FOLDER}"}):
            tf.config.list_physical_devices()
