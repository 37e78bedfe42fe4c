"""The user's paths are relative to the folder in which the command began.

The current folder cannot serve, because the user's code may change it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_start: ContextVar[Path | None] = ContextVar("start", default=None)


@contextmanager
def pinned_start_folder() -> Iterator[None]:
    """Make the current folder the start folder inside `with`, and return to it afterwards."""
    ensure_current_folder()
    token = _start.set(start := Path.cwd())
    try:
        yield
    finally:
        _start.reset(token)
        with contextlib.suppress(OSError):
            os.chdir(start)


def start_folder() -> Path:
    return _start.get() or Path.cwd()


def absolute(path: str | os.PathLike[str]) -> Path:
    return start_folder() / os.path.expanduser(path)  # noqa: PTH111 (it never raises)


def for_display(path: Path) -> Path:
    return path.relative_to(start_folder()) if path.is_relative_to(start_folder()) else path


def ensure_current_folder() -> None:
    """An env may delete the folder that it worked in, and many libraries fail without one."""
    with contextlib.suppress(OSError):
        if Path.cwd().is_dir():
            return
    start = _start.get()
    os.chdir(start if start is not None and start.is_dir() else Path.home())


def resolve_path(
    value: Any, *folders: Path, exists: Callable[[Path], bool] = os.path.exists
) -> Any:
    """A path made absolute, from the first of `folders` that holds it. Or a list of them."""
    if isinstance(value, list | tuple):
        return [resolve_path(item, *folders, exists=exists) for item in value]
    if isinstance(value, str | Path) and str(value):
        for folder in folders:
            if exists(path := folder / os.path.expanduser(value)):  # noqa: PTH111
                return str(path.resolve())
    return value


def resolve_reference(value: Any, *folders: Path) -> Any:
    """Do as `resolve_path` does for the file in `file.py:name`."""
    return map_files(value, lambda file: resolve_path(file, *folders, exists=os.path.isfile))


def map_files(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the path of each file in a setting that names code."""
    if isinstance(value, list | tuple):
        return [map_files(item, change) for item in value]
    if isinstance(value, Mapping) and "wrapper" in value:
        return {**value, "wrapper": map_files(value["wrapper"], change)}
    if isinstance(value, str) and "\0" not in value:
        file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
        if file.endswith(".py"):
            return change(file) + colon + name
    return value


def map_models(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each path of an .fmu file among an env's arguments."""
    if type(value) is dict:
        return {key: map_models(item, change) for key, item in value.items()}
    if type(value) is list:
        return [map_models(item, change) for item in value]
    is_model = isinstance(value, str) and value.lower().endswith(".fmu") and "\0" not in value
    return change(value) if is_model else value
