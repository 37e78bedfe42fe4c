"""An `FMU`'s `parameters`: an episode's start values, which are fixed or drawn from its seed."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import paths
from exarl_lite.envs.fmu.archive import Model
from exarl_lite.envs.fmu.messages import Experiment, Variable
from exarl_lite.envs.fmu.variables import (
    Selection,
    Use,
    Variables,
    has_start_value,
    is_float,
    is_number,
    nearest_value,
)
from exarl_lite.errors import UsageError

_USE = Use("parameters", has_start_value, "parameter")
_STRUCTURAL = "structuralParameter"

StartValues = dict[Variable, list[Any]]


class Parameters:
    """A text that names a file in one of `folders` is made absolute, as the FMU runs elsewhere."""

    def __init__(self, model: Model, given: Any, folders: Sequence[Path]) -> None:
        if not isinstance(given, Mapping):
            raise UsageError(
                'parameters must be an object, such as {"tank.area": 2}, '
                f"but is {reprlib.repr(given)}."
            )
        self._folders, named = folders, dict(_flattened(given))
        self._fixed: StartValues = {}
        self._ranges: list[tuple[Selection, Any, Any]] = []
        self.causality: dict[Variable, str] = {}  # of each variable that is given a value
        self.variables = Variables(model, {})
        for name, value in named.items():
            if getattr(model.variables.get(name), "causality", None) == _STRUCTURAL:
                self._add(self.variables.select(name, _USE), value)
        sizes = {x.reference: y[0] for x, y in self._fixed.items() if x.type == "UInt64"}
        self.variables = Variables(model, sizes)
        selected = [(self.variables.select(name, _USE), value) for name, value in named.items()]
        for selection, value in sorted(selected, key=lambda x: not x[0].is_array):
            self._add(selection, value)  # single entries come last, so that they override

    def _add(self, selection: Selection, value: Any) -> None:
        declared, variable = selection.declared, selection.variable
        self.causality[variable] = declared.causality
        is_list = isinstance(value, list | tuple | np.ndarray)
        values = np.array(value if is_list else [value], object).ravel().tolist()
        values = [self._checked(selection, x) for x in values]
        if is_list and not selection.is_array:
            self._ranges.append((selection, *_ends(selection, values)))
            values = values[:1]
        elif not is_list:
            values *= len(selection.entries)
        elif len(values) != variable.size:
            raise UsageError(
                f"parameters gives {declared.name} {len(values)} values, but it has "
                f"{variable.size} entries. To draw one of them, name that entry alone."
            )
        whole = self._fixed[variable] = self.start_of(selection)
        for entry, x in zip(selection.entries, values, strict=True):
            whole[entry] = x

    def start_of(self, selection: Selection) -> list[Any]:
        """The variable's values, of which the caller will replace the selected ones."""
        declared, size = selection.declared, selection.variable.size
        if selection.variable in self._fixed:
            return list(self._fixed[selection.variable])
        if len(selection.entries) == size:
            return [None] * size
        words = (declared.start or "").split()
        if len(words) not in (1, size) or not is_number(declared):
            raise UsageError(
                f"{selection.names[0]} is one of {size} entries, and the FMU has no start values "
                f"for the others. Give all of {declared.name} in parameters too."
            )
        convert = nearest_value(declared)
        values = [convert(float({"true": 1, "false": 0}.get(x, x))) for x in words]
        return values * (size // len(words))

    def _checked(self, selection: Selection, value: Any) -> Any:
        declared, wanted = selection.declared, "a finite number"
        if not is_number(declared):
            if isinstance(value, str | Path):
                return str(paths.resolve_path(value, *self._folders, exists=os.path.isfile))
            wanted = "a text"
        elif isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
            number = int(value) if isinstance(value, numbers.Integral | np.bool_) else float(value)
            if (nearest := nearest_value(declared)(number)) == number or is_float(declared):
                return nearest
            wanted = f"a value of its type, {declared.type}. The nearest is {nearest}"
        name = declared.name if selection.is_array else selection.names[0]
        raise UsageError(f"parameters gives {name} {reprlib.repr(value)}, which is not {wanted}.")

    def draw(self, rng: np.random.Generator) -> tuple[StartValues, dict[str, Any]]:
        """Returns all the start values, and by name those that were drawn."""
        values, drawn = {x: list(y) for x, y in self._fixed.items()}, {}
        # A stream for each name, so that fixing one parameter leaves the others' draws alone.
        seed = int(rng.integers(2**63))
        for selection, low, high in self._ranges:
            (name,), (entry,) = selection.names, selection.entries
            own = np.random.default_rng([seed, *name.encode()])
            if is_float(selection.declared):
                number = own.uniform(low, high)
            else:
                number = low + int(own.integers(high - low, endpoint=True, dtype=np.uint64))
            drawn[name] = nearest_value(selection.declared)(number)
            values[selection.variable][entry] = drawn[name]
        return values, drawn

    def applied_to(self, experiment: Experiment, values: StartValues) -> Experiment:
        """The standard allows each causality to be set at another stage of the start."""
        stages: dict[str, list[Any]] = {_STRUCTURAL: [], "input": [], "": []}
        for variable, entries in values.items():
            stages.get(self.causality[variable], stages[""]).append((variable, entries))
        return experiment._replace(
            structural_parameters=stages[_STRUCTURAL],
            start_values=stages[""],
            first_inputs=stages["input"],
        )


def _ends(selection: Selection, values: list[Any]) -> tuple[Any, Any]:
    declared, name = selection.declared, selection.names[0]
    if declared.causality == _STRUCTURAL or not is_number(declared):
        raise UsageError(f"parameters gives {name} a list, but it cannot be drawn. Give one value.")
    if len(values) != 2 or not 0 <= values[1] - values[0] < math.inf:
        raise UsageError(
            f"parameters gives {name} {reprlib.repr(values)}. Give one value, or [low, high] to "
            "draw one for each episode."
        )
    return values[0], values[1]


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"tank": {"area": 2}} means tank.area, which is how `env_ranges` spells it."""
    for name, value in given.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
