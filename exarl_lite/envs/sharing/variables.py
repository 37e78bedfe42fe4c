"""Finds the Python variables that an env's instances share, and reads their numbers.

These are the module variables, class attributes and closures that the env's code can reach, and
the objects that two instances both hold. Properties are not evaluated.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import gymnasium
import numpy as np

from exarl_lite.trajectory import Array

# These hold no simulator, and have far too many variables to read.
_COMMON_LIBRARIES = sys.stdlib_module_names | {
    *("exarl_lite", "gymnasium", "pettingzoo", "mpi4py", "numpy", "scipy", "pandas", "sklearn"),
    *("jax", "jaxlib", "keras", "tensorflow", "torch", "numba", "matplotlib", "pygame", "cv2"),
    *("PIL", "pytest", "_pytest", "typing_extensions"),
}
_MOST_OBJECTS, _MOST_READ, _MOST_ITEMS, _MOST_ENTRIES = 5000, 2000, 100, 1 << 14
_NUMBERS = (int, float, np.integer, np.floating)
_BUFFERS = (array.array, bytearray, ctypes.Array, ctypes._SimpleCData)
_SEQUENCES = (list, tuple, deque)
_CODE = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType)
_NO_STATE = (*_CODE, str, bytes, bool, property, type(None))


class SharedVariables:
    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.libraries: dict[int, Any] = {}  # loaded by ctypes or cffi
        self._names: set[str] = set()  # all names in the env's code
        self._holders: dict[int, tuple[str, Any]] = {}  # classes, functions, cells and data
        self._first_holds: dict[int, Any] = {}  # the data of the first instance that was searched
        self._first: object = None

    def search(self, layers: list[Any]) -> None:
        """Search breadth first from one instance, given as its wrappers and the inner env."""
        self._first = layers[-1] if self._first is None else self._first
        queue: deque[tuple[str, Any]] = deque()
        seen: dict[int, Any] = {}
        for layer in layers:
            if not _is_library(type(layer).__module__):
                queue.append(("env", layer))
            else:  # a library's wrapper reaches the user's code only through a callable
                seen[id(layer)] = layer
                queue += (x for x in _parts("env", layer) if callable(x[1]))
        while queue and len(seen) < _MOST_OBJECTS:
            name, value = queue.popleft()
            if id(value) not in seen and not _is(value, (*_NUMBERS, str, bytes, type(None))):
                seen[id(value)] = value
                with contextlib.suppress(Exception):  # an odd object must not stop a run
                    queue += self._follow(name, value)
                if not name.startswith("env") or _is(value, _CODE):
                    continue
                if layers[-1] is self._first:
                    self._first_holds[id(value)] = value
                elif id(value) in self._first_holds:
                    self._holders[id(value)] = name, value

    def _follow(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if _is(value, ctypes.CDLL) or type(value).__name__ == "FFILibrary":
            self.libraries[id(value)] = value
        elif _is(value, ctypes._CFuncPtr):  # type: ignore[attr-defined,unused-ignore]
            return [("", value._objects)]  # this holds its library
        elif _is(value, ModuleType):
            if not _is_library(vars(value).get("__name__")):
                self.modules[value.__name__] = value
                return [("", x) for key, x in list(vars(value).items()) if key in self._names]
        elif _is(value, type):
            return self._in_class(value)
        elif _is(value, FunctionType):
            return self._in_function(value)
        elif _is(value, BuiltinFunctionType):
            return [("", sys.modules.get(value.__module__ or ""))]
        elif _is(value, (MethodType, staticmethod, classmethod)):
            return [("", value.__func__), (name, getattr(value, "__self__", None))]
        elif _is(value, property):
            return [("", value.fget), ("", value.fset)]
        elif _is(value, functools.partial):
            return [("", value.func), (name, value.args), (name, value.keywords)]
        elif _is(value, functools._lru_cache_wrapper):
            return [("", value.__wrapped__)]
        else:
            return [("", type(value)), *_parts(name, value)]
        return ()

    def _in_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        if not _is_library(kind.__module__):
            self._holders[id(kind)] = kind.__name__, kind
            yield from (("", x) for x in (*vars(kind).values(), *kind.__bases__))
            yield "", sys.modules.get(kind.__module__)

    def _in_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        module, cells = function.__globals__.get("__name__"), function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                yield "", cell.cell_contents
            if not _is_library(module):
                self._holders[id(cell)] = name, cell
        if _is_library(module):
            return
        self._holders[id(function)] = function.__name__, function
        self._names |= (names := dict.fromkeys(_names_in(function.__code__))).keys()
        yield "", sys.modules.get(str(module))
        package = function.__globals__.get("__package__")
        for name in names:  # a global, or a module that the function imports
            imported = sys.modules.get(name), sys.modules.get(f"{package}.{name}")
            for value in (function.__globals__.get(name), *imported):
                yield "", value
                if _is(value, ModuleType) and not _is_library(vars(value).get("__name__")):
                    yield from (("", vars(value).get(attribute)) for attribute in names)

    def read(self, instances: Iterable[object]) -> dict[str, Array]:
        """Return the numbers by name. `instances` are skipped, as a variable may list them."""
        queue: deque[tuple[str, Any]] = deque()
        for name, holder in self._holders.values():
            with contextlib.suppress(Exception):
                queue += _held_by(name, holder)
        for name, module in self.modules.items():
            own, short = vars(module), name.rpartition(".")[2]
            queue += ((f"{short}.{key}", own[key]) for key in sorted(self._names & own.keys()))
        seen, numbers = set(map(id, instances)), dict[str, Array]()
        while queue and len(seen) + len(numbers) < _MOST_READ:
            name, value = queue.popleft()
            if id(value) in seen or _is(value, _NO_STATE):
                continue
            with contextlib.suppress(Exception):
                if (found := _numbers(value)) is not None:
                    numbers.setdefault(name, found)
                    continue
                seen.add(id(value))
                queue += _parts(name, value)
                if _is(value, (list, deque, dict, set)):
                    numbers[f"len({name})"] = np.array([float(len(value))])
        return numbers


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, which may load what it stands for."""
    return issubclass(type(value), kinds)


