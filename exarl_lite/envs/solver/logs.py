"""A log for each copy of a solver, and a limit on those that restarts leave behind."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from exarl_lite.envs.solver.supervisor import LARGEST_LOG, keep_end
from exarl_lite.errors import UsageError

_SHORTENED = 10**5  # bytes
# By folder: the logs of this process's closed copies, oldest first, and their sizes.
_closed: defaultdict[Path, dict[Path, int]] = defaultdict(dict)


def new_log(folder: Path, name: str = "") -> Path:
    _make_room(_closed[folder])
    prefix = time.strftime("%Y%m%d-%H%M%S-") + (name and f"{name}-")
    try:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # another copy removed the empty folder
                handle, path = tempfile.mkstemp(".log", prefix, folder)
                os.close(handle)
                return Path(path)
    except OSError as error:
        raise UsageError(
            f"The Solver cannot write its log in {folder}: {error.strerror}. Give it other logs."
        ) from None


def close_log(log: Path) -> None:
    """An empty log is removed. Its folder is removed too if nothing else is in it."""
    with contextlib.suppress(OSError):
        if size := log.stat().st_size:
            _closed[log.parent][log] = size
        else:
            log.unlink()
            log.parent.rmdir()


def _make_room(sizes: dict[Path, int]) -> None:
    """Shorten and then remove the oldest logs, until all together fit in `LARGEST_LOG`."""
    for log in [log for log, size in sizes.items() if size > _SHORTENED]:
        if sum(sizes.values()) > LARGEST_LOG:
            sizes[log] = _SHORTENED
            with contextlib.suppress(OSError), log.open("r+b", buffering=0) as file:
                keep_end(file.fileno(), _SHORTENED)
    while sum(sizes.values()) > LARGEST_LOG:
        del sizes[oldest := next(iter(sizes))]
        with contextlib.suppress(OSError):
            oldest.unlink()
