"""Files that a run appends to. A checkpoint notes their lengths, and a resume cuts them back."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import storage
from exarl_lite.console import tell
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder
from exarl_lite.trajectory import Array

_PATTERNS = (
    *(folder.EPISODES, folder.EVALUATIONS, folder.METRICS),
    *("steps.csv", "steps-[0-9]*.csv", f"{folder.TENSORBOARD}/events.out.tfevents.*"),
)
_MOST_BYTES_HELD = 64 << 20


class Log:
    """A failed write raises no error. The data stays in memory, and is written later."""

    def __init__(self, run_dir: Path, name: str) -> None:
        self.path, self._name = run_dir / name, name
        self._held, self._failing = bytearray(), False
        with storage.writing(self.path):
            self._open()

    def _open(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self._file = self.path.open("a+b", buffering=0)

    def append(self, data: bytes) -> None:
        if len(self._held) < _MOST_BYTES_HELD:
            self._held += data

    def flush(self) -> None:
        try:
            while self._held:
                del self._held[: self._file.write(self._held)]
        except OSError as error:
            self._fail(error)

    def follow(self, run_dir: Path) -> None:
        """If the file has been deleted or replaced, it is written anew from the one still open."""
        self.path = run_dir / self._name
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                return
        try:
            self.path.parent.mkdir(exist_ok=True)
            with (
                storage.replacing(self.path) as draft,
                draft.open("wb") as new,
                contextlib.suppress(OSError),  # NFS keeps no file that another node deletes
            ):
                self._file.seek(0)
                shutil.copyfileobj(self._file, new)
            self._reopen()
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        self.flush()
        with contextlib.suppress(OSError):
            self._file.close()

    def _reopen(self) -> None:
        old = self._file
        self._open()
        with contextlib.suppress(OSError):
            old.close()

    def _fail(self, error: OSError) -> None:
        if not self._failing:
            self._failing = True
            tell(f"{self.path} cannot be written: {error.strerror}. The run goes on, and retries.")


class Table(Log):
    """A CSV file. One that exists already keeps its own columns."""

    def __init__(self, run_dir: Path, name: str, columns: Sequence[str]) -> None:
        super().__init__(run_dir, name)
        self._text = io.StringIO()
        self._writer = csv.writer(self._text, lineterminator="\n")
        self.columns = columns_of(self.path)
        if not self.columns:
            self.columns = list(columns)
            self.write(columns)
            self.flush()

    def add_columns(self, names: Sequence[str]) -> None:
        """Add columns at the right, empty in the rows so far. On a full disk, none are added."""
        self.flush()
        with contextlib.suppress(OSError):
            if self._held:
                return
            with (
                storage.replacing(self.path) as draft,
                self.path.open(newline="", encoding="utf-8-sig") as old,
                draft.open("w", newline="", encoding="utf-8") as new,
            ):
                rows, writer = csv.reader(old), csv.writer(new, lineterminator="\n")
                writer.writerow([*next(rows), *names])
                writer.writerows(row + [""] * len(names) for row in rows)
            self.columns += names
            self._reopen()

    def write(self, row: Iterable[Any]) -> None:
        self._writer.writerow(row)

    def flush(self) -> None:
        if self._text.tell():
            self.append(self._text.getvalue().encode(errors="backslashreplace"))
            self._text.seek(0)
            self._text.truncate()
        super().flush()


def columns_of(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        return next(csv.reader([file.readline(1 << 16)]), [])


def read_columns(path: Path, *names: str, fill: str = "") -> Array:
    """Return (names, rows). A row with an empty cell is left out, unless `fill` replaces it."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            # A run may still be writing the last line.
            whole = csv.DictReader(line for line in file if line.endswith(("\n", "\r")))
            cells = ([row.get(name) or fill for name in names] for row in whole)
            return np.array([row for row in cells if all(row)], float).reshape(-1, len(names)).T
    except FileNotFoundError:
        return np.zeros((len(names), 0))
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not a log that can be read: {error!r}.") from None


def lengths(run_dir: Path) -> tuple[dict[str, int], dict[str, int]]:
    """Return each log's size, and each table's number of lines."""
    sizes, lines = {}, {}
    for path in _logs(run_dir):
        storage.flush_to_disk(path)
        sizes[path.relative_to(run_dir).as_posix()] = path.stat().st_size
        if path.suffix == ".csv":
            with _as_lines(path) as file:
                lines[path.name] = sum(line.endswith(("\n", "\r")) for line in file)
    return sizes, lines


def rewind(
    run_dir: Path,
    env_steps: int,
    sizes: Mapping[str, int],
    lines: Mapping[str, int],
    *,
    recovers: bool = False,
) -> None:
    """Cut the logs back to a checkpoint, even if an editor has saved a table since.

    If the run `recovers` steps from its journal, the rows up to `env_steps` stay too.
    """
    for path in _logs(run_dir):
        name = path.relative_to(run_dir).as_posix()
        with storage.writing(path):
            if path.suffix != ".csv":
                if not recovers:  # otherwise TensorBoard discards the repeated steps itself
                    os.truncate(path, min(path.stat().st_size, sizes.get(name, 0)))
            elif not (sizes.get(name) or recovers):
                os.truncate(path, 0)
            elif columns_of(path)[:1] in ([], ["env_steps"], ["actor"]):
                _cut(path, env_steps + recovers, lines.get(name, 0))
            else:
                aside = path.rename(storage.next_free_path(path.with_stem(f"old-{path.stem}")))
                tell(f"{path} is no longer as it was written. It is now {aside.name}.")


def _cut(path: Path, env_steps: int, lines: int) -> None:
    """Keep the rows before `env_steps`, and the first `lines` unless they are after it."""
    kept, last = 0, "\n"  # the number of bytes that stay, and their last line
    has_steps = columns_of(path)[:1] == ["env_steps"]
    with _as_lines(path) as file:
        for number, line in enumerate(file):
            step = _number(line.partition(",")[0]) if has_steps else math.nan
            is_earlier = step < env_steps and line.endswith(("\n", "\r"))
            is_header = has_steps and number == 0
            if step > env_steps or not (is_earlier or is_header or number < lines):
                break
            kept, last = kept + len(line), line
    os.truncate(path, kept)
    if not last.endswith(("\n", "\r")):
        with path.open("ab") as file:
            file.write(b"\n")


def _number(cell: str) -> float:
    try:
        return float(cell.strip('"'))
    except ValueError:
        return math.nan


def _as_lines(path: Path) -> io.TextIOWrapper:
    """Latin-1 has one character for each byte."""
    return path.open(newline="", encoding="latin-1")


def _logs(run_dir: Path) -> list[Path]:
    return [path for pattern in _PATTERNS for path in sorted(run_dir.glob(pattern))]
