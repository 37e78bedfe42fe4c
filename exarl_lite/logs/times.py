"""Turns a column of times into seconds, or leaves it as numbers if it holds those."""

from __future__ import annotations

import array
import datetime as dt
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from exarl_lite.logs.header import text_of
from exarl_lite.logs.log import LogError
from exarl_lite.logs.numbers import NumberColumn
from exarl_lite.trajectory import Array

DAY = 86_400
_CLOCK = re.compile(
    r"(?<!\d)(\d{1,3}):(\d\d?)(?::(\d\d?)(?:[.,:](\d+))?|(?![.,]?\d))(?: ?([AaPp])\.? ?[Mm]\.?)?"
)
# Clocks without colons, as in 20240201T103000 and 1.2.2024 10.30.00.
_COMPACT = re.compile(r"^((?:19|20)\d\d[01]\d[0-3]\d)[T_ -]?([0-2]\d)([0-5]\d)([0-5]\d)?(?!\d)")
_DOTTED = re.compile(r"(\d)[ T_](\d\d?)[.h-](\d\d)(?:[.-](\d\d))?(?![\d:])")
_MINUTES = re.compile(r"\d\d?:\d\d[.,]\d+")  # all that Excel saves of a time with milliseconds
_IN_DIGITS = re.compile(r"(?<![\d:])(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d)(?!\d)")
# Which of those three numbers are the year, the month and the day.
_ORDERS = {"day": (2, 1, 0), "month": (2, 0, 1), "year": (0, 1, 2)}
_DAYS = re.compile(r"(\d+) days?,? *")  # of an elapsed time, as Python and pandas write it
_MONTHS = (  # in German, French and Spanish, where dateutil lacks them
    *("januar janv janvier ene enero", "februar févr février febrero", "mär mrz märz mars marzo"),
    *("avr avril abr abril", "mai mayo", "juni juin junio", "juli juil juillet julio"),
    *("août ago agosto", "septembre septiembre", "okt oktober octobre octubre"),
    *("novembre noviembre", "dez dezember déc décembre dic diciembre"),
)
_ENGLISH = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_IN_ENGLISH = {
    name: english
    for names, english in zip(_MONTHS, _ENGLISH, strict=True)
    for name in names.split()
}
_MIDNIGHT = "00:00:00"
_EPOCH = dt.datetime(1970, 1, 1)


class TimeColumn:
    """It is given its cells block by block.

    dateutil needs a minute for a million times, so the clock is split off, and dateutil reads each
    different date and offset only once.
    """

    def __init__(self, name: str, place: Callable[[int], str]) -> None:
        self.name, self._place = name, place
        self.numbers = NumberColumn(name, place)
        self.kind = "number"  # or "date", or "clock" for times of day alone
        self.has_offsets = False
        self._dates: dict[str, int] = {"": 0}  # each with a clock that reads midnight
        self._codes, self._seconds = array.array("q"), array.array("d")
        self._values = np.zeros(0)
        self._midnights: dict[str, Array] = {}  # of each date, for every order that fits them all

    def add(self, cells: Sequence[Any]) -> None:
        cells = [x if isinstance(x, str) else _from_typed(x) for x in cells]
        split: list[Any] = [_split(x) if isinstance(x, str) else None for x in cells]
        if all(split):
            self.numbers.skip(len(cells))
        else:
            numbers = self.numbers.add(["" if y else x for x, y in zip(cells, split, strict=True)])
            others = (
                "" if math.isfinite(y) else text_of(x) for x, y in zip(cells, numbers, strict=True)
            )
            split = [x or (y, 0.0) for x, y in zip(split, others, strict=True)]
        dates, seconds = zip(*split, strict=True)
        for date in dict.fromkeys(dates):
            self._dates.setdefault(date, len(self._dates))
        self._codes.extend(map(self._dates.__getitem__, dates))
        self._seconds.extend(seconds)

    def finish(self, marks_of_file: set[str], delimiter: str) -> None:
        codes = np.array(self._codes)
        numbers = self.numbers.finish(marks_of_file, delimiter)
        parsed = {order: [_parsed(x, order) for x in self._dates] for order in _ORDERS}
        fits = {order: np.array([x is not None for x in parsed[order]]) for order in _ORDERS}
        is_date = np.any(list(fits.values()), axis=0)
        is_clock = np.array([x.strip() == _MIDNIGHT for x in self._dates])
        rows = {"number": np.isfinite(numbers), "date": is_date[codes], "clock": is_clock[codes]}
        self.kind = max(rows, key=lambda kind: np.count_nonzero(rows[kind]))
        self._values = numbers if self.kind == "number" else np.array(self._seconds)
        self._values[~rows[self.kind]] = math.nan
        if self.kind != "date":
            return
        if not (orders := [x for x in _ORDERS if (fits[x] == is_date).all()]):
            misfits = (int(np.argmax(is_date & ~fits[x])) for x in ("day", "month"))
            raise self._differ(misfits, "Write all dates with the day and month in the same order")
        dates = {i: x for i, x in enumerate(parsed[orders[0]]) if x is not None}
        if len(kinds := {x.tzinfo is None: i for i, x in reversed(dates.items())}) > 1:
            raise self._differ(kinds.values(), "Give all times an offset from UTC, or none")
        self.has_offsets = False in kinds
        self._midnights = {x: np.array([_in_seconds(y) for y in parsed[x]]) for x in orders}

    def _differ(self, two_dates: Iterable[int], cure: str) -> LogError:
        first, second = sorted(self._codes.index(x) for x in two_dates)
        problem = f'"{self.name}" has {self.date(second)} here, but {self.date(first)} at'
        return LogError(self._place(second), f"{problem} {self._place(first)}. {cure}")

    def date(self, index: int) -> str:
        """What a row's cell holds besides its clock."""
        return " ".join(list(self._dates)[self._codes[index]].replace(_MIDNIGHT, " ").split())[:40]

    def ends(self) -> dict[str, tuple[float, float]]:
        """The first and the last date, by each order of day, month and year that is possible."""
        return {order: (np.nanmin(x), np.nanmax(x)) for order, x in self._midnights.items()}

    def dates_in_digits(self) -> set[str]:
        return {found[0] for date in self._dates if (found := _IN_DIGITS.search(date))}

    def times(self, order: str) -> Array:
        if self.kind == "date":
            return np.round(self._midnights[order][np.array(self._codes)] + self._values, 5)
        if self.kind == "clock" and np.nanmax(self._values) <= DAY:
            known = ~np.isnan(self._values)
            self._values[known] = np.unwrap(self._values[known], period=DAY)
        return self._values


