"""The rows of all of a plant's logs in one table, and what is wrong with each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exarl_lite.logs.log import LogError
from exarl_lite.logs.marks import LEAST_MARK_OF_A_REWARD, marks_in_column
from exarl_lite.logs.samples import Samples
from exarl_lite.trajectory import Array

_ROUNDING = 1e-6  # by which the same value may differ between formats, as a share of its size

_FLAGS = "1 or 0, true or false, yes or no, on or off, or nothing"


@dataclass(frozen=True)
class Places:
    """Names a row as the user sees it."""

    sheets: list[str]  # each as its name and its word for a row
    sheet: Array
    line: Array

    def __call__(self, row: int) -> str:
        return f"{self.sheets[self.sheet[row]]} {self.line[row]}"

    def of(self, rows: Array) -> Places:
        return Places(self.sheets, self.sheet[rows], self.line[rows])


class Rows:
    """Arrays have the rows of one sheet after those of another. A bad cell is NaN."""

    def __init__(
        self,
        sheets: Sequence[Samples],
        columns: Mapping[str, Any],
        action_bounds: Sequence[Sequence[float]],
    ) -> None:
        self.sheets, self._columns = sheets, columns
        counts = [len(x.lines) for x in sheets]
        self.starts = np.cumsum([0, *counts])
        self.sheet = np.repeat(np.arange(len(sheets)), counts)
        lines = np.concatenate([x.lines for x in sheets])
        self.place = Places([f"{x.name}, {x.unit}" for x in sheets], self.sheet, lines)
        self.values = {name: self._joined(name) for name in self._names()}
        self.label, self.unlabelled = self._labels()
        self._overfull = np.zeros(len(lines), bool)
        for start, sheet in zip(self.starts, sheets, strict=False):
            self._overfull[start + np.array(sheet.overfull, int)] = True
        self.is_summary = np.concatenate([x.is_summary for x in sheets])
        self.has_numbers = np.zeros(len(lines), bool)
        for name in {*columns["observation"], *columns["action"]}:
            self.has_numbers |= ~np.isnan(self.values[name])
        self._first_marks: dict[str, dict[int, float]] = {}
        self._remove_marks(dict(zip(columns["action"], action_bounds, strict=False)))
        self.is_bad = self._overfull | self.unlabelled
        for values in self.values.values():
            values[self._overfull] = np.nan
            self.is_bad |= np.isnan(values)
        self.has_bad_flag = np.zeros(len(lines), bool)
        if "terminated" in columns:
            self.has_bad_flag = np.isnan(self.values[columns["terminated"]]) & ~self._overfull

    def _names(self) -> list[str]:
        names = {name: sheet for sheet in self.sheets for name in sheet.values}
        for name, other in names.items():
            for sheet in (x for x in self.sheets if name not in x.values):
                problem = f'it has no column "{name}", which limits names and {other.name} has'
                raise LogError(sheet.name, f"{problem}. Export it in all files, or in none")
        return list(names)

    def _joined(self, name: str) -> Array:
        pieces = [x.values.pop(name) for x in self.sheets]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _labels(self) -> tuple[Array, Array]:
        """A number for each row's episode, in the order of the labels, and whether it has none."""
        if "episode" not in self._columns:
            return np.zeros(len(self.sheet), int), np.zeros(len(self.sheet), bool)
        labels = sorted(
            {x for sheet in self.sheets for x in sheet.labels}, key=lambda x: (len(x), x)
        )
        rank = {label: index for index, label in enumerate(labels)}
        ranks = [np.array([rank[x] for x in y.labels])[np.array(y.codes)] for y in self.sheets]
        joined = np.concatenate(ranks)
        return joined, joined == rank.get("", -1)

    def _remove_marks(self, bounds: Mapping[str, Sequence[float]]) -> None:
        flag = self._columns.get("terminated")
        for name, values in self.values.items():
            if name == flag:
                found = ~np.isin(values, (0, 1)) & ~np.isnan(values)
            elif name == self._columns.get("reward"):
                found = marks_in_column(values) & (np.abs(values) >= LEAST_MARK_OF_A_REWARD)
                found &= self.values[flag] != 1 if flag else True  # where it may be a penalty
            else:
                found = marks_in_column(values, bounds.get(name, ()))
            self._first_marks[name] = {x: values[x] for x in np.flatnonzero(found)[:50].tolist()}
            values[found] = np.nan

    def differing(self, one: Array, other: Array) -> dict[str, Array]:
        """By column: whether these pairs of rows differ. A bad cell differs from nothing."""
        return {
            name: np.abs(x[one] - x[other]) > _ROUNDING * np.abs(x[one])
            for name, x in self.values.items()
        }

    def fault(self, row: int) -> str:
        """Why a row is bad."""
        if self._overfull[row]:
            return "it has more cells than there are names of columns"
        index, sheet = row - self.starts[self.sheet[row]], self.sheets[self.sheet[row]]
        if self.has_bad_flag[row]:
            name = self._columns["terminated"]
            number, word = self._first_marks[name].get(row), sheet.bad_cells[name].get(index)
            cell = f'"{word}"' if word else "something else" if number is None else f"{number:g}"
            return f'"{name}" is {cell}, but the terminated column may hold only {_FLAGS}'
        for name in (name for name, x in self.values.items() if np.isnan(x[row])):
            if (mark := self._first_marks[name].get(row)) is not None:
                return f'"{name}" is {mark:g}, which is a mark for "no reading"'
            text = sheet.bad_cells[name].get(index)
            return f'"{name}" ' + {None: "has no reading", "": "is empty"}.get(text, f'is "{text}"')
        return f'"{self._columns["episode"]}" is empty'
