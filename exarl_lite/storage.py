"""Stored files: versioned JSON, and writes that a kill cannot leave half done."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from exarl_lite import migration
from exarl_lite.errors import UsageError, WriteError

T = TypeVar("T")

FORMAT_VERSION = 3
FORMAT_VERSIONS = range(1, FORMAT_VERSION + 1)  # `migration` converts the earlier ones


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    draft = path.with_name(f".draft-{path.name}")
    with writing(path):
        try:
            yield draft
            flush_to_disk(draft)
            draft.replace(path)
        finally:
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in any OSError, as the system's error for a full disk names no file."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from None


def next_free_path(path: Path) -> Path:
    """Add the lowest free suffix of -1, -2 and so on."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def flush_to_disk(path: Path) -> None:
    """Make a file, or a folder's list of files, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def prepare_output_path(path: Path) -> None:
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


def write_report(path: Path, content: Mapping[str, Any]) -> None:
    """A report may replace an earlier one, but no other file."""
    check_report_path(path, next(iter(content)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def check_report_path(path: Path, key: str) -> None:
    """A file counts as an earlier report if it has `key`."""
    with contextlib.suppress(UsageError, OSError):
        if not path.exists() or (
            path.is_file() and (not path.stat().st_size or key in read_json(path))
        ):
            return
    raise UsageError(f"{path} cannot be written, or is not such a report. Choose another name.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is cut off or damaged: expected JSON, but {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is damaged: expected a JSON object.")
    check_format_version(version := content.pop("format_version", None), path)
    return migration.upgrade_json(content, version, path)


def read_record(path: Path, kind: TypeAdapter[T]) -> T:
    try:
        return kind.validate_python(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is damaged at {where}: {first['msg']}.") from None


def as_json(value: Any) -> Any:
    """Named tuples and dataclasses become objects, which `read_record` turns back."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, list | tuple) else value


def check_format_version(version: object, path: Path) -> None:
    if version not in FORMAT_VERSIONS:
        newer = isinstance(version, int) and version > FORMAT_VERSION
        raise UsageError(
            f"{path} has format_version {version!r}, but this exarl_lite reads up to "
            f"{FORMAT_VERSION}." + (" Upgrade exarl_lite to open it." if newer else "")
        )
