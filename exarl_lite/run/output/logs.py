"""Files that a run only appends to. A checkpoint notes their sizes, and a resume cuts them back."""

from __future__ import annotations

import contextlib
import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import storage
from exarl_lite.run.output import folder

_PATTERNS = (
    *(folder.EPISODES, folder.EVALUATIONS, folder.METRICS),
    *("steps.csv", "steps-[0-9]*.csv", f"{folder.TENSORBOARD}/events.out.tfevents.*"),
)


class Table:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.columns = columns
        self._file = path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file, lineterminator="\n")
        if not self._file.tell():
            self.write(columns)
            self.flush()

    def write(self, row: Iterable[Any]) -> None:
        self._writer.writerow(row)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a flush has reported it
            self._file.close()


def sizes(run_dir: Path) -> dict[str, int]:
    """Flush the logs first. They are on disk when this returns."""
    found = {}
    for path in _logs(run_dir):
        storage.flush_to_disk(path)
        found[path.relative_to(run_dir).as_posix()] = path.stat().st_size
    return found


def rewind(run_dir: Path, to: Mapping[str, int]) -> None:
    for path in _logs(run_dir):
        os.truncate(path, min(path.stat().st_size, to.get(path.relative_to(run_dir).as_posix(), 0)))


def _logs(run_dir: Path) -> list[Path]:
    return [path for pattern in _PATTERNS for path in sorted(run_dir.glob(pattern))]
