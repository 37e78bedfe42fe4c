"""Calls a function as a compiled program, which is made once for each set of argument shapes.

Making one has two slow steps, and the cache can spare a run either of them. Tracing turns the
Python function into a program, and is spared if the caller names all that the function depends on.
Compiling turns the program into machine code, and is spared whenever the program is the same.
"""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Callable
from typing import Any, Protocol

import keras
import numpy as np
import optree
from keras import ops

from exarl_lite.backend import cache
from exarl_lite.trajectory import Array, Tensor

_LARGEST_PACKED = 1 << 13  # bytes
_NUMBERS = (float, int, np.generic)
_flatten: Callable[[Any], tuple[list[Any], Any]] = optree.tree_flatten  # far faster than Keras's


class Program(Protocol):
    """A backend's function from a list of arrays or tensors to a list of tensors."""

    text: bytes | None  # what it computes. None if it depends on objects of this process

    @classmethod
    def trace(
        cls, function: Callable[..., Any], inputs: list[Any], *, xla: bool, for_later_runs: bool
    ) -> Program:
        """`function` takes the `inputs` as separate arguments. If later runs will load the program
        without tracing, more work now may be worth a quicker load.
        """

    @classmethod
    def load(cls, stored: bytes) -> Program:
        """The reverse of `store`."""

    @staticmethod
    def options() -> tuple[object, ...]:
        """The backend's versions, device and options, on which a program depends."""

    @staticmethod
    def type_of(tensor: Tensor) -> tuple[Any, ...]:
        """Its dtype and shape, in whichever form is quickest to make and to compare."""

    @staticmethod
    def as_floats(words: Tensor) -> Tensor:
        """The float32 numbers that have the same bits as these int32 numbers."""

    def __call__(self, inputs: list[Any]) -> list[Tensor]: ...

    def store(self) -> bytes | None:
        """With its machine code, which it has after its first call. None if it cannot be stored."""


class Compiled:
    """`function` takes nests of arrays or tensors, and gives a nest of tensors.

    `identity` must differ for any two functions of this package that compute different things from
    the same arguments. Give None for one that runs the user's code. With an identity, the function
    itself may never be called, so it can report to its caller only through its results.
    """

    def __init__(
        self, kind: type[Program], function: Callable[..., Any], *, xla: bool, identity: Any = None
    ) -> None:
        self._kind, self._function, self._xla, self._identity = kind, function, xla, identity
        self._known: dict[tuple[Any, ...], tuple[_Packing, Program, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = _flatten(arguments)
        types, type_of = [structure], self._kind.type_of
        for index, x in enumerate(leaves):
            if isinstance(x, _NUMBERS):
                x = leaves[index] = _as_array(x)
            types += (x.shape, x.dtype) if isinstance(x, np.ndarray) else type_of(x)
        if (known := self._known.get(key := tuple(types))) is None:
            return self._first_call(key, leaves)
        packing, program, results = known
        return results.unflatten(program(packing.pack(leaves)))

    def _first_call(self, types: tuple[Any, ...], leaves: list[Any]) -> Any:
        packing = _Packing(leaves)
        inputs = packing.pack(leaves)
        setting = cache.machine(), self._kind.options(), self._xla, cache.source_hash("backend")
        function_name = None
        if self._identity is not None and (source := cache.source_hash()):
            function_name = cache.name_for(setting, source, _keras(), self._identity, types)

        program, outputs = None, list[Tensor]()
        if function_name and (entry := cache.read(function_name)):
            program_name, results = pickle.loads(entry)
            program, outputs = self._run_stored(program_name, inputs)
        if program is None:
            traced, results = self._trace(packing, types[0], inputs)
            program_name = traced.text and cache.name_for(setting, traced.text)
            program, outputs = self._run_stored(program_name, inputs)
            if program is None:
                program, outputs = traced, traced(inputs)
                if program_name and (stored := traced.store()):
                    cache.write(program_name, stored)
            if function_name and program_name:
                cache.write(function_name, pickle.dumps((program_name, results)))
        self._known[types] = packing, program, results
        return results.unflatten(outputs)

    def _run_stored(self, name: Any, inputs: list[Any]) -> tuple[Program | None, list[Tensor]]:
        """None if there is no such program, or if it fails, as it may after a driver has changed.

        A fault of the function itself then shows when it is compiled again.
        """
        if name and (stored := cache.read(name)):
            with contextlib.suppress(Exception):
                program = self._kind.load(stored)
                return program, program(inputs)
        return None, []

    def _trace(self, packing: _Packing, arguments: Any, inputs: list[Any]) -> tuple[Program, Any]:
        structures = []

        def flat(words: Tensor, *whole: Tensor) -> list[Tensor]:
            leaves = packing.unpack(words, whole, self._kind.as_floats)
            results, structure = _flatten(self._function(*arguments.unflatten(leaves)))
            structures.append(structure)
            return results

        is_known = self._identity is not None
        program = self._kind.trace(flat, inputs, xla=self._xla, for_later_runs=is_known)
        return program, structures[-1]


def _keras() -> tuple[object, ...]:
    config = keras.config
    options = config.floatx(), config.epsilon(), config.image_data_format()
    return keras.__version__, np.__version__, optree.__version__, options


def _as_array(number: Any) -> Array:
    """Python's numbers take 32 bits, as in JAX."""
    return np.array(number, {float: np.float32, int: np.int32}.get(type(number)))


class _Packing:
    """Puts the small arrays among the arguments into one vector of 32-bit words.

    A backend takes tens of microseconds over each argument, which adds up to more than a small
    update takes.
    """

    def __init__(self, leaves: list[Any]) -> None:
        arrays = (i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray))
        small = [i for i in arrays if leaves[i].nbytes <= _LARGEST_PACKED]
        self._floats = [i for i in small if leaves[i].dtype == np.float32]
        self._integers = [i for i in small if np.can_cast(leaves[i].dtype, np.int32)]
        self._packed = {
            i: (leaves[i].shape, leaves[i].dtype) for i in self._floats + self._integers
        }
        self._whole = [i for i in range(len(leaves)) if i not in self._packed]

    def pack(self, leaves: list[Any]) -> list[Any]:
        pieces = [leaves[i].view(np.int32) for i in self._floats]
        pieces += [leaves[i] for i in self._integers]
        words = np.concatenate(pieces or [[]], axis=None, dtype=np.int32, casting="unsafe")
        return [words, *(leaves[i] for i in self._whole)]

    def unpack(
        self, words: Tensor, whole: tuple[Tensor, ...], as_floats: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        leaves, first = dict(zip(self._whole, whole, strict=True)), 0
        for i, (shape, dtype) in self._packed.items():
            piece = ops.slice(words, (first,), (size := math.prod(shape),))
            piece = as_floats(piece) if i in self._floats else ops.cast(piece, dtype.name)
            leaves[i], first = ops.reshape(piece, shape), first + size
        return [leaves[i] for i in sorted(leaves)]