def times_of(columns: Sequence[TimeColumn], notices: list[str]) -> list[Array]:
    """Where 01/02/2024 can be read in several ways, the one that keeps the rows closest is used."""
    ends = [x.ends() or dict.fromkeys(_ORDERS, (math.nan, math.nan)) for x in columns]
    spans = [{order: np.nan_to_num(b - a) for order, (a, b) in x.items()} for x in ends]
    best = [[order for order in x if x[order] == min(x.values())] for x in spans]

    def orders(preferred: str) -> list[str]:
        return [preferred if preferred in own else own[0] for own in best]

    def misfit(preferred: str) -> tuple[int, float]:
        dates = np.array([x[order] for x, order in zip(ends, orders(preferred), strict=True)])
        dates = dates[~np.isnan(dates)]
        return sum(preferred not in own for own in best), np.ptp(dates) if len(dates) else 0

    chosen = min(_ORDERS, key=misfit)
    dates = set().union(*(x.dates_in_digits() for x in columns))
    if len(dates) > 1 and sum(all(order in x for x in ends) for order in _ORDERS) > 1:
        notices.append(
            f"The dates of the demonstrations, such as {min(dates)}, are read with the {chosen} "
            "first, as no other order puts them closer together."
        )
    return [x.times(order) for x, order in zip(columns, orders(chosen), strict=True)]


def has_clock(cell: Any) -> bool:
    return bool(_CLOCK.search(text_of(cell)))


def _from_typed(cell: Any) -> Any:
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if isinstance(cell, int | float) and not 1.9e11 < cell < 2.1e13:  # which may be 202402011030
        return cell
    return text_of(cell)


def _split(text: str) -> tuple[str, float] | None:
    """The text with its clock set to midnight, and the seconds that the clock showed."""
    if not text.isascii():  # as with the narrow space before PM
        text = unicodedata.normalize("NFKC", text)
    if not (clock := _CLOCK.search(text)):
        if found := _MINUTES.fullmatch(text.strip()):
            return _split(f"0:{found[0]}")
        if not (found := _COMPACT.match(text.strip()) or _DOTTED.search(text)):
            return None
        with_colons = f"{found[1]} {found[2]}:{found[3]}:{found[4] or '00'}"
        return _split(found.string[: found.start()] + with_colons + found.string[found.end() :])
    hours, minutes, seconds, fraction, half = clock.groups()
    hour = int(hours) % 12 + 12 * (half in "Pp") if half else int(hours)
    second = float(f"{seconds}.{fraction}" if fraction else seconds or 0)
    if "day" in text and (days := _DAYS.match(text)):
        text, hour = text[days.end() :], hour + 24 * int(days[1])
    return text.replace(clock[0], _MIDNIGHT, 1), hour * 3600 + int(minutes) * 60 + second


def _parsed(date: str, order: str) -> dt.datetime | None:
    from dateutil import parser

    if found := _IN_DIGITS.search(date):
        year, month, day = (found.groups()[i] for i in _ORDERS[order])
        if len(day) > 2 or len(year) < 2 or int(month) > 12:
            return None
        date = date.replace(found[0], f"{('20' + year)[-4:]}-{month:0>2}-{day:0>2}")
    if len(re.findall(r"\d", date.replace(_MIDNIGHT, ""))) < (1 if _MIDNIGHT in date else 3):
        return None  # dateutil would complete "May" or "Sun" to a date
    date = re.sub(r"(UTC|GMT) ?(?=[+-])", "", date)  # or dateutil would reverse the sign
    date = re.sub(r"[^\W\d]+", lambda word: _IN_ENGLISH.get(word[0].lower(), word[0]), date)
    try:
        # A zone's name is ignored, as the same letters mean different zones.
        parsed = parser.parse(date, default=dt.datetime(2000, 1, 1), tzinfos=lambda _, x: x)
        parsed.utcoffset()  # which fails if it is a day or more
    except (ValueError, OverflowError):
        return None
    return parsed


def _in_seconds(date: dt.datetime | None) -> float:
    if date is None:
        return math.nan
    return (
        date.replace(tzinfo=None) - _EPOCH - (date.utcoffset() or dt.timedelta())
    ).total_seconds()
