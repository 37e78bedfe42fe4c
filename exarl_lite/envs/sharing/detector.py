"""Detects whether an env keeps state outside its instance, from calls that a run makes anyway.

Shared variables are read before and after a call. A fraction that changes counts as simulator
state. So does a whole number that has both risen and fallen, which a counter never does.
"""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.sharing.libraries import Libraries
from exarl_lite.envs.sharing.variables import SharedVariables
from exarl_lite.trajectory import Array

_RISEN, _FALLEN = 1, 2


class Reading(NamedTuple):
    variables: dict[str, Array]
    floats: dict[str, Array]  # by library
    checksums: dict[str, int]  # by library
    clocks: tuple[float, ...]


class SharedStateDetector:
    def __init__(self) -> None:
        self.reason: str | None = None  # why instances seem to share state, as a clause
        self.is_sure = False  # a reset and a step have both changed the same shared variable
        self._variables, self.libraries = SharedVariables(), Libraries()
        self.instances: list[object] = []
        self._directions: dict[str, Array] = {}  # by variable: how each entry has moved
        self._changed_by: dict[str, set[str]] = defaultdict(set)
        self._latest: Reading | None = None

    def search(self, layers: list[Any]) -> None:
        variables, libraries = self._variables, self.libraries
        variables.search(layers)
        libraries.search(variables.modules.values(), variables.libraries.values())
        if self.reason is None and libraries.with_variables:
            self.reason = f"its library {libraries.with_variables} has static variables"

    def _read(self) -> Reading:
        variables, libraries = self._variables.read(self.instances), self.libraries
        clocks = time.time(), time.monotonic(), time.perf_counter()
        return Reading(variables, libraries.floats(), libraries.checksums(), clocks)

    def before_call(self) -> None:
        self._before = self._read()

    def after_call(self, call: str) -> None:
        """`call` is "reset" or "step"."""
        before, after, latest = self._before, self._read(), self._latest or self._before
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
        """Return which entries have changed, or None if none has."""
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
            is_sure = len(self._changed_by[name]) > 1
            if self.reason is None or (is_sure and not self.is_sure):
                self.reason = f"its {call} changes {name}, which all its instances have in common"
            self.is_sure |= is_sure
