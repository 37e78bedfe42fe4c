"""Finds the variable, or the entry of an array, that a name in an `FMU`'s arguments means."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.fmu.archive import Model
from exarl_lite.envs.fmu.messages import Variable
from exarl_lite.errors import UsageError

_ENTRY = re.compile(r"(.+)\[(\d+(?:, ?\d+)*)\]")
_FLOATS = ("Real", "Float32", "Float64")
_NOT_NUMBERS = ("String", "Binary", "Clock")
_MOST_LISTED = 40
_CAUSALITIES = {
    "input": "an input",
    "output": "an output",
    "parameter": "a parameter",
    "structuralParameter": "a structural parameter",
    "calculatedParameter": "a calculated parameter",
    "local": "a local variable",
    "independent": "the time",
}


class Use(NamedTuple):
    """Which variables an argument may name."""

    argument: str
    allows: Callable[[Any], bool]
    usual: str  # the causality that messages list first


def is_number(declared: Any) -> bool:
    return declared.type not in _NOT_NUMBERS


def is_float(declared: Any) -> bool:
    return declared.type in _FLOATS


def has_start_value(declared: Any) -> bool:
    is_given = declared.causality == "input" or declared.initial in ("exact", "approx")
    return is_given and declared.variability != "constant" and declared.type not in _NOT_NUMBERS[1:]


def nearest_value(declared: Any) -> Callable[[float], Any]:
    """Returns a function that gives the nearest value that the variable can hold."""
    if is_float(declared):
        return float
    if declared.type == "Boolean":
        return lambda number: number >= 0.5
    if items := [int(x.value) for x in getattr(declared.declaredType, "items", ())]:
        return lambda number: min(items, key=lambda item: abs(item - number))
    limits = np.iinfo(declared.type.lower() if declared.type[-1].isdigit() else "int32")
    return lambda number: min(max(round(number), limits.min), limits.max)


class Selection(NamedTuple):
    """A whole variable, or one entry of an array."""

    declared: Any  # FMPy's description of it
    variable: Variable
    entries: list[int]  # as if the array were flat
    names: list[str]  # one for each entry
    is_array: bool


class Variables:
    """A model's variables. `sizes` has the values that were given to structural parameters."""

    def __init__(self, model: Model, sizes: Mapping[int, int]) -> None:
        self._model, self._sizes = model, sizes

    def select(self, name: str, use: Use) -> Selection:
        known, index = self._model.variables, None
        declared = known.get(name)
        entry = _ENTRY.fullmatch(name)
        if declared is None and entry and entry[1] in known and known[entry[1]].dimensions:
            declared, index = known[entry[1]], tuple(int(x) - 1 for x in entry[2].split(","))
        if declared is None or not use.allows(declared):
            raise self._wrong_name(name, declared, use)
        shape = tuple(map(self._size, declared.dimensions))
        variable = Variable(declared.valueReference, self._type(declared), math.prod(shape))
        if index is None:
            names = [_entry_name(name, x) for x in np.ndindex(shape)] if shape else [name]
            return Selection(declared, variable, list(range(variable.size)), names, bool(shape))
        try:
            flat = int(np.ravel_multi_index(index, shape))
        except (ValueError, TypeError):
            first = _entry_name(declared.name, [0] * len(shape))
            last = _entry_name(declared.name, [size - 1 for size in shape])
            raise UsageError(
                f"{use.argument} names {name!r}, but the entries of {declared.name} in the FMU "
                f"{self._model.path.name} go from {first} to {last}."
            ) from None
        return Selection(declared, variable, [flat], [name], is_array=False)

    def _size(self, dimension: Any) -> int:
        if dimension.start is not None:
            return int(dimension.start)
        return self._sizes.get(dimension.valueReference, int(dimension.variable.start))

    def _type(self, declared: Any) -> str:
        if declared.type != "Enumeration":
            return declared.type
        return "Integer" if self._model.binary.version == 2 else "Int64"

    def _wrong_name(self, name: str, declared: Any, use: Use) -> UsageError:
        allowed = [x for x in self._model.variables.values() if use.allows(x)]
        right = [x.name for x in sorted(allowed, key=lambda x: x.causality != use.usual)]
        fmu = f"the FMU {self._model.path.name}"
        if declared is None:
            problem = f"{fmu} has no such variable"
        elif is_number(declared):
            kind = _CAUSALITIES.get(declared.causality, declared.causality)
            kind = "a constant" if declared.variability == "constant" else kind
            problem = f"that is {kind} of {fmu}"
        else:
            problem = f"that is a {declared.type} of {fmu}, and no number"
        by_lower_case = {x.lower(): x for x in reversed(right)}
        nearest = difflib.get_close_matches(name[:200].lower(), by_lower_case, n=1)
        hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
        more = f" and {len(right) - _MOST_LISTED:,} more" * (len(right) > _MOST_LISTED)
        listed = ", ".join(right[:_MOST_LISTED]) + more
        choices = f"It can name {listed}." if right else "The FMU has no variable that it can name."
        return UsageError(f"{use.argument} names {name!r}, but {problem}.{hint} {choices}")


def _entry_name(name: str, index: Any) -> str:
    """Entries count from 1, as in Modelica and in the names that FMI 2 gives them."""
    return f"{name}[{','.join(str(i + 1) for i in index)}]"
