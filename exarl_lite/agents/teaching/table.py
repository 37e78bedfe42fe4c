"""The arrays of a recording or a log, checked row by row and turned into transitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.teaching import plausibility
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.envs import info
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.observations import LARGEST_FLOAT32, Part
from exarl_lite.logs.log import LogError
from exarl_lite.logs.marks import LEAST_MARK_OF_A_REWARD, marks
from exarl_lite.trajectory import Array

FLAGS = ("terminated", "truncated", "crashed")
INFO = "info/"
DURATION = INFO + info.DURATION
_NO_READING = (
    'It looks like a mark for "no reading". Leave such rows out, and end an episode at each gap'
)
# Shares of an action's range, by which one may lie outside it.
_ROUNDING, _ROUNDING_IN_A_LOG = 1e-5, 0.01


class BadDataError(ValueError):
    pass


class Origin(NamedTuple):
    """Where a log's values stand in its files."""

    place: Callable[[int], str]  # of a row
    columns: Mapping[str, Sequence[str]]  # by array, one for each entry


class Table:
    """The arrays of a recording, with a row for each step."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        env: EnvDescription,
        unused: Sequence[str],
        given: Sequence[Array],
        origin: Origin | None = None,
    ) -> None:
        self._origin = origin
        self._given = dict(zip(env.parts, map(plausibility.flat, given), strict=False))
        self._arrays, self._env, self._actions = arrays, env, Actions(env.actions)
        for name in [part.name for part in env.parts] + [x.name for x in self._actions.leaves]:
            if name not in arrays:
                raise BadDataError(
                    f"it has no array {name}, but only {', '.join([*arrays, *unused])}"
                )
        self._count = count = len(np.atleast_1d(arrays[self._actions.leaves[0].name]))
        if not count:
            raise BadDataError("it has no steps")
        self._labels = labels = arrays.get("episode", np.zeros(count, int))
        if labels.shape != (count,):
            raise BadDataError(f"episode should have shape {(count,)}, but has {labels.shape}")
        for row in np.flatnonzero(labels != labels)[:1]:
            raise BadDataError(f"episode is {labels[row]} in row {row}. Give every row a number")
        self._ended = np.append(labels[1:] != labels[:-1], True)
        self._flags: dict[str, Array] = {}
        for name in FLAGS:
            flags = self._numbers(name, ()) if name in arrays else np.zeros(count)
            self._refuse((flags != 0) & (flags != 1), name, "is neither true nor false", flags)
            self._flags[name] = flags != 0
        flagged = np.any(list(self._flags.values()), axis=0)
        self._ended |= flagged
        self.whole_episodes = np.count_nonzero(flagged)

    def transitions(self, crash_penalty: float | None, measured: Sequence[str] = ()) -> Recorded:
        """A step whose outcome is unknown only serves as the outcome of the one before."""
        ended, crashed, parts = self._ended, self._flags["crashed"], self._env.parts
        seen, mask = [self._observations(part) for part in parts], self._masks()
        (action, overridden), reward = self._own_actions(mask), self._rewards()
        own_outcome = self._flags["terminated"] | crashed
        # An interlock's action is not the agent's, so the step that led to that row terminates.
        before = np.flatnonzero(overridden[1:] & ~ended[:-1])
        terminated = own_outcome & ~overridden
        terminated[before] = True
        reward[before] += reward[before + 1]
        unknown, given_finals = ended & ~terminated, []
        if all(f"final_{part.name}" in self._arrays for part in parts):
            unknown[:] = False
            given_finals = [self._observations(part, np.flatnonzero(ended)) for part in parts]
        if crash_penalty is None:
            unknown |= crashed
        elif "reward" in self._arrays:
            reward[crashed] = crash_penalty
        if unknown.all():
            raise BadDataError("no episode has more than one step, so nothing follows any")
        alone = unknown & ~crashed & np.append(True, ended[:-1])
        if np.count_nonzero(alone) > self._count / 2:
            raise BadDataError(
                f"{np.count_nonzero(alone):,} of its {self._count:,} rows are an episode of their "
                "own, so nothing follows them. Sort the rows by episode, and then by time"
            )
        kept, ended = ~unknown, ended | np.append(unknown[1:], False)
        last = np.flatnonzero(kept & ended)
        # A log's terminated row is its own outcome, as the reward function was told.
        outcomes = (
            last + ~own_outcome[last] if self._origin else np.minimum(last + 1, self._count - 1)
        )
        finals = [x[outcomes] for x in seen]
        for final, given in zip(finals, given_finals, strict=False):
            final[self._ended[last]] = given[kept[self._ended]]
        columns = (x[kept] for x in (action, reward, mask, terminated, ended))
        duration = self._durations()[kept] if DURATION in self._arrays else None
        further = {x: self._measured(x)[kept] for x in measured if INFO + x in self._arrays}
        return Recorded._make(([x[kept] for x in seen], *columns, finals, duration, further))

    def _measured(self, name: str) -> Array:
        """NaN stands for a step that reported none."""
        values = self._arrays[INFO + name]
        if values.dtype.kind not in "biuf" or _squeezed(values.shape) != _squeezed((self._count,)):
            raise BadDataError(
                f"limits names {name}, so {INFO}{name} should have a number for each of the "
                f"{self._count:,} steps, but it holds {values.dtype} in the shape {values.shape}"
            )
        return values.ravel().astype(np.float64)

    def _observations(self, part: Part, last_rows: Array | None = None) -> Array:
        name = part.name if last_rows is None else f"final_{part.name}"
        values = self._numbers(name, part.shape, last_rows)
        with np.errstate(invalid="ignore", over="ignore"):
            stored = values.astype(part.dtype, order="C")
        too_large = (values > LARGEST_FLOAT32) | (values < -LARGEST_FLOAT32)
        wrong = too_large if part.is_float else stored != values
        if part.kind == "categorical":
            index = (stored.reshape(len(stored), -1) - part.starts).reshape(stored.shape)
            wrong |= (index < 0) | (index >= np.reshape(part.sizes, part.shape))
        self._refuse(wrong, name, "is outside its space", values, last_rows)
        if part.kind == "box":
            self._refuse_implausible(name, part, stored, last_rows)
        return stored

    def _refuse_implausible(
        self, name: str, part: Part, stored: Array, last_rows: Array | None
    ) -> None:
        values, given = plausibility.flat(stored), self._given.get(part)
        low, high = plausibility.bounds_of(self._env, part)
        judged = np.ones((len(values), 1), bool)
        if last_rows is not None:  # a plant that has tripped may read anything
            judged[:, 0] = ~(self._flags["terminated"] | self._flags["crashed"])[last_rows]
        elif self._origin:
            judged[:, 0] = ~self._flags["terminated"]
        if stored.dtype.kind == "f" and not self._origin:  # a log's marks are left out already
            marked = marks(values, (low, high), given) & judged
            cure = f"{_NO_READING}. If the env itself gives that value, make it a bound of its Box"
            self._refuse(marked, name, "is far from its other values", stored, last_rows, cure)
        outside = plausibility.outside_bounds(values, low, high, given) & judged
        for entry in np.argwhere(outside)[:1, 1]:
            bounds = f"{low[entry]:g} to {high[entry]:g}"
            problem = f"is outside its Box, whose entry {entry} goes from {bounds}"
            cure = (
                "Convert the log to the env's units and order of entries, and leave out rows with "
                "no reading. If the env itself gives such values, widen its Box"
            )
            self._refuse(outside, name, problem, stored, last_rows, cure)

    def _own_actions(self, mask: Array) -> tuple[Array, Array]:
        """Also whether each row is a log's trip, at which the action left its bounds."""
        actions, spec = self._actions, self._actions.spec
        leaves = [self._numbers(x.name, x.shape).reshape(self._count, -1) for x in actions.leaves]
        given = np.concatenate(leaves, axis=1, dtype=np.float64)
        if spec.low:
            rounding = _ROUNDING_IN_A_LOG if self._origin else _ROUNDING
            (low, high), slack = actions.bounds, rounding * 2 * np.abs(actions.affine[1])
        else:
            low, high = np.array(spec.starts), np.add(spec.starts, spec.sizes) - 1
            slack = np.zeros(1)
            self._refuse(given != given.round(), "action", "is no whole number", given)
        outside = (given < low - slack) | (given > high + slack)
        overridden = outside.any(axis=1) & self._flags["terminated"] & bool(self._origin)
        outside[overridden] = False
        for entry in np.argwhere(outside)[:1, 1]:
            bounds, cure = f"{low.tolist()} to {high.tolist()}", ""
            if self._origin:
                bounds = f"{low[entry]:g} to {high[entry]:g}"
                cure = "Correct the action's bounds, or convert the column to their units"
            self._refuse(outside, "action", f"is outside its bounds, {bounds}", given, None, cure)
        if spec.low and not np.isfinite(high - low).all() and not self._origin:
            marked = marks(given, (low, high))
            self._refuse(marked, "action", "is far from its other values", given, None, _NO_READING)
        own = actions.from_env(given.clip(low, high))
        illegal = ~actions.are_legal(own, mask)
        self._refuse(illegal, "action", "is one that its mask forbids", given)
        return own, overridden

    def _rewards(self) -> Array:
        if "reward" not in self._arrays:
            return np.full(self._count, np.nan, np.float32)
        given = self._numbers("reward", ())
        self._refuse(np.abs(given) > LARGEST_FLOAT32, "reward", "is too large", given)
        if not self._origin:
            marked = marks(given[:, None])[:, 0] & (abs(given) >= LEAST_MARK_OF_A_REWARD)
            cure = f"{_NO_READING}. If it is a true reward, add 0.5 to it"
            self._refuse(
                marked & ~self._ended, "reward", "is far from all others", given, None, cure
            )
        return given.astype(np.float32)

    def _durations(self) -> Array:
        """NaN stands for a step that reported none."""
        if (values := self._arrays[DURATION]).dtype.kind == "f":
            self._arrays = {**self._arrays, DURATION: np.where(np.isnan(values), 1, values)}
        values = self._numbers(DURATION, ())
        self._refuse(values < 0, DURATION, "is negative", values)
        return values.astype(np.float32)

    def _masks(self) -> Array:
        names = ("action_mask", "observation.action_mask")
        name = next((name for name in names if name in self._arrays), None)
        if name is None or self._actions.continuous:
            return np.ones((self._count, self._actions.choices), bool)
        return self._numbers(name, (self._actions.choices,)) > 0

    def _numbers(self, name: str, shape: tuple[int, ...], rows: Array | None = None) -> Array:
        values, wanted = self._arrays[name], (self._count if rows is None else len(rows), *shape)
        if values.dtype.kind not in "biuf":
            raise BadDataError(f"{name} should hold numbers, but holds {values.dtype}")
        if values.shape[:1] != wanted[:1] or _squeezed(values.shape[1:]) != _squeezed(shape):
            fitting = len(np.atleast_1d(values)) * (_squeezed(values.shape[1:]) == _squeezed(shape))
            where = "Its last rows belong to no step"
            if fitting < wanted[0]:
                place = self._place(fitting if rows is None else rows[fitting])
                where = f"The first that does not fit is {place}"
            raise BadDataError(
                f"{name} should have a row for each {'step' if rows is None else 'episode'}, and "
                f"so the shape {wanted}, but has {values.shape}. {where}"
            )
        values = values.reshape(wanted)
        self._refuse(~np.isfinite(values), name, "holds NaN or inf", values, rows)
        return values

    def _refuse(
        self,
        wrong: Array,
        name: str,
        problem: str,
        values: Array,
        rows: Array | None = None,
        cure: str = "",
    ) -> None:
        """`rows` are those of the steps that `values` belong to, if not to all."""
        for index in np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))[:1]:
            row = index if rows is None else rows[index]
            if self._origin:
                entry = int(np.argmax(wrong[index]))
                column, value = self._origin.columns[name][entry], values[index].flat[entry]
                fault = f'the {name} "{column}" is {value:.7g}, which {problem}'
                raise LogError(self._origin.place(row), fault + f". {cure}" * bool(cure))
            shown = np.array2string(values[index], threshold=12)
            fault = f"in {self._place(row)}, {name} {problem}: {shown} (row {row}, counted from 0)"
            raise BadDataError(fault + f". {cure}" * bool(cure))

    def _place(self, row: int) -> str:
        earlier = np.flatnonzero(self._ended[:row])
        episode = self._labels[row] if "episode" in self._arrays else len(earlier)
        return f"episode {episode}, step {row - (earlier[-1] + 1 if len(earlier) else 0)}"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
