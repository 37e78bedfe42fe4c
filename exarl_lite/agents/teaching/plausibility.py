"""Finds logged values that the env cannot have given, as after a mistake in units or order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import paths
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.config.settings import Settings
from exarl_lite.envs import spaces
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array, Trajectory

_SLACK = 0.1  # of a Box's range. Noise takes many an env a little past its own bounds
# A gap between two ranges is wide from so many of their widths, and this share of their size.
_WIDTHS, _SHARE_OF_SIZE = 2.0, 0.1
ENOUGH_EPISODES, _ENOUGH_STEPS, _FEWEST_STEPS = 5, 250, 32  # of the env, to judge a log by
_CLOSING_IN = 0.9  # the gap, as a share of what it was after half the steps


def bounds_of(env: EnvDescription, part: Part) -> tuple[Array, Array]:
    """The low and high bounds of a Box part, each as a flat array."""
    space: Any = spaces.rebuild(env.observation_space)
    box = functools.reduce(operator.getitem, part.path, space)
    low, high = (np.asarray(x, np.float64).ravel() for x in (box.low, box.high))
    return np.where(low < -1e30, -np.inf, low), np.where(high > 1e30, np.inf, high)


def outside_bounds(values: Array, low: Array, high: Array, given: Array | None) -> Array:
    """(rows, entries). An entry is not held to bounds that the env's own values, `given`, pass."""
    if given is not None:
        kept = ((given >= low) & (given <= high)).all(axis=0)
        low, high = np.where(kept, low, -np.inf), np.where(kept, high, np.inf)
    wrong = np.zeros(values.shape, bool)
    for entry in np.flatnonzero((values.min(axis=0) < low) | (values.max(axis=0) > high)):
        column = values[:, entry].astype(np.float64)
        beyond, width = np.maximum(low[entry] - column, column - high[entry]), (high - low)[entry]
        if np.isinf(width):
            width = np.subtract(*np.quantile(column, [0.75, 0.25]))
        is_round = column == column.round()  # which noise is not
        wrong[:, entry] = beyond > np.where(is_round, 0, _SLACK * width)
    return wrong


def flat(values: Array) -> Array:
    return values.reshape(len(values), -1)


def name_of_demonstrations(settings: Settings) -> str:
    """Their files, for a message."""
    return name_of_files(settings.demonstration_sources)


def name_of_files(sources: Sequence[str]) -> str:
    names = [str(paths.for_display(Path(x))) for x in sources]
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 2 else " and ".join(names)


def range_check(settings: Settings, recorded: Recorded, parts: Sequence[Part]) -> RangeCheck:
    """One whose message names the files, and the column if they are logs."""
    columns = settings.log_columns["observation"] if settings.log_columns else ()
    return RangeCheck(name_of_demonstrations(settings), recorded, parts, columns)


class RangeCheck:
    """Refuses demonstrations in which an entry is far from all the values that the env gives."""

    def __init__(
        self, source: str, recorded: Recorded, parts: Sequence[Part], columns: Sequence[str] = ()
    ) -> None:
        self._source, self._parts, self._columns = source, parts, columns
        self._logged = {
            index: np.array([flat(x).min(axis=0), flat(x).max(axis=0)], np.float64)
            for index, x in enumerate(recorded.observation[: len(parts)])
            if x.dtype.kind == "f"
        }
        self._given: dict[int, list[Array]] = {index: [] for index in self._logged}
        self._steps = self._episodes = 0
        self.is_over = not self._logged

    def add(self, rollout: Trajectory) -> None:
        if self.is_over or not rollout.env_steps:
            return
        self._steps += rollout.env_steps
        self._episodes += int(np.count_nonzero(rollout.ended))
        for index, ranges in self._given.items():
            seen = rollout.where_valid(rollout.steps.observation[index][:, :-1])
            seen = seen.reshape(rollout.env_steps, -1)
            ranges.append(np.array([seen.min(axis=0), seen.max(axis=0)]))

    def judge_rollouts(self, most_steps: int) -> None:
        """It judges once it has seen enough steps, which is at the latest after `most_steps`."""
        has_episodes = self._episodes >= ENOUGH_EPISODES
        enough = (
            _FEWEST_STEPS if has_episodes else np.clip(most_steps, _FEWEST_STEPS, _ENOUGH_STEPS)
        )
        if self.is_over or self._steps < enough:
            return
        is_over = True
        for index, ranges in self._given.items():
            given, early = (np.concatenate(x) for x in (ranges, ranges[: -(-len(ranges) // 2)]))
            gap = self._wide_gaps(index, given)
            # A plant that starts cold may be on its way to where the log was taken.
            closing_in = (gap > 0) & (gap < _CLOSING_IN * self._wide_gaps(index, early))
            closing_in &= not self._episodes
            self._refuse(index, given, (gap > 0) & ~closing_in, f"in {self._steps:,} steps")
            is_over &= not closing_in.any()
        self.is_over = is_over

    def judge(self, observations: Sequence[Array], when: str) -> None:
        """Judge the log by these observations from the env, which have a batch for each part."""
        for index in self._logged:
            given = flat(observations[index])
            self._refuse(index, given, self._wide_gaps(index, given) > 0, when)

    def _wide_gaps(self, index: int, given: Array) -> Array:
        """By entry, and 0 where it is not wide. A constant, such as a set point, may differ."""
        (low, high), least, most = self._logged[index], given.min(axis=0), given.max(axis=0)
        gap, width = np.maximum(low - most, least - high), np.maximum(high - low, most - least)
        size = np.abs([low, high, least, most]).max(axis=0)
        return gap * ((high > low) & (gap > _WIDTHS * width) & (gap > _SHARE_OF_SIZE * size))

    def _refuse(self, index: int, given: Array, wrong: Array, when: str) -> None:
        for entry in np.flatnonzero(wrong)[:1]:
            (low, high), own = self._logged[index][:, entry], given[:, entry]
            name = f"entry {entry} of {self._parts[index].name}"
            if (column := sum(x.size for x in self._parts[:index]) + entry) < len(self._columns):
                name = f'"{self._columns[column]}", which is {name},'
            raise UsageError(
                f"demonstrations, {paths.for_display(Path(self._source))}: "
                f"{name} goes from {low:.4g} to {high:.4g}, but {when} the env "
                f"gave {own.min():.4g} to {own.max():.4g}. Convert the log to the env's units and "
                "order of entries. If those are right, add episodes that begin where the env's do."
            )
