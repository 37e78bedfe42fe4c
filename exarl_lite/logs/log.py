"""A plant's logs once they have been read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array


class LogError(UsageError):
    """`place` is a file, with the line if there is one to name."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)

    def __str__(self) -> str:
        return "demonstrations, {}: {}.".format(*self.args)


class Log(NamedTuple):
    """Arrays have a row for each usable sample, in order, and are in the plant's units.

    A row holds the readings, and the action that was applied from then until the next row. Its
    `reward`, `terminated` and `measured` are those of the step to the next row. So an episode's
    last row only gives the readings that the step before it led to, unless it is `terminated`.
    The arrays are read-only. Files whose times continue one another count as one file.
    """

    observation: Array  # (rows, readings), float64
    action: Array  # (rows, actions), float64
    reward: Array | None
    episode: Array  # counts up from 0, at each new file, batch, gap or bad cell
    terminated: Array
    measured: Mapping[str, Array]  # the further columns that were asked for, by name
    place: Callable[[int], str]  # of a row, for a message: its file and its line there
    notices: list[str]  # what was left out, and why
