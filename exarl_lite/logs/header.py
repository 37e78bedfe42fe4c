"""Finds a log's row of column names, and in it the columns that `log_columns` names."""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from exarl_lite.logs.formats import Row, Sheet
from exarl_lite.logs.log import LogError

_MOST_LISTED = 40
_VALUE = re.compile(r"[-+.,:/\d\sTZeE]*\d[-+.,:/\d\sTZeE]*")  # a number, or a time in digits
_LONG_FORMAT = (
    "The log seems to have a row for each tag and time. Export it with a column for each tag, "
    "and with values interpolated at a fixed interval"
)


class Header(NamedTuple):
    row: int  # among those that are not blank, from 0
    names: list[str]  # of all columns
    positions: dict[str, int]  # by the name that the settings use


def plain(name: str) -> str:
    """A name without its spaces and case."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def text_of(cell: Any) -> str:
    """Excel gives a whole number as a float."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None else str(int(cell) if is_whole else cell).strip()


def find_header(sheet: Sheet, head: Sequence[Row], wanted: Sequence[str]) -> Header:
    """`head` has the sheet's first rows. Names that are not found get no position."""
    rows, keys = [[text_of(x) for x in cells] for _, cells in head], set(map(plain, wanted))
    counts = [len(keys & set(map(plain, row))) for row in rows]
    first = counts.index(max(counts))
    # A title may list the tags too, so the last such row above the values is taken.
    end = next((i for i in range(first + 1, len(rows)) if _has_values(rows[i])), len(rows))
    index = max(range(first, end), key=lambda i: (counts[i], i))
    if counts[index] < 2 and (not counts[index] or _has_values(rows[index])):
        index = _likely_header(rows)
    names, positions = rows[index], {}
    for name in wanted:
        exact = [i for i, x in enumerate(names) if x == name]
        found = exact or [i for i, x in enumerate(names) if plain(x) == plain(name)]
        if len(found) > 1:
            raise LogError(
                sheet.place(head[index][0]),
                f'columns {found[0] + 1} and {found[1] + 1} are both named "{name}". Rename one',
            )
        if found:
            positions[name] = found[0]
    return Header(index, names, positions)


def _has_values(row: Sequence[str]) -> bool:
    values = sum(bool(_VALUE.fullmatch(x)) and not re.fullmatch(r"[TZeE]+\d+", x) for x in row)
    return values >= max(2, sum(map(bool, row)) / 2)


def _likely_header(rows: Sequence[Sequence[str]]) -> int:
    """The first of the fullest rows above the values."""
    full = max(sum(map(bool, row)) for row in rows) / 2
    starts = (i for i, row in enumerate(rows) if _has_values(row) and sum(map(bool, row)) > full)
    return max(range(next(starts, len(rows)) or 1), key=lambda i: sum(map(bool, rows[i])))


def missing_column(sheet: Sheet, head: Sequence[Row], header: Header, name: str) -> LogError:
    for number, cells in head[header.row + 1 :]:
        if plain(name) in (plain(text_of(x)) for x in cells) and any(map(_is_value, cells)):
            problem = f'"{name}" is in a cell here, and not the name of a column. {_LONG_FORMAT}'
            return LogError(sheet.place(number), problem)
    if _has_values(header.names):
        return LogError(sheet.name, "it has no row of column names above its values. Add one")
    names = {plain(x): x for x in header.names if x}
    longer = [x for x in names if plain(name) in x]  # as with a unit after the tag
    nearest = [*difflib.get_close_matches(plain(name), longer or names, 1), *longer][:1]
    return LogError(
        sheet.name,
        f'it has no column "{name}", which log_columns names. '
        + "".join(f'Did you mean "{names[x]}"? ' for x in nearest)
        + f"Its columns are {_listed(header.names)}",
    )


def _is_value(cell: Any) -> bool:
    return bool(_VALUE.fullmatch(text_of(cell)))


def unnamed_columns(sheet: Sheet, header: Header) -> LogError:
    names = [x for x in header.names if x]
    times = [x for x in names if re.search("time|date|zeit", x, re.IGNORECASE)][:1]
    others = [x for x in names if x not in times]
    example: dict[str, Any] = {"time": times[0]} if times else {}
    example |= {"observation": others[:-1][:2] or ["TI101"], "action": others[-1:] or ["TV101"]}
    return LogError(
        sheet.name,
        f"log_columns must say which of its columns to read. They are {_listed(names)}. "
        f"An example of the setting is --log_columns '{json.dumps(example, ensure_ascii=False)}'",
    )


def _listed(names: Sequence[str]) -> str:
    shown = [f'"{x[:80]}"' for x in names if x]
    more = len(shown) - _MOST_LISTED
    return ", ".join(shown[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
