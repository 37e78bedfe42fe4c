"""The `checkpoint/` folder.

Each checkpoint's arrays go in a new numbered subfolder. Once they are all on disk, replacing
`checkpoint.json` switches to them, and only then do the old ones go. So a kill or a full disk at
any moment leaves one whole checkpoint.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from pydantic import TypeAdapter

from exarl_lite import storage
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Array, Stored
from exarl_lite.workflows.selection import Counters

FOLDER = "checkpoint"
LEARNER = "learner"  # the part that all learners have in common
_MANIFEST = "checkpoint.json"

Checksums = dict[str, int]  # the CRC-32 of each array, by name


class Manifest(NamedTuple):
    number: int  # of the subfolder
    counters: Counters
    log_sizes: dict[str, int]  # in bytes; what follows is of work that was lost
    parts: dict[str, Checksums]  # `LEARNER`, and a replay per learner
    settings: dict[str, Any]
    blueprint: Blueprint
    lossy: list[str]  # the settings that held Python objects, of which only a trace is stored


def replay_part(learner: int) -> str:
    return f"replay-{learner}"


def read_manifest(run_dir: Path) -> Manifest | None:
    path = run_dir / FOLDER / _MANIFEST
    return storage.read_record(path, TypeAdapter(Manifest)) if path.exists() else None


def write_part(run_dir: Path, number: int, part: str, arrays: Stored) -> Checksums:
    folder = _folder(run_dir, number) / part
    folder.mkdir(parents=True, exist_ok=True)
    checksums = {name: _write(folder / f"{name}.npy", value) for name, value in arrays.items()}
    storage.flush_to_disk(folder)
    return checksums


def commit(run_dir: Path, manifest: Manifest) -> None:
    storage.flush_to_disk(_folder(run_dir, manifest.number))
    content = storage.as_json(manifest) | {"counters": dataclasses.asdict(manifest.counters)}
    storage.write_json(run_dir / FOLDER / _MANIFEST, content)
    storage.flush_to_disk(run_dir / FOLDER)
    remove_all_but(run_dir, manifest.number)


def remove_all_but(run_dir: Path, number: int) -> None:
    for path in (run_dir / FOLDER).glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) != number:
            shutil.rmtree(path, ignore_errors=True)


def read_part(run_dir: Path, manifest: Manifest, part: str) -> dict[str, Array]:
    """The arrays are mapped, not loaded, so that a large replay is never in memory twice."""
    folder = _folder(run_dir, manifest.number) / part
    checksums = manifest.parts[part].items()
    return {name: _read(folder / f"{name}.npy", checksum) for name, checksum in checksums}


def _folder(run_dir: Path, number: int) -> Path:
    return run_dir / FOLDER / f"{number:06d}"


def _write(path: Path, value: Array | list[Array]) -> int:
    pieces = value if isinstance(value, list) else [value]
    header = npy.header_data_from_array_1_0(pieces[0]) | {"fortran_order": False}
    if isinstance(value, list):
        header["shape"] = (sum(map(len, pieces)), *pieces[0].shape[1:])
    checksum = 0
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(data := _bytes(piece))
            checksum = zlib.crc32(data, checksum)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def _read(path: Path, checksum: int) -> Array:
    try:
        array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"The checkpoint is damaged: {path} cannot be read ({error}).") from None
    if zlib.crc32(_bytes(array)) != checksum:
        raise UsageError(f"The checkpoint is damaged: {path} is not as it was written.")
    return array


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
