"""Reads a config as people save it, and writes the one that repeats a run."""

from __future__ import annotations

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import json5

from exarl_lite import references, storage
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError

DEFAULT_FILE = "learner_cfg.json"
RUN_FILE = "config.json"
_MAX_BYTES = 1 << 20


def read_config(path: Path) -> dict[str, Any]:
    """The keys of a config file, or of the one in a folder."""
    try:
        if path.is_dir():
            path = _file_in(path)
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(raw) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large to be a config.")
    content = _parse(raw, path)
    if not isinstance(content, dict):
        raise UsageError(f'{path} must hold a JSON object, such as {{"agent": "DQN"}}.')
    storage.check_format_version(content.pop("format_version", storage.FORMAT_VERSION), path)
    return content


def _file_in(folder: Path) -> Path:
    unread = sorted(path.name for path in folder.glob("*_cfg") if path.is_dir())
    if unread:
        raise UsageError(
            f"{folder} spreads its settings over {', '.join(unread)}, which are not read. "
            f"Put the keys in one {DEFAULT_FILE}."
        )
    return folder / (RUN_FILE if (folder / RUN_FILE).is_file() else DEFAULT_FILE)


def _parse(raw: bytes, path: Path) -> Any:
    def refuse_repeats(pairs: Any) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UsageError(f"{path} sets {key!r} {count} times. Keep one.")
        return dict(pairs)

    try:
        text = raw.decode(json.detect_encoding(raw))
        try:
            return json.loads(text, object_pairs_hook=refuse_repeats)
        except json.JSONDecodeError:  # json5 is slow, so it only gets what needs it
            return json5.loads(text, object_pairs_hook=refuse_repeats)
    except UsageError:
        raise
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a config.") from None
    except ValueError as error:
        cause = re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error))
        raise UsageError(f"{path} is not valid JSON: {cause}.") from None


def write_config(path: Path, settings: Settings) -> None:
    storage.write_json(path, plain(dict(settings)))


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. Code becomes its name, and other objects their text."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(value):
        return references.name_of(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return value if value is None or isinstance(value, str | int | float) else str(value)
