"""Settings as they were read, each with the place that it came from."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from exarl_lite.errors import UsageError


class Entry(NamedTuple):
    value: Any
    spelling: str  # the key that the user wrote
    source: str  # a file's path, or `GIVEN`


Entries = dict[str, Entry]
GIVEN = "given directly"  # as a flag, or as a keyword in Python


class Notices:
    """Collects the notices about a run's settings, without repeats."""

    def __init__(self) -> None:
        self._unused: dict[str, list[str]] = {}
        self._others: list[str] = []

    def no_effect(self, spelling: str, reason: str) -> None:
        if spelling not in self._unused.setdefault(reason, []):
            self._unused[reason].append(spelling)

    def add(self, notice: str) -> None:
        if notice not in self._others:
            self._others.append(notice)

    def unused(self) -> set[str]:
        return {key for keys in self._unused.values() for key in keys}

    def lines(self) -> list[str]:
        groups = [(", ".join(sorted(keys)), why) for why, keys in self._unused.items()]
        if len(groups) == 1:
            ((keys, why),) = groups
            return [f"{keys} {'have' if ',' in keys else 'has'} no effect: {why}.", *self._others]
        lines = "".join(f"\n  {keys}: {why}." for keys, why in groups)
        return [f"These settings have no effect:{lines}"] * bool(groups) + self._others


def entries_of(values: Mapping[str, Any], source: str) -> Entries:
    entries: Entries = {}
    for spelling, value in values.items():
        key = tidy_key(spelling)
        if key in entries:
            raise UsageError(f"{key} is set twice, once as {spelling!r}. Keep one.")
        entries[key] = Entry(value, key, source)
    return entries


def tidy_key(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def put(entries: Entries, key: str, entry: Entry) -> None:
    """Sets a key. If one source gives it in two spellings, their values must agree."""
    other = entries.get(key)
    if other is not None and str(other.value).lower() != str(entry.value).lower():
        raise UsageError(
            f"{entry.spelling} sets {key} to {reprlib.repr(entry.value)}, but {other.spelling} "
            f"sets it to {reprlib.repr(other.value)}. Keep one."
        )
    entries[key] = entry


def rename(entries: Entries, names: Mapping[str, str]) -> None:
    for old, new in names.items():
        if old in entries:
            put(entries, new, entries.pop(old))


def word_of(entry: Entry | None) -> str:
    return "" if entry is None else str(entry.value).strip().lower()


def read_as(kind: Any, entry: Entry, wanted: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(entry.value)
    except ValidationError:
        given = reprlib.repr(entry.value)
        raise UsageError(f"{entry.spelling} is {given}, but must be {wanted}.") from None
