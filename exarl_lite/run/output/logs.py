"""Files that a run appends to. A checkpoint notes their lengths, and a resume cuts them back."""

from __future__ import annotations

import contextlib
import csv
import itertools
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
    """A file that is there already keeps its own columns."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path = path
        self._open()
        if self._file.tell():
            with path.open(newline="", encoding="utf-8-sig") as file:
                self.columns = next(csv.reader(file))
        else:
            self.columns = list(columns)
            self.write(columns)
            self.flush()

    def _open(self) -> None:
        self._file = self._path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file, lineterminator="\n")

    def add_columns(self, names: Sequence[str]) -> None:
        """At the right, and empty in the rows so far."""
        self.flush()
        with (
            storage.replacing(self._path) as draft,
            self._path.open(newline="", encoding="utf-8-sig") as old,
            draft.open("w", newline="", encoding="utf-8") as new,
        ):
            rows, writer = csv.reader(old), csv.writer(new, lineterminator="\n")
            writer.writerow([*next(rows), *names])
            writer.writerows(row + [""] * len(names) for row in rows)
        self.columns += names
        self.close()
        self._open()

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


def line_counts(run_dir: Path) -> dict[str, int]:
    """Of the tables. Unlike its size, a table's count holds when it has been written anew."""
    counts = {}
    for path in (path for path in _logs(run_dir) if path.suffix == ".csv"):
        with path.open("rb") as file:
            counts[path.name] = sum(1 for _ in file)
    return counts


def rewind(run_dir: Path, sizes: Mapping[str, int], lines: Mapping[str, int]) -> None:
    for path in _logs(run_dir):
        name = path.relative_to(run_dir).as_posix()
        if name in lines:
            with path.open("rb") as file:
                size = sum(map(len, itertools.islice(file, lines[name])))
        else:
            size = min(path.stat().st_size, sizes.get(name, 0))
        os.truncate(path, size)


def _logs(run_dir: Path) -> list[Path]:
    return [path for pattern in _PATTERNS for path in sorted(run_dir.glob(pattern))]
