"""What an episode is judged by besides its return: broken limits, changes of action, and offset."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.config.sections import ControlSettings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.spec import errors_of, set_points_of
from exarl_lite.envs.info import printable
from exarl_lite.envs.names import Names, find_entries, listed, reading_names
from exarl_lite.envs.observations import LARGEST_FLOAT32, Part
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

# The keys of `Sums`. A limit's or a reading's name follows those that end in a slash.
VIOLATIONS, ACTION_CHANGE, OFFSET = "violations/", "action_change", "offset/"
_MOST_STEPS_UNSEEN = 200  # without a limit's key in `info`
_SETTLED_SHARE = 0.25  # of the steps for which a set point stays the same

Sums = dict[str, list[float]]  # by key: a sum, and the count by which to divide it


def means_of(episodes: Iterable[Sums], prefix: str = "") -> dict[str, float]:
    """The means over all episodes together, of the keys that begin with `prefix`, without it."""
    totals: dict[str, Array] = {}
    for key, pair in itertools.chain.from_iterable(x.items() for x in episodes):
        if key.startswith(prefix):
            totals[key] = totals.get(key, 0) + np.array(pair)
    return {x.removeprefix(prefix): float(a / b) for x, (a, b) in totals.items() if b}


class Measures:
    """Follows the rows of one env object. Without `scores`, it measures only the limits.

    A decision breaks a limit if any of its simulator steps does.
    """

    def __init__(
        self,
        s: ControlSettings,
        parts: Sequence[Part],
        actions: Actions,
        names: Names,
        rows: int,
        *,
        scores: bool,
    ) -> None:
        self._bounds, self._readings = s.bounds, reading_names(parts, names) if s.limits else []
        self._entries = [find_entries(x.name, parts, names) for x in self._bounds]
        self._unseen = {x.name for x, y in zip(s.bounds, self._entries, strict=True) if y is None}
        self._keys: set[str] = set()  # that `info` has had
        self._limits = sorted(s.limits)
        self._sides = np.array([[x.name == y for y in self._limits] for x in self._bounds], bool)
        for name in self._unseen:
            if name.startswith("observation."):
                raise self._unknown(name, "")
        self._set_points = tuple(set_points_of(s.set_points, parts, names)) if scores else ()
        has_range = scores and actions.spec.low and np.isfinite(actions.bounds).all()
        self._ranges = np.diff(actions.bounds, axis=0)[0].clip(1e-30) if has_range else None
        # (rows, bounds): the furthest beyond each bound in the latest decision; NaN if not known
        self.excess = np.full((rows, len(self._bounds)), np.nan)
        self._steps, self._broken = np.zeros(rows, int), np.zeros((rows, len(self._limits)), int)
        self._actions, self._changes = np.zeros((rows, actions.dimensions)), np.zeros((rows, 2))
        self._errors: list[list[Array]] = [[] for _ in range(rows)]  # each followed by its targets

    def accept_names(self) -> None:
        """The limits' names have been checked elsewhere, so `info` may now lack them."""
        self._unseen.clear()

    def begin_decision(self, rows: Array, actions: Array, under_way: Array) -> None:
        """`actions` are in the env's units. `under_way` marks the rows that have acted before."""
        self.excess = np.full_like(self.excess, np.nan)
        self._steps += rows
        if self._ranges is not None:
            actions = actions.reshape(self._actions.shape).astype(float)
            changes = (np.abs(actions - self._actions) / self._ranges).mean(axis=1)
            counts, self._actions = rows & under_way, actions
            self._changes += np.column_stack([changes * counts, counts])

    def add_step(
        self, rows: Array, parts: Sequence[Array], info: Callable[[], Mapping[str, Array | float]]
    ) -> None:
        """After a simulator step. `info` gives its numbers, each for all rows or for every row."""
        if self._set_points:
            errors = errors_of(self._set_points, parts)
            targets = [x.target.of(parts) for x in self._set_points if x.target is not None]
            for row, values in zip(
                rows.nonzero()[0], np.hstack([errors, *targets])[rows], strict=True
            ):
                self._errors[row].append(values)
        if not self._bounds:
            return
        numbers = info() if None in self._entries else {}
        was_broken = (self.excess > 0) @ self._sides
        for i, (name, sign, value) in enumerate(self._bounds):
            entries = self._entries[i]
            given = numbers.get(name, np.nan) if entries is None else entries.of(parts)
            excess = sign * (np.asarray(given, float) - value)
            excess = excess if entries is None else excess.max(axis=1)
            excess = np.where(rows, excess.clip(-LARGEST_FLOAT32, LARGEST_FLOAT32), np.nan)
            self.excess[:, i] = np.fmax(self.excess[:, i], excess)
        self._broken += (self.excess > 0) @ self._sides & ~was_broken
        if self._unseen:
            self._look_for_keys(numbers)

    def _look_for_keys(self, numbers: Mapping[str, object]) -> None:
        """A key may be reported only now and then, so a wrong one is not always known at once."""
        self._keys.update(numbers)
        self._unseen -= self._keys
        for name in self._unseen:
            others = {x.lower() for x in (*self._keys, *self._readings) if x not in self._limits}
            if difflib.get_close_matches(name.lower(), others, cutoff=0.85):
                raise self._unknown(name, "first step's ")
            if self._steps.max() >= _MOST_STEPS_UNSEEN:
                raise self._unknown(name, f"first {_MOST_STEPS_UNSEEN} steps' ")

    def _unknown(self, name: str, whose: str) -> UsageError:
        info = f" The {whose}info has {listed(sorted(self._keys))}." * bool(whose)
        return UsageError(
            f"limits names {name!r}, which the env does not report as a number. The observation "
            f"has {listed(self._readings)}.{info}"
        )

    def of_episode(self, rows: slice, *, crashed: bool) -> Sums:
        """Of the episode that these rows have played together."""
        if self._unseen and not crashed:
            raise self._unknown(min(self._unseen), "first episode's ")
        steps, broken = int(self._steps[rows].sum()), self._broken[rows].sum(axis=0).tolist()
        sums: Sums = {
            VIOLATIONS + printable(x): [y, steps] for x, y in zip(self._limits, broken, strict=True)
        }
        if self._ranges is not None:
            sums[ACTION_CHANGE] = self._changes[rows].sum(axis=0).tolist()
        offsets = [x for own in self._errors[rows] if own for x in self._offsets(np.array(own))]
        for i, point in enumerate(self._set_points):
            own = [x for index, x in offsets if index == i]
            sums[OFFSET + printable(point.name)] = [sum(own), len(own)]
        return sums

    def _offsets(self, values: Array) -> Iterable[tuple[int, float]]:
        """For each stretch with one set point, the size of the mean error near its end."""
        columns = itertools.count(len(self._set_points))
        for i, point in enumerate(self._set_points):
            changes: Any = (
                []
                if point.target is None
                else np.flatnonzero(np.diff(values[:, next(columns)])) + 1
            )
            for errors in np.split(values[:, i], changes):
                yield i, abs(float(errors[-max(1, round(_SETTLED_SHARE * len(errors))) :].mean()))

    def clear(self, rows: Array | slice = slice(None)) -> None:
        self._steps[rows], self._broken[rows], self._changes[rows] = 0, 0, 0
        for row in np.arange(len(self._errors))[rows].tolist():
            self._errors[row] = []
