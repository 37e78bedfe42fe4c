"""The `checkpoint/` folder, and how the learners write it together.

Each checkpoint's arrays go in a new numbered subfolder. Once they are all on disk, replacing
`checkpoint.json` switches to them, and only then do the old ones go. So a kill or a full disk at
any moment leaves one whole checkpoint.
"""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from pydantic import TypeAdapter

from exarl_lite import migration, storage
from exarl_lite.agents.teaching import fingerprints
from exarl_lite.errors import UsageError
from exarl_lite.learning.protocol import Learner
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Array, Arrays
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.mpi.learner_group import LearnerGroup

FOLDER = "checkpoint"
LEARNER = "learner"  # the part that all learners have in common
_MANIFEST = "checkpoint.json"

ArrayChecksums = dict[str, int]  # the CRC-32 of each array, by name


class Manifest(NamedTuple):
    number: int  # names the subfolder
    counters: Counters
    log_sizes: dict[str, int]  # in bytes, by file
    log_lines: dict[str, int]  # by table; unlike a size, this holds after an editor has saved it
    parts: dict[str, ArrayChecksums]  # `LEARNER`, and a replay per learner
    settings: dict[str, Any]
    lossy: list[str]  # the settings that held Python objects, which JSON cannot store
    blueprint: Blueprint  # of the network that acts
    other_networks: dict[str, Blueprint]
    format_version: int = storage.FORMAT_VERSION


def exists(run_dir: Path) -> bool:
    return (run_dir / FOLDER / _MANIFEST).exists()


def read_manifest(run_dir: Path) -> Manifest | None:
    path = run_dir / FOLDER / _MANIFEST
    return storage.read_record(path, TypeAdapter(Manifest)) if path.exists() else None


def _write_part(folder: Path, arrays: Arrays) -> ArrayChecksums:
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        checksums = {name: _write(_file(folder, name), value) for name, value in arrays.items()}
        storage.flush_to_disk(folder)
    return checksums


def _remove_all_but(run_dir: Path, number: int) -> None:
    for path in (run_dir / FOLDER).glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) != number:
            shutil.rmtree(path, ignore_errors=True)


def read_part(run_dir: Path, manifest: Manifest, part: str) -> dict[str, Array]:
    """The arrays are mapped, not loaded, so that a large replay is never in memory twice."""
    folder = _folder(run_dir, manifest.number) / part
    checksums = manifest.parts[part].items()
    return {name: _read(_file(folder, name), checksum) for name, checksum in checksums}


def _folder(run_dir: Path, number: int) -> Path:
    return run_dir / FOLDER / f"{number:06d}"


def _file(folder: Path, name: str) -> Path:
    """A name may hold a key of the env's `info`, such as "reward/energy"."""
    return folder / f"{name.replace('/', '%2F')}.npy"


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


def restore(
    learner: Learner,
    run_dir: Path,
    manifest: Manifest,
    change: Callable[[dict[str, Array]], None] = lambda _: None,  # of the learner's state
) -> None:
    parts = LEARNER, *(f"replay-{index}" for index in range(len(manifest.parts) - 1))
    try:
        state, *replays = (read_part(run_dir, manifest, part) for part in parts)
        migration.upgrade_arrays(state, replays, manifest.format_version)
        migration.upgrade_teaching(state, replays, manifest.settings, fingerprints.of_replay)
        change(state)
        learner.set_state(state)
        learner.set_replay(replays)
    except KeyError as error:
        raise UsageError(
            f"The checkpoint holds no {error}, which the agent needs. Has its code changed?"
        ) from None


def broadcast_weights(learner: Learner, group: LearnerGroup) -> bool:
    """Give every learner the leader's weights if theirs differ, and return whether they did.

    All learners make the same updates, but different processors may round differently.
    """
    if group.replicas.size == 1:
        return False
    checksums = group.gather(zlib.crc32(learner.snapshot().weights.tobytes()))
    stored = group.broadcast(learner.get_state() if len(set(checksums)) > 1 else None)
    if stored is not None:
        learner.set_state(stored)
    return stored is not None


class Saver:
    """Only the leader has `describe`, which makes the manifest from a number and the checksums."""

    def __init__(
        self,
        learner: Learner,
        group: LearnerGroup,
        last: Manifest | None,
        describe: Callable[[int, dict[str, ArrayChecksums]], Manifest] | None,
    ) -> None:
        self._learner, self._group = learner, group
        self._last, self._describe = last, describe
        self._number = 0 if last is None else last.number

    def save(self, run_dir: Path) -> str | None:
        """All learners call this together. If the save fails, the leader gets the reason."""
        self._number += 1
        written = self._group.gather(self._write_own_parts(_folder(run_dir, self._number)))
        if self._describe is None:
            return None
        if problems := [own for own in written if isinstance(own, str)]:
            _remove_all_but(run_dir, 0 if self._last is None else self._last.number)
            return problems[0]
        return self._commit(run_dir, {name: x for own in written for name, x in own.items()})

    def update_manifest(self, run_dir: Path) -> None:
        """After the last save, the leader adds the results of the closing evaluations."""
        if self._group.replicas.size == 1 and not exists(run_dir):  # it has been deleted
            self.save(run_dir)
        elif self._last is not None and self._last.number == self._number:
            self._commit(run_dir, self._last.parts)

    def _write_own_parts(self, folder: Path) -> dict[str, ArrayChecksums] | str:
        parts = {f"replay-{self._group.replicas.position}": self._learner.get_replay()}
        if self._describe is not None:
            parts[LEARNER] = self._learner.get_state()
        try:
            return {name: _write_part(folder / name, arrays) for name, arrays in parts.items()}
        except OSError as error:
            return str(error)

    def _commit(self, run_dir: Path, parts: dict[str, ArrayChecksums]) -> str | None:
        assert self._describe is not None
        try:
            manifest = self._describe(self._number, parts)
            storage.flush_to_disk(_folder(run_dir, self._number))
            storage.write_json(run_dir / FOLDER / _MANIFEST, storage.as_json(manifest))
            storage.flush_to_disk(run_dir / FOLDER)
        except OSError as error:
            return str(error)
        _remove_all_but(run_dir, self._number)
        self._last = manifest
        return None
