"""Reads the used columns of a log's sheets, with the rows still in the order of the file."""

from __future__ import annotations

import array
import contextlib
import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import paths
from exarl_lite.logs import formats
from exarl_lite.logs.formats import Row, Sheet
from exarl_lite.logs.header import (
    Header,
    find_header,
    missing_column,
    plain,
    text_of,
    unnamed_columns,
)
from exarl_lite.logs.log import LogError
from exarl_lite.logs.numbers import NumberColumn, notices_of_guesses
from exarl_lite.logs.times import TimeColumn, has_clock
from exarl_lite.trajectory import Array

_HEAD, _BLOCK, _TAIL = 200, 500, 20  # rows
_SUMMARY = re.compile(
    r"(grand )?(totals?|sum(me)?|gesamt|average|avg|mean|mittelwert|median|count|"
    r"min(imum)?|max(imum)?|st(d|andard)?[. ]*(dev(iation)?)?)\W*",
    re.IGNORECASE,
)


class Samples:
    """The used columns of one sheet. Arrays have an entry for each row below the header."""

    def __init__(
        self, sheet: Sheet, header: Header, columns: Mapping[str, Any], rows: Iterator[Row]
    ) -> None:
        self.name, self.unit, self._header = sheet.name, sheet.unit, header
        self.lines = array.array("q")
        self.overfull: list[int] = []  # rows with more cells than the header has
        self.labels: dict[str, int] = {}  # a code for each value of the episode column
        self.codes = array.array("q")
        self.unused_time: str | None = None  # a column of times, if `log_columns` names none
        self._episode = columns.get("episode")
        self.time = TimeColumn(columns["time"], self.place) if "time" in columns else None
        roles = {*columns["observation"], *columns["action"], columns.get("reward")}
        not_numbers = {columns.get("time"), self._episode} - roles
        self._numbers = {
            x: NumberColumn(x, self.place, is_flag=x == columns.get("terminated"))
            for x in header.positions
            if x not in not_numbers
        }
        tail: list[Row] = []
        while block := list(itertools.islice(rows, _BLOCK)):
            self._add(self._without_headers(block))
            tail = [*tail, *block][-_TAIL:]
            if len(self.lines) * len(header.positions) > formats.MOST_CELLS:
                limit = f"{formats.MOST_CELLS:,} cells in the used columns"
                raise LogError(self.name, f"it has more than {limit}. {formats.FEWER}")
        numbers = [*self._numbers.values(), *([self.time.numbers] if self.time else [])]
        marks = {mark for column in numbers for mark in column.marks}
        self.values = {name: x.finish(marks, sheet.delimiter) for name, x in self._numbers.items()}
        self.bad_cells = {name: x.bad_cells for name, x in self._numbers.items()}
        self._numbers.clear()
        if self.time:
            self.time.finish(marks, sheet.delimiter)
        self.notices = notices_of_guesses(numbers, self.place)
        self.is_summary: Array = np.isin(self.lines, [x for x, cells in tail if _is_summary(cells)])

    def place(self, index: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[index]}"

    def _without_headers(self, block: list[Row]) -> list[Row]:
        """Exports that were joined into one file repeat the header."""
        names, positions = self._header.names, self._header.positions.values()
        first, known = min(positions), {x for x in names if x and not x[0].isdigit()}
        suspects = [x for x in block if len(x[1]) > first and str(x[1][first]).strip() in known]
        for row in suspects:
            again = [text_of(x) for x in row[1]] + [""] * len(names)
            if all(again[i] == names[i] for i in positions):
                block.remove(row)
            elif len(known & set(again)) > 1:
                raise LogError(
                    f"{self.name}, {self.unit} {row[0]}",
                    "the names of the columns come again here, in another order. Save each part "
                    "as a file of its own, and give demonstrations the list of them",
                )
        return block

    def _add(self, block: list[Row]) -> None:
        if not block:
            return
        lines, rows = zip(*block, strict=True)
        positions, width, start = self._header.positions, len(self._header.names), len(self.lines)
        self.lines.extend(lines)
        lengths, needed = set(map(len, rows)), max(positions.values()) + 1
        if max(lengths) > width:
            self.overfull += [i for i, x in enumerate(rows, start) if any(map(text_of, x[width:]))]
        if min(lengths) < needed:
            rows = tuple([*x, *[""] * (needed - len(x))] for x in rows)
        columns = list(zip(*rows, strict=False))
        cells = {name: columns[position] for name, position in positions.items()}
        for name, column in self._numbers.items():
            column.add(cells[name])
        if self._episode is not None:
            labels = map(text_of, cells[self._episode])
            self.codes.extend(self.labels.setdefault(x, len(self.labels)) for x in labels)
        if self.time:
            self.time.add(cells[self.time.name])
        elif not start:
            middle = zip(self._header.names, rows[len(rows) // 2], strict=False)
            self.unused_time = next((name for name, x in middle if has_clock(x)), None)


def _is_summary(cells: Sequence[Any]) -> bool:
    return bool(_SUMMARY.fullmatch(next(filter(None, map(text_of, cells)), "")))


def read_samples(
    path: Path, columns: Mapping[str, Any] | None, measured: Sequence[str], notices: list[str]
) -> list[Samples]:
    """One for each sheet that has the `columns`. Those in `measured` are read if they exist."""
    name = str(paths.for_display(path))
    try:
        found = _read(path, columns, measured, notices)
    except ImportError as error:
        needs = f'reading it needs {error.name}. Install that with pip install ".[logs]"'
        raise LogError(name, needs) from None
    except OSError as error:
        raise LogError(name, f"it cannot be read ({error.strerror or error})") from None
    if not any(x.lines for x in found):
        raise LogError(name, "it has no rows of values")
    return [x for x in found if x.lines]


def _read(
    path: Path, columns: Mapping[str, Any] | None, measured: Sequence[str], notices: list[str]
) -> list[Samples]:
    named = ([x] if isinstance(x, str) else x for x in (columns or {}).values())
    needed = list(dict.fromkeys(itertools.chain.from_iterable(named)))
    wanted = list(dict.fromkeys([*needed, *measured]))
    keys, found, refusals = set(map(plain, wanted)), [], []
    sheets: Any = formats.sheets_of(path, lambda name: plain(name) in keys)
    with contextlib.closing(sheets):
        for sheet in sheets:
            rows = (row for row in sheet.rows if _has_content(row[1]))
            if not (head := list(itertools.islice(rows, _HEAD))):
                continue
            header = find_header(sheet, head, wanted)
            missing = [x for x in needed if x not in header.positions]
            if columns is None:
                refusals.append((-len(header.names), unnamed_columns(sheet, header)))
            elif missing:
                error = missing_column(sheet, head, header, missing[0])
                refusals.append((len(missing), error))
                # No refusal, as a sheet of lab results may well share the column of times.
                if header.positions:
                    notices.append(_of_left_out(sheet, missing, error))
            else:
                below = itertools.chain(head[header.row + 1 :], rows)
                found.append(Samples(sheet, header, columns, below))
                notices += found[-1].notices
    if refusals and not any(x.lines for x in found):
        raise min(refusals, key=operator.itemgetter(0))[1]
    return found


def _of_left_out(sheet: Sheet, missing: Sequence[str], error: LogError) -> str:
    place, problem = error.args
    where = "" if place == sheet.name else f"at {place}, "
    others = ", ".join(f'"{x}"' for x in missing[1:])
    also = f" It also lacks {others}." if others else ""
    return f"Of the demonstrations, all of {sheet.name} is left out: {where}{problem}.{also}"


def _has_content(cells: Sequence[Any]) -> bool:
    return any(map(str.strip, map(str, cells)))
