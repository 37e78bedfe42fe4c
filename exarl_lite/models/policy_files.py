"""The `policy/` folder: a blueprint as JSON, named arrays, and any custom blocks as Keras files."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from exarl_lite import storage
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.layout import Layout, Snapshot
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Array

FOLDER = "policy"
_DESCRIPTION = "policy.json"
_ARRAYS = "weights.npz"
_NOTE = "note/"


def block_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.keras"


def save_policy(folder: Path, blueprint: Blueprint, snapshot: Snapshot, **notes: float) -> None:
    """All that changes during a run is in one file, so a kill leaves the old policy or the new."""
    folder.mkdir(exist_ok=True)
    arrays: dict[str, Any] = {
        "format_version": np.array(storage.FORMAT_VERSION),
        "updates": np.array(snapshot.version),
        **{_NOTE + name: np.array(value) for name, value in notes.items()},
        **layout.views(blueprint.weights, snapshot.weights),
        **layout.views(blueprint.spec.statistics_layout(), snapshot.statistics),
    }
    with storage.replacing(folder / _ARRAYS) as draft:
        np.savez(draft, **arrays)
    if not (folder / _DESCRIPTION).exists():
        storage.write_json(folder / _DESCRIPTION, storage.as_json(blueprint))


def find_policy(path: Path) -> Path:
    for folder in (path, path / FOLDER):
        if (folder / _DESCRIPTION).is_file():
            return folder
    problem = f"holds no {_DESCRIPTION}" if path.is_dir() else "is not a folder"
    raise UsageError(f"Expected a run's folder or its {FOLDER}/ folder, but {path} {problem}.")


def load_policy(folder: Path) -> tuple[Blueprint, Snapshot]:
    blueprint = storage.read_record(folder / _DESCRIPTION, TypeAdapter(Blueprint))
    path = folder / _ARRAYS
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        given = (
            f"{path.stat().st_size:,} bytes that cannot be read ({error})"
            if path.exists()
            else "no file"
        )
        raise UsageError(
            f"{path} is cut off or damaged: expected an archive of "
            f"{layout.size(blueprint.weights):,} weights, but found {given}."
        ) from None
    storage.check_format_version(np.asarray(arrays.get("format_version")).tolist(), path)
    weights = _flat(blueprint.weights, arrays, path)
    statistics = _flat(blueprint.spec.statistics_layout(), arrays, path)
    return blueprint, Snapshot(int(arrays.get("updates", 0)), weights, statistics)


def load_notes(folder: Path) -> dict[str, float]:
    """What `save_policy` was told of a policy that `load_policy` has opened."""
    with np.load(folder / _ARRAYS, allow_pickle=False) as archive:
        names = (name for name in archive if name.startswith(_NOTE))
        return {name.removeprefix(_NOTE): float(archive[name]) for name in names}


def _flat(shapes: Layout, arrays: dict[str, Array], path: Path) -> Array:
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape:
            given = arrays[name].shape if name in arrays else "none"
            raise UsageError(
                f"{path} does not fit {_DESCRIPTION}: expected {name} of {shape}, "
                f"but found {given}."
            )
    return layout.flatten(shapes, arrays)
