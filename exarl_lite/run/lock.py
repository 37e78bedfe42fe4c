"""Keeps two runs from writing to one folder."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exarl_lite.errors import UsageError
from exarl_lite.run.progress import tell

_FILE = ".lock"
_held: set[Path] = set()  # the system's locks do not keep the threads of one process apart


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: it ends with its process, and no forked simulator keeps it alive."""
    path = folder.resolve() / _FILE
    if path in _held:
        raise _in_use(folder, "this process")
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        _take(descriptor, folder)
        _held.add(path)
        yield
    finally:
        _held.discard(path)
        os.close(descriptor)


def _take(descriptor: int, folder: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            raise _in_use(folder, holder or "another process") from None
        tell(f"This file system has no locks. Do not start a second run in {folder}.")
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())


def _in_use(folder: Path, holder: str) -> UsageError:
    return UsageError(f"{folder} is in use by another run ({holder}). Stop that one first.")
