"""Turns an action into the values of an FMU's inputs, and its variables into an observation."""

from __future__ import annotations

import contextlib
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.fmu.messages import Values, Variable
from exarl_lite.envs.fmu.parameters import Parameters, StartValues
from exarl_lite.envs.fmu.variables import Selection, Use, is_number, nearest_value
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

REWARD = "reward"  # the name of a variable that is the model's own reward


class Inputs:
    def __init__(self, given: Any, parameters: Parameters) -> None:
        if not (isinstance(given, Mapping) and given):
            raise UsageError(
                'inputs must give each input with its range, such as {"valve": [0, 1]}, '
                f"but is {reprlib.repr(given)}."
            )
        use = Use("inputs", lambda x: x.causality == "input" and is_number(x), "input")
        selected = [parameters.variables.select(str(name), use) for name in given]
        self.names = _names_of(selected, "inputs")
        self.low, self.high = np.hstack(list(map(_bounds, selected, given, given.values())))
        self._entries = [
            (x.variable, entry, nearest_value(x.declared)) for x in selected for entry in x.entries
        ]
        counts = Counter(variable for variable, _, _ in self._entries)
        # The entries of an array that are no actions keep their start values.
        self._usual = {
            x.variable: [0] * size if counts[x.variable] == size else parameters.start_of(x)
            for x in selected
            for size in [x.variable.size]
        }

    def values(self, action: Array, start: StartValues) -> tuple[Values, Array]:
        """Also returns the action as it is applied: within its bounds, and rounded if need be."""
        values = {x: list(start.get(x, usual)) for x, usual in self._usual.items()}
        applied = np.clip(action, self.low, self.high).tolist()
        for index, (variable, entry, nearest) in enumerate(self._entries):
            applied[index] = values[variable][entry] = nearest(applied[index])
        return list(values.items()), np.array(applied, np.float64)


class Readings:
    """The worker sends all the `variables` as one vector. The other attributes index that."""

    def __init__(self, outputs: Any, info: Any, parameters: Parameters, *, reward: bool) -> None:
        def is_observable(declared: Any) -> bool:
            """An input is, if `parameters` sets it, as it may a set point."""
            is_open = declared.causality == "input" and declared.valueReference not in set_inputs
            return is_number(declared) and not is_open

        set_inputs = {x.reference for x, kind in parameters.causality.items() if kind == "input"}
        select, logged = parameters.variables.select, Use("info", is_number, "output")
        observable = Use("outputs", is_observable, "output")
        observed = [select(name, observable) for name in _listed(outputs, "outputs")]
        reported = [select(name, logged) for name in _listed(info, "info")]
        own = [select(REWARD, logged)] if reward else []
        self._starts: dict[Variable, int] = {}
        self.size = 0
        self.names = _names_of(observed, "outputs")
        self.observation = np.array(self._indices(observed))
        names = (name for x in reported for name in x.names)
        self.info = dict(zip(names, self._indices(reported), strict=True))
        self.reward = self._indices(own)[0] if own else None
        self.variables = list(self._starts)

    def _indices(self, selected: Sequence[Selection]) -> list[int]:
        for variable in (x.variable for x in selected):
            if variable not in self._starts:
                self._starts[variable], self.size = self.size, self.size + variable.size
        return [self._starts[x.variable] + entry for x in selected for entry in x.entries]


def _listed(given: Any, argument: str) -> Sequence[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)):
        raise UsageError(f"{argument} must be a list of names, but is {reprlib.repr(given)}.")
    return names


def _names_of(selected: Sequence[Selection], argument: str) -> list[str]:
    names = [name for x in selected for name in x.names]
    if not names:
        raise UsageError(f"{argument} must name at least one number of the FMU.")
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise UsageError(f"{argument} names {name} twice.")
    return names


def _bounds(selection: Selection, name: str, given: Any) -> Array:
    """Returns (2, entries). For an array, each bound is one number or has the array's size."""
    with contextlib.suppress(TypeError, ValueError):
        size = len(selection.entries)
        low, high = (np.broadcast_to(np.ravel(np.array(x, float)), size) for x in given)
        if not isinstance(given, str) and np.isfinite([low, high]).all() and (low < high).all():
            return np.stack([low, high])
    raise UsageError(
        f"inputs gives {name} the range {reprlib.repr(given)}. It should be [low, high]: two "
        "finite numbers, with low below high."
    )
