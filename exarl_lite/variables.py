"""Environment variables that hold for a while."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

_replaced: list[Mapping[str, str | None]] = []  # by each `set_to`, outermost first


@contextmanager
def restored(names: Iterable[str]) -> Iterator[None]:
    """Afterwards these are as they were. Others stay as the user's code has set them."""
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
    """Its value outside of any `set_to`."""
    return next((before for before in _replaced if name in before), os.environ).get(name)
