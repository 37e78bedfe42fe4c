"""Temporary changes to environment variables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_replaced: list[Mapping[str, str | None]] = []  # the values before each `set_to`


@contextmanager
def set_to(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable. Changes that the user's code makes to other variables stay."""
    _replaced.append(before := {name: os.environ.get(name) for name in values})
    try:
        _update(values)
        yield
    finally:
        _update(before)
        _replaced.remove(before)


def _update(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def original_value(name: str) -> str | None:
    """The value that a variable had before any `set_to`."""
    return next((before for before in _replaced if name in before), os.environ).get(name)
