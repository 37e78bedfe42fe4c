"""Turns a column's cells into numbers, whichever decimal mark and thousands separator they have."""

from __future__ import annotations

import array
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exarl_lite.logs.header import text_of
from exarl_lite.logs.log import LogError
from exarl_lite.trajectory import Array

_OTHER = {".": ",", ",": "."}
# A cell that can only be read with this decimal mark, as 1,5 or 1.234,5 but not 1,234.
_SHOWS_MARK = {
    mark: re.compile(
        rf"\n *[+-]?(?![1-9]\d{{0,2}}[{mark}]\d{{3}} *\n)(?:\d*|\d{{1,3}}(?:[{other}' ]\d{{3}})+)"
        rf"[{mark}]\d+(?:[eE][+-]?\d+)? *(?=\n)"
    )
    for mark, other in _OTHER.items()
}
_SEPARATORS = {x: re.compile(rf"[{x}' ](?<=\d.)(?=\d{{3}}(?!\d))") for x in (".", ",", "")}
_MILLIONS = re.compile(r"[+-]?\d{1,3}([.,])\d{3}(?:\1\d{3})+")
_TYPESET = {"\u2212": "-", "\u2019": "'"}
_NEGATIVE = re.compile(r"^ *(?:\(([\d.,' ]+)\)|([\d.,' ]+)-) *$", re.MULTILINE)  # (1.5) and 1.5-
_AS_ZEROS = str.maketrans("123456789", "000000000")
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "wahr"), 1.0),
    **dict.fromkeys(("false", "no", "off", "falsch"), 0.0),
}
_SAVE_PLAINLY = (
    "Save the file without separators of thousands, or with more or fewer than three decimals"
)
_MOST_KEPT = 200  # bad cells. A message shows only the first, but rows of units may come before it


class NumberColumn:
    """It is given its cells block by block. A cell that holds no number becomes NaN."""

    def __init__(self, name: str, place: Callable[[int], str], is_flag: bool = False) -> None:
        """`place` names a row by its index. A flag holds true and false, and false if empty."""
        self.name, self._place, self._is_flag = name, place, is_flag
        self.guess: tuple[int, float, str] | None = None  # the first such row, its value and mark
        self.bad_cells: dict[int, str] = {}
        self.marks: dict[str, tuple[int, str]] = {}  # the first cell that shows each decimal mark
        self._values = array.array("d")
        # Where a block begins, a mark, and the cells such as 1,234 that were read with it.
        self._doubtful: list[tuple[int, str, Array]] = []
        self._switches: list[tuple[int, Array]] = []

    def add(self, cells: Sequence[Any]) -> Array:
        """Returns their values so far, which `finish` may change."""
        start = len(self._values)
        try:
            self._add_text(cells)
        except TypeError:
            self._add_typed(cells)
        values = np.array(self._values[start:])
        if not np.isfinite(values).all():
            self._read_words(cells, values, start)
            self._values[start:] = array.array("d", values.tobytes())
        return values

    def skip(self, count: int) -> None:
        self._values.extend([math.nan] * count)

    def _add_typed(self, cells: Sequence[Any]) -> None:
        if set(map(type, cells)) <= {float, int, bool}:
            self._values.extend(cells)
            return
        start = len(self._values)
        self._add_text([x if isinstance(x, str) else "" for x in cells])
        for index, cell in enumerate(cells, start):
            if isinstance(cell, int | float):
                self._values[index] = cell

    def _add_text(self, cells: Sequence[str]) -> None:
        """The block is worked on as one text, which is several times faster than cell by cell."""
        text, start = _as_typed(cells), len(self._values)
        present = [mark for mark in _OTHER if mark in text]
        is_open = len(present) == 1 and not self.marks  # so there is no separator to remove
        if not is_open:
            self._find_marks(text, present, start)
        separator, plain = _OTHER[next(iter(self.marks))] if self.marks else "", text
        if separator in present or " " in text or "'" in text:
            plain = _SEPARATORS[separator].sub("", text)
        remaining = iter(plain.replace(",", ".").split("\n"))
        while len(self._values) < start + len(cells):
            try:
                self._values.extend(map(float, remaining))
            except ValueError:
                self._values.append(math.nan)
        if is_open and _are_all_doubtful(text, present[0], np.array(self._values[start:])):
            self._doubtful.append((start, present[0], np.ones(len(cells), bool)))
            return
        if is_open:
            self._find_marks(text, present, start)
        for mark in () if self.marks else present:
            doubtful = np.array([x.rstrip()[-4:-3] == mark for x in text.split("\n")])
            self._doubtful.append((start, mark, doubtful))

    def _find_marks(self, text: str, present: Sequence[str], start: int) -> None:
        for mark in (x for x in present if x not in self.marks):
            if found := _SHOWS_MARK[mark].search(f"\n{text}\n"):
                self.marks[mark] = start + text.count("\n", 0, found.start()), found[0].strip()

    def _read_words(self, cells: Sequence[Any], values: Array, start: int) -> None:
        switches = np.full(len(values), -1, np.int8)
        for index in np.flatnonzero(~np.isfinite(values)).tolist():
            text = text_of(cells[index])
            if self._is_flag and (not text or text.lower() in _SWITCHES):
                values[index] = _SWITCHES.get(text.lower(), 0)
                continue
            values[index], switches[index] = math.nan, _SWITCHES.get(text.lower(), -1)
            if millions := _MILLIONS.fullmatch(text):
                values[index] = float(text.replace(millions[1], ""))
                self.marks.setdefault(_OTHER[millions[1]], (start + index, text))
                for _, _, doubtful in (x for x in self._doubtful[-2:] if x[0] == start):
                    doubtful[index] = False
            elif len(self.bad_cells) < _MOST_KEPT:
                self.bad_cells[start + index] = text[:40]
        if (switches >= 0).any():
            self._switches.append((start, switches))

    def finish(self, marks_of_file: set[str], delimiter: str) -> Array:
        """`marks_of_file` are the decimal marks that any of the file's used columns show."""
        values = np.frombuffer(self._values)
        if len(self.marks) > 1:
            (first, one), (second, other) = sorted(self.marks.values())
            raise LogError(
                self._place(second),
                f'"{self.name}" is {other} here, but {one} at {self._place(first)}. Give all '
                "numbers of a column the same decimal mark",
            )
        shown = set(self.marks) or marks_of_file
        unsettled: dict[str, Array] = {}
        for start, mark, doubtful in self._doubtful:
            block = values[start : start + len(doubtful)]
            if shown == {_OTHER[mark]}:
                block[doubtful] = np.round(block[doubtful] * 1000)
            elif shown != {mark}:
                if mark not in unsettled:
                    unsettled[mark] = np.zeros(len(values), bool)
                unsettled[mark][start : start + len(block)] = doubtful & np.isfinite(block)
        for mark, doubtful in unsettled.items():
            if doubtful.any():
                self._guess(values, mark, doubtful, delimiter)
        # Among other numbers, "Off" is a status and not a 0.
        if self._switches and np.isin(values[~np.isnan(values)], (0, 1)).all():
            for start, switches in self._switches:
                values[start + np.flatnonzero(switches >= 0)] = switches[switches >= 0]
        return values

    def _guess(self, values: Array, mark: str, doubtful: Array, delimiter: str) -> None:
        """With nothing else to go by, a mark is decimal if the delimiter usually comes with it."""
        index, others = int(np.argmax(doubtful)), values[~doubtful]
        is_usual = (mark == ",") == (delimiter == ";")
        # A separator of thousands is missing from smaller numbers, while fixed decimals never are.
        # Where commas part the cells, though, points hardly ever part thousands.
        if is_usual and (delimiter == "," or not (others == others.round()).any()):
            self.guess = index, float(values[index]), mark
            return
        cell, decimal, whole = _spellings(values[index], mark)
        raise LogError(
            self._place(index),
            f'"{self.name}" is {cell}, which may mean {decimal} or {whole}, and no other cell '
            f"shows which. {_SAVE_PLAINLY}",
        )


