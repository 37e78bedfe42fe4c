"""Reads the user's config, and writes the config.json that repeats a run."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Iterator, Set
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from exarl_lite import migration, paths, references, storage
from exarl_lite.config import origin
from exarl_lite.config.settings import KEYWORDS, Settings
from exarl_lite.config.values import parse_json
from exarl_lite.errors import UsageError

DEFAULT_FILE = "learner_cfg.json"
RUN_FILE = "config.json"
_MAX_BYTES = 1 << 20
_OUR_HEADER = b'{\n  "format_version": '
_PLACEHOLDER, _LONGEST_SMALL_VALUE = "$not_stored", 1000


def find_config(path: Path) -> Path:
    """Returns `path`, or the config in it if it is a folder."""
    try:
        path = path.expanduser()
        if (folder := paths.absolute(path)).is_dir():
            return path / (RUN_FILE if (folder / RUN_FILE).is_file() else DEFAULT_FILE)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Cannot read the config {reprlib.repr(str(path))}: {error}.") from None
    return path


class Config(NamedTuple):
    values: dict[str, Any]
    is_stored: bool  # this program wrote it, so its keys need not be the user's choices


def read_config(path: Path) -> dict[str, Any]:
    return load_config(path).values


def load_config(path: Path) -> Config:
    values = read_object(path)
    values.pop("$schema", None)
    if "format_version" not in values:
        return Config(values, is_stored=False)
    storage.check_format_version(version := values.pop("format_version"), path)
    if path.name == RUN_FILE:
        values = origin.relocated(values, paths.absolute(path).parent)
    return Config(migration.upgrade_config(values, version), is_stored=True)


def read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object in any Unicode encoding, with comments and trailing commas."""
    try:
        with paths.absolute(path).open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the config {path}: {cause}.") from None
    if len(raw) > _MAX_BYTES and raw.startswith(_OUR_HEADER):  # a run's config has no limit
        content = storage.read_json(paths.absolute(path))  # this checks the version
        return {"format_version": int(raw[len(_OUR_HEADER) :].partition(b",")[0])} | content
    if len(raw) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large to be a config.")
    try:
        content = parse_json(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"{path} {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f'{path} must hold a JSON object, such as {{"agent": "DQN"}}.')
    return content


def write_config(path: Path, settings: Settings) -> None:
    storage.write_json(path, stored(settings))


def stored(settings: Settings) -> dict[str, Any]:
    """The settings as JSON. A placeholder replaces an object that JSON cannot hold, or is huge."""
    values = plain(dict(settings))
    too_long = len(json.dumps(values, indent=2)) > _MAX_BYTES

    def kept(value: Any) -> Any:
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: plain(x) if key == "wrapper" else kept(x) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [kept(item) for item in value]
        if hasattr(value, "tolist"):
            fits = not too_long or len(json.dumps(plain(value))) <= _LONGEST_SMALL_VALUE
        else:
            fits = isinstance(value, Set | os.PathLike) or survives_json(value)
        return plain(value) if fits else {_PLACEHOLDER: type(value).__name__}

    return values | {key: kept(getattr(settings, key)) for key in KEYWORDS}


def refuse_placeholders(settings: Settings) -> None:
    def placeholders(value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            yield from [value[_PLACEHOLDER]] if _PLACEHOLDER in value else []
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else ():
            yield from placeholders(item)

    for key in KEYWORDS:
        for kind in placeholders(getattr(settings, key)):
            raise UsageError(
                f"{key} held Python objects, such as one of type {kind}, which are not stored. "
                "Give it again."
            )


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. Code becomes its name, and other objects their text."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum | Set | BaseModel):  # in an algorithm's own settings
        return to_jsonable_python(value, fallback=str)
    if callable(value) or hasattr(value, "act"):  # a controller has `act`
        return references.name_of(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)


def survives_json(value: Any) -> bool:
    """Whether `plain` loses nothing of these keyword arguments."""
    if isinstance(value, dict):  # a wrapper itself is stored by its name
        kept = {key: item for key, item in value.items() if key != "wrapper"}
        return all(isinstance(key, str) and survives_json(item) for key, item in kept.items())
    if isinstance(value, list | tuple):
        return all(map(survives_json, value))
    return value is None or isinstance(value, str | int | float)
