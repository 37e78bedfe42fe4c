"""`set_points`, `action_rate_limit` and `residual` as plain data, checked against the env."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.config.sections import ControlSettings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.names import Entries, Names, find_entries, listed, reading_names
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

CONTROL_PATH = ("_control",)  # of the part that `Control` adds to the observation
_MOST_SET_POINTS = 256


class SetPoint(NamedTuple):
    name: str
    reading: Entries  # a single one, as is `target`
    target: Entries | None
    value: float  # the target, if that is no reading


class ControlSpec(NamedTuple):
    set_points: tuple[SetPoint, ...] = ()
    rate: tuple[float, ...] = ()  # for each dimension of the action, in the env's units
    residual: float = 0.0

    @property
    def is_used(self) -> bool:
        return any(self)

    @property
    def moves_actions(self) -> bool:
        return bool(self.rate or self.residual)


def control_spec(
    s: ControlSettings, parts: Sequence[Part], actions: Actions, names: Names
) -> ControlSpec:
    rate = s.action_rate_limit or ()
    for key in filter(lambda key: getattr(s, key), ("action_rate_limit", "residual")):
        if not actions.continuous or actions.whole.any() or not np.isfinite(actions.bounds).all():
            raise UsageError(
                f"{key} needs actions that are a Box of floats with both bounds, and no "
                "convert_action_type."
            )
    if len(rate) not in (0, 1, actions.dimensions):
        raise UsageError(
            f"action_rate_limit has {len(rate)} numbers, but the action has {actions.dimensions}. "
            "Give one number, or one for each dimension."
        )
    rate = rate * actions.dimensions if len(rate) == 1 else rate
    scaled: dict[str, Array | float] = {}  # where the bounds are -1 and 1
    if rate:
        scaled["action_rate_limit"] = np.asarray(rate) / half_ranges(actions)
    if s.residual:
        scaled["residual"] = s.residual
    for key, sizes in scaled.items():
        if not (4 * rounding_of(actions) < sizes).all():
            raise UsageError(
                f"{key} is too small to be kept in float32, at the size of these actions. Raise "
                "it, or have the env take its action as a deviation from a usual value."
            )
    return ControlSpec(tuple(set_points_of(s.set_points, parts, names)), rate, s.residual or 0.0)


def half_ranges(actions: Actions) -> Array:
    """A dimension whose bounds are equal has 1, as any number would do for it."""
    return np.where(actions.affine[1] == 0, 1.0, actions.affine[1])


def rounding_of(actions: Actions) -> Array:
    """How far rounding can move the difference of two actions, where the bounds are -1 and 1."""
    largest = np.abs(actions.bounds).max(axis=0)
    kind = np.float64 if actions.need_float64 else np.float32
    rounding = np.zeros(actions.dimensions)
    for leaf in actions.leaves:
        coarsest = max(np.finfo(kind).eps, np.finfo(leaf.dtype).eps)
        rounding[leaf.entries] = 2 * float(coarsest) * largest[leaf.entries]
    return np.where(actions.affine[1] == 0, 0, rounding / half_ranges(actions)) + 1e-6


def set_points_of(
    given: Mapping[str, float | str], parts: Sequence[Part], names: Names
) -> Iterator[SetPoint]:
    """A name that means several entries gives a set point for each."""

    def entries(name: str) -> list[Entries]:
        found = find_entries(name, parts, names)
        if found is None or not parts[found.part].is_float:
            raise UsageError(
                f"set_points names {name!r}, which is no reading of a Box of floats. The "
                f"observation has {listed(reading_names(parts, names))}."
            )
        return [Entries(found.part, i, i + 1) for i in range(found.start, found.stop)]

    seen: set[Entries] = set()
    for name, target in sorted(given.items()):
        readings = entries(name)
        targets: Sequence[Entries | None] = entries(target) if isinstance(target, str) else [None]
        if len(targets) not in (1, len(readings)):
            raise UsageError(
                f"In set_points, {name!r} has {len(readings)} entries, but {target!r} has "
                f"{len(targets)}."
            )
        if seen & {*readings} or {*targets} & {*readings}:
            raise UsageError(f"In set_points, {name!r} follows itself, or has two set points.")
        seen.update(readings)
        if len(seen) > _MOST_SET_POINTS:
            raise UsageError(f"set_points may name at most {_MOST_SET_POINTS} readings.")
        for i, reading in enumerate(readings):
            value = 0.0 if isinstance(target, str) else target
            yield SetPoint(
                name + f".{i}" * (len(readings) > 1), reading, targets[i % len(targets)], value
            )


def errors_of(set_points: Sequence[SetPoint], parts: Sequence[Array]) -> Array:
    """Parts of (rows, ...) -> (rows, set points): each reading less its target, in float64."""
    errors = np.empty((len(parts[0]), len(set_points)))
    for i, (_, reading, target, value) in enumerate(set_points):
        errors[:, i] = reading.of(parts)[:, 0]
        errors[:, i] -= value if target is None else target.of(parts)[:, 0]
    return errors