def notices_of_guesses(columns: Sequence[NumberColumn], place: Callable[[int], str]) -> list[str]:
    """At most one for the finished `columns` of a sheet, as they are all read in the same way."""
    guesses = [(x.name, x.guess) for x in columns if x.guess]
    if not guesses:
        return []
    name, (index, value, mark) = guesses[0]
    cell, decimal, whole = _spellings(value, mark)
    names = ", ".join(dict.fromkeys(f'"{x}"' for x, _ in guesses))
    return [
        f'At {place(index)}, "{name}" is {cell}. It is read as the decimal number {decimal} and '
        f"not as {whole}, though no other cell shows which is meant. The same goes for all such "
        f"cells of {names}. {_SAVE_PLAINLY}, if that is wrong."
    ]


def _spellings(value: float, mark: str) -> tuple[str, str, str]:
    """A cell such as 1,234 as it is written, as a decimal number and as a whole one."""
    decimal = f"{value:.3f}"
    return decimal.replace(".", mark), decimal, decimal.replace(".", "")


def _as_typed(cells: Sequence[str]) -> str:
    """A line for each cell, with plain digits, spaces and signs."""
    text = "\n".join(cells)
    if text.count("\n") >= len(cells):
        text = "\n".join(x.replace("\n", " ") for x in cells)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_TYPESET))
    if "(" in text or ("-" in text and ("-\n" in text or text.endswith("-"))):
        text = _NEGATIVE.sub(r"-\1\2", text)
    return text


def _are_all_doubtful(text: str, mark: str, values: Array) -> bool:
    """Whether all cells are like 350,125. It is quicker than to search them for one that is not."""
    has_three_decimals = f"{text}\n".translate(_AS_ZEROS).count(f"{mark}000\n") == len(values)
    size = np.abs(values)
    return has_three_decimals and bool(((size >= 1) & (size < 1000)).all())
