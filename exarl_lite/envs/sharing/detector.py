"""Tells from the calls that a run makes anyway whether an env keeps state outside its instance.

Common variables are read before and after a call. A fraction that changes is taken for the
simulator's state. So is a whole number that has both risen and fallen, which a counter never does.
"""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.sharing.libraries import Libraries
from exarl_lite.envs.sharing.variables import CommonVariables
from exarl_lite.trajectory import Array

_RISEN, _FALLEN = 1, 2


class Reading(NamedTuple):
    variables: dict[str, Array]
    floats: dict[str, Array]  # by library
    checksums: dict[str, int]  # by library
    clocks: tuple[float, ...]


class SharedStateDetector:
    def __init__(self) -> None:
        self.reason: str | None = None  # to think that instances share state, as a clause
        self.is_strong = False  # both a reset and a step have changed one such variable
        self._variables, self._libraries = CommonVariables(), Libraries()
        self._instances: list[object] = []
        self._directions: dict[str, Array] = {}  # by variable, of each entry
        self._changed_by: dict[str, set[str]] = defaultdict(set)
        self._latest: Reading | None = None

    @property
    def library_with_variables(self) -> str | None:
        return self._libraries.with_variables

    def add(self, layers: list[Any]) -> None:
        self._instances += layers

    def search(self, layers: list[Any]) -> None:
        variables, libraries = self._variables, self._libraries
        variables.search(layers)
        libraries.search(variables.modules.values(), variables.libraries.values())
        if self.reason is None and libraries.with_variables:
            self.reason = f"its library {libraries.with_variables} has static variables"

    def read(self) -> Reading:
        variables, libraries = self._variables.read(self._instances), self._libraries
        clocks = time.time(), time.monotonic(), time.perf_counter()
        return Reading(variables, libraries.floats(), libraries.checksums(), clocks)

    def compare(self, before: Reading, call: str) -> None:
        """After a `call`, which is "reset" or "step"."""
        after, latest = self.read(), self._latest or before
        self._latest = after
        times = list(zip(before.clocks, after.clocks, strict=True))
        for name, new in after.variables.items():
            self._note_directions(name, latest.variables.get(name), before.variables.get(name))
            old = before.variables.get(name)
            if old is None or (changed := self._note_directions(name, old, new)) is None:
                continue
            if any(start <= new[0] <= end for start, end in times):  # it holds the time of day
                continue
            with np.errstate(invalid="ignore"):
                has_fraction = bool(((old[changed] % 1 > 0) | (new[changed] % 1 > 0)).any())
            self._found(name, call, is_state=has_fraction or self._has_turned(name, changed))
        for name, new in after.floats.items():
            if (changed := self._note_directions(name, before.floats.get(name), new)) is not None:
                self._found(f"a variable of {name}", call, is_state=self._has_turned(name, changed))
        for name, checksum in after.checksums.items():
            if before.checksums.get(name, checksum) != checksum:
                self._found(f"a variable of {name}", call, is_state=True)

    def _note_directions(self, name: str, old: Array | None, new: Array | None) -> Array | None:
        """Returns which entries have changed, or None if none has."""
        if old is None or new is None or old.shape != new.shape or old.tobytes() == new.tobytes():
            return None
        moves = np.uint8(_RISEN) * (new > old) + np.uint8(_FALLEN) * (new < old)
        known = self._directions.get(name)
        self._directions[name] = moves if known is None or len(known) != len(new) else moves | known
        return moves > 0 if moves.any() else None

    def _has_turned(self, name: str, entries: Array) -> bool:
        return bool((self._directions[name][entries] == _RISEN | _FALLEN).any())

    def _found(self, name: str, call: str, *, is_state: bool) -> None:
        self._changed_by[name].add(call)
        if is_state:
            is_strong = len(self._changed_by[name]) > 1
            if self.reason is None or (is_strong and not self.is_strong):
                self.reason = f"its {call} changes {name}, which all its instances have in common"
            self.is_strong |= is_strong
