"""The folder in which compiled programs are kept between runs.

An entry's name is a hash of all that decides its content, so a stale entry is never found. A
damaged one fails its checksum. A run never depends on this folder: what cannot be read is compiled
again, and what cannot be written is not kept.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import stat
import sys
import uuid
from pathlib import Path

import exarl_lite
from exarl_lite import paths

VARIABLE = "EXARL_LITE_CACHE"
MOST_BYTES = 500 << 20
_CHECKSUM_BYTES = 32
_UNUSABLE = OSError, RuntimeError  # the second if the user has no home
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{32})")  # an entry, or its draft
_PROCESSOR_LINE = re.compile(r"^(?:model name|flags|Features|CPU part|cpu\s*:).*", re.MULTILINE)
_COMPILERS_VARIABLES = ("XLA_", "TF_", "JAX_", "KERAS_", "NVIDIA_TF32", "NPROC")


def name_for(*parts: object) -> str:
    """An entry's name, from bytes and from values whose `repr` is the same in every process."""
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(b"%d:%b" % (len(content), content))
    return digest.hexdigest()


def is_usable() -> bool:
    with contextlib.suppress(*_UNUSABLE):
        return _folder() is not None
    return False


def read(name: str) -> bytes | None:
    try:
        if (folder := _folder()) is None:
            return None
        stored = (path := folder / f"{name}.entry").read_bytes()
        path.touch()  # the entries that were used longest ago are removed first
    except _UNUSABLE:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """Several processes may write the same entry at once, so each has a draft of its own."""
    with contextlib.suppress(*_UNUSABLE):
        if (folder := _folder()) is None or len(content) > MOST_BYTES // 4:
            return
        draft = folder / f"{name}.{uuid.uuid4().hex}"
        try:
            draft.touch(0o600)
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(folder / f"{name}.entry")
        finally:
            draft.unlink(missing_ok=True)
        _remove_oldest(folder)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _folder() -> Path | None:
    """Entries are code, so a folder in which another user can write is not used."""
    if (given := os.environ.get(VARIABLE)) == "off":
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "exarl_lite")
    folder = paths.absolute(Path(given or usual).expanduser())
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if is_private else None


def _remove_oldest(folder: Path) -> None:
    files = [(x.stat(), x) for x in folder.iterdir() if _OWN_FILE.fullmatch(x.name)]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + status.st_size) > MOST_BYTES:
            path.unlink()


def machine() -> tuple[object, ...]:
    """What compiled code depends on, besides the backend. Unlike nodes may share one folder."""
    variables = sorted(x for x in os.environ.items() if x[0].startswith(_COMPILERS_VARIABLES))
    return sys.version, _processor(), variables


@functools.cache
def _processor() -> list[str]:
    if (description := Path("/proc/cpuinfo")).exists():
        return sorted({*_PROCESSOR_LINE.findall(description.read_text())}) or [platform.node()]
    return [platform.node()]


def source_hash(folder: str = "") -> str | None:
    """Of the package's code, or of one of its folders.

    None if that code has changed since it was imported, as this process may run either version.
    """
    files = sorted((Path(exarl_lite.__file__).parent / folder).rglob("*.py"))
    with contextlib.suppress(OSError):  # such as for an editor's link to an unsaved file
        if files and max(file.stat().st_ctime for file in files) < exarl_lite.IMPORTED_AT:
            return name_for(*(file.read_bytes() for file in files))
    return None