def _is_library(module: object) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] in _COMMON_LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
        elif isinstance(inner, str) and inner.isidentifier():  # as for `getattr`
            yield inner


def _held_by(name: str, holder: Any) -> list[tuple[str, Any]]:
    if _is(holder, CellType):
        return [(name, holder.cell_contents)]
    if not _is(holder, (type, FunctionType)):
        return [(name, holder)]
    held = [(f"{name}.{key}", x) for key, x in vars(holder).items() if not key.startswith("__")]
    held = [(key, x) for key, x in held if not _is(x, _NO_STATE)]
    if _is(holder, FunctionType) and holder.__defaults__:
        held += _parts(f"{name}.__defaults__", holder.__defaults__)
    return held


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the first items of a container, or the attributes of an object."""
    kind = type(value)
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        return [(f"{name}[{_key(key, i)}]", x) for i, (key, x) in enumerate(items)]
    if base := next((x for x in _SEQUENCES if issubclass(kind, x)), None):
        first = list(itertools.islice(base.__iter__(value), _MOST_ITEMS))
        return [(f"{name}[{i}]", x) for i, x in enumerate(first)]
    holds_state = SimpleNamespace, gymnasium.Env, gymnasium.vector.VectorEnv
    if _is_library(kind.__module__) and not issubclass(kind, holds_state):
        return []
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        own = object.__getattribute__(value, "__dict__")
        attributes |= own if isinstance(own, Mapping) else {}
    for parent in (x for x in kind.__mro__ if "__slots__" in vars(x)):
        for key, slot in vars(parent).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[key] = slot.__get__(value)
    return [(f"{name}.{key}", x) for key, x in attributes.items()]


def _key(key: Any, position: int) -> str:
    return repr(key) if type(key) in (str, int) else f"item {position}"


def _numbers(value: Any) -> Array | None:
    """Return a copy as floats. A large array is sampled at even intervals."""
    if _is(value, _NUMBERS):
        return np.array([float(value)])
    if _is(value, np.ndarray) and value.dtype.kind in "iufc":
        stride = (value.size // _MOST_ENTRIES) | 1
        return np.asarray(value).flat[::stride].real.astype(float)
    if _is(value, _BUFFERS):
        return _numbers(np.asarray(memoryview(value)))
    if type(value) is list and _MOST_ITEMS < len(value) <= _MOST_ENTRIES:
        return np.array(value) if set(map(type, value)) == {float} else None
    is_tensor = type(value).__module__.partition(".")[0] in ("jaxlib", "torch")
    if is_tensor and hasattr(value, "__array__") and math.prod(value.shape) <= _MOST_ENTRIES:
        return _numbers(np.asarray(value))
    return None
