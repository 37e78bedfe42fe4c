"""Temporary changes to environment variables."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

_replaced: list[Mapping[str, str | None]] = []  # the values before each `set_to`


@contextmanager
def restored(names: Iterable[str]) -> Iterator[None]:
    """Changes that the user's code makes to other variables stay."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextmanager
def set_to(values: Mapping[str, str]) -> Iterator[None]:
    _replaced.append(before := {name: os.environ.get(name) for name in values})
    try:
        with restored(values):
            os.environ.update(values)
            yield
    finally:
        _replaced.remove(before)


def original_value(name: str) -> str | None:
    """The value that a variable had before any `set_to`."""
    return next((before for before in _replaced if name in before), os.environ).get(name)
