"""Reads a config as people save it, and writes the one that repeats a run."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Set
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from exarl_lite import references, storage
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import parse_json
from exarl_lite.errors import UsageError

DEFAULT_FILE = "learner_cfg.json"
RUN_FILE = "config.json"
_MAX_BYTES = 1 << 20


def find_config(path: Path) -> Path:
    """The file itself, or the one in a folder."""
    try:
        path = path.expanduser()
        if path.is_dir():
            return path / (RUN_FILE if (path / RUN_FILE).is_file() else DEFAULT_FILE)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Cannot read the config {reprlib.repr(str(path))}: {error}.") from None
    return path


def read_config(path: Path) -> dict[str, Any]:
    content = read_object(path)
    content.pop("$schema", None)
    storage.check_format_version(content.pop("format_version", storage.FORMAT_VERSION), path)
    return content


def read_object(path: Path) -> dict[str, Any]:
    """JSON as people save it: in any Unicode form, with comments and trailing commas."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the config {path}: {cause}.") from None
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
    storage.write_json(path, plain(dict(settings)))


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. Code becomes its name, and other objects their text."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum | Set | BaseModel):  # as an algorithm's own settings may be
        return to_jsonable_python(value, fallback=str)
    if callable(value):
        return references.name_of(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)


def survives_json(value: Any) -> bool:
    """Whether `plain` keeps all that there is to these keyword arguments."""
    if isinstance(value, dict):  # a wrapper itself is stored by its name
        kept = {key: item for key, item in value.items() if key != "wrapper"}
        return all(isinstance(key, str) and survives_json(item) for key, item in kept.items())
    if isinstance(value, list | tuple):
        return all(map(survives_json, value))
    return value is None or isinstance(value, str | int | float)
