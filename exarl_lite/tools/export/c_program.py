"""Collects the statements, constants and local arrays of one C function."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_PER_LINE = 6
# Bytes of stack besides the arrays: for each statement's index, an array's alignment, and calls.
_PER_STATEMENT, _PER_ARRAY, _FOR_CALLS = 8, 64, 1024


class Vector(NamedTuple):
    """Floats in C, in row-major order. As text, it is its pointer."""

    pointer: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return self.pointer

    def part(self, start: int | str, *shape: int) -> Vector:
        return Vector(f"{self} + {start}", shape)

    def at(self, index: object) -> str:
        return f"({self})[{index}]" if " " in self.pointer else f"{self}[{index}]"


def number(value: Any) -> str:
    return f"{float(np.float32(value)):.8e}f"


def in_comment(text: str) -> str:
    return re.sub(r"[^\w .,:()-]", "_", text, flags=re.ASCII)


class Program:
    """The body of one function, the constants that it reads, and the floats that it remembers."""

    def __init__(self) -> None:
        self.constants: list[str] = []
        self.statements: list[str] = []
        self.memory_size = 0
        self._names = self._array_bytes = 0

    @property
    def stack_bytes(self) -> int:
        """An upper bound, as a compiler may let arrays share their place."""
        return self._array_bytes + _PER_STATEMENT * len(self.statements) + _FOR_CALLS

    def emit(self, *lines: str) -> None:
        self.statements += lines

    def call(self, function: str, *arguments: object) -> None:
        self.emit(f"{function}({', '.join(map(str, arguments))});")

    def constant(self, values: Any, about: str, kind: str = "float") -> str:
        written = number if kind == "float" else repr
        name, numbers = self._name("w"), list(map(written, np.ravel(values).tolist()))
        lines = (", ".join(numbers[i : i + _PER_LINE]) for i in range(0, len(numbers), _PER_LINE))
        head = f"/* {in_comment(about)} {np.shape(values)} */\n"
        body = ",\n    ".join(lines)
        self.constants.append(f"{head}static const {kind} {name}[] = {{\n    {body}\n}};")
        return name

    def declare(self, kind: str, name: str, size: int, *, zeroed: bool = False) -> None:
        self.emit(f"{kind} {name}[{size}]{' = {0}' * zeroed};")
        self._array_bytes += size * {"double": 8, "float": 4, "unsigned char": 1}[kind] + _PER_ARRAY

    def local(self, *shape: int, zeroed: bool = False, kind: str = "float") -> Vector:
        self.declare(kind, name := self._name("x"), math.prod(shape), zeroed=zeroed)
        return Vector(name, shape)

    def remembered(self, *shape: int) -> Vector:
        vector = Vector(f"state->memory + {self.memory_size}", shape)
        self.memory_size += vector.size
        return vector

    def fill(self, y: Vector, value: str) -> Vector:
        """`value` is an expression of the index i."""
        self.emit(f"for (int i = 0; i < {y.size}; i++) {y.at('i')} = {value};")
        return y

    def joined(self, pieces: Sequence[Vector]) -> Vector:
        if len(pieces) == 1:
            return pieces[0]
        y, start = self.local(sum(piece.size for piece in pieces)), 0
        for piece in pieces:
            self.fill(y.part(start, piece.size), piece.at("i"))
            start += piece.size
        return y

    def _name(self, letter: str) -> str:
        self._names += 1
        return f"{letter}{self._names}"
