"""Stored files: versioned JSON, and writes that a kill cannot leave half done."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from exarl_lite.errors import UsageError

FORMAT_VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def prepare_new(path: Path) -> None:
    """Make ready to write where the user asked, which must not cost them a file."""
    try:
        if path.exists():
            raise UsageError(f"{path} exists already. Remove it, or choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: its folder is not writable.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is cut off or damaged: expected JSON, but {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is damaged: expected a JSON object.")
    check_format_version(content.pop("format_version", None), path)
    return content


def check_format_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        newer = isinstance(version, int) and version > FORMAT_VERSION
        raise UsageError(
            f"{path} has format_version {version!r}, but this exarl_lite reads {FORMAT_VERSION}."
            + (" Upgrade exarl_lite to open it." if newer else "")
        )
