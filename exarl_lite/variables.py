"""Environment variables that hold for a while."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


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
    with restored(values):
        os.environ.update(values)
        yield
