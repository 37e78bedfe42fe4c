"""The `policy/` folder. Keras is imported only if the policy has custom layers."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter

from exarl_lite import paths, storage
from exarl_lite.backend.startup import start_keras
from exarl_lite.errors import CodeNeededError, UsageError
from exarl_lite.models import layout
from exarl_lite.models.layout import Layout, Snapshot
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.references import Reference
from exarl_lite.trajectory import Array

if TYPE_CHECKING:
    from exarl_lite.models.keras.network import KerasNetwork

FOLDER = "policy"
_DESCRIPTION = "policy.json"
_ARRAYS = "weights.npz"
_NOTE = "note/"


def layer_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.keras"


def save_policy(folder: Path, network: KerasNetwork, snapshot: Snapshot, **notes: float) -> None:
    """All that changes during a run is in one file, so a kill leaves the old policy or the new."""
    folder.mkdir(exist_ok=True)
    blueprint = network.blueprint
    weights = layout.views(blueprint.weights, snapshot.weights)
    for name, model in network.custom.items():
        from exarl_lite.models.keras.custom_layers import save_layer

        save_layer(model, weights, layer_file(folder, name))
    arrays: dict[str, Any] = {
        "format_version": np.array(storage.FORMAT_VERSION),
        "updates": np.array(snapshot.version),
        **{_NOTE + name: np.array(value) for name, value in notes.items()},
        **weights,
        **layout.views(blueprint.spec.statistics_layout(), snapshot.statistics),
    }
    with storage.replacing(folder / _ARRAYS) as draft:
        np.savez(draft, **arrays)
    if not (folder / _DESCRIPTION).exists():
        storage.write_json(folder / _DESCRIPTION, storage.as_json(blueprint))


def is_whole(folder: Path) -> bool:
    return (folder / _ARRAYS).is_file() and (folder / _DESCRIPTION).is_file()


def find_policy(path: Path) -> Path:
    place = paths.absolute(path)
    for folder in (place, place / FOLDER):
        if (folder / _DESCRIPTION).is_file():
            return folder
    problem = f"holds no {_DESCRIPTION}" if place.is_dir() else "is not a folder"
    raise UsageError(f"Expected a run's folder or its {FOLDER}/ folder, but {path} {problem}.")


def load_policy(folder: Path) -> tuple[Blueprint, Snapshot]:
    blueprint = storage.read_record(folder / _DESCRIPTION, TypeAdapter(Blueprint))
    path = folder / _ARRAYS
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        given = "no file"
        if path.exists():
            given = f"{path.stat().st_size:,} bytes that cannot be read ({error})"
        raise UsageError(
            f"{path} is cut off or damaged: expected an archive of "
            f"{layout.size(blueprint.weights):,} weights, but found {given}."
        ) from None
    storage.check_format_version(np.asarray(arrays.get("format_version")).tolist(), path)
    weights = _flat(blueprint.weights, arrays, path)
    statistics = _flat(blueprint.spec.statistics_layout(), arrays, path)
    return blueprint, Snapshot(int(arrays.get("updates", 0)), weights, statistics)


def load_notes(folder: Path) -> dict[str, float]:
    """Return the `notes` of `save_policy`. Call `load_policy` first, which checks the file."""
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


def load_network(
    path: Path, custom_model: Reference | None = None, custom_core: Reference | None = None
) -> NumpyNetwork:
    folder = find_policy(path)
    blueprint, snapshot = load_policy(folder)
    kinds = {layer.kind for layer in blueprint.spec.custom_layers()}
    for kind, code in (("custom_model", custom_model), ("custom_core", custom_core)):
        if code is not None and kind not in kinds:
            raise UsageError(f"{kind} was given, but the policy in {folder} has none.")
    custom = {}
    if kinds:
        start_keras()
        from exarl_lite.models.keras.custom_layers import compile_layers

        custom = compile_layers(
            restore_network(folder, blueprint, custom_model, custom_core).custom
        )
    try:
        network = NumpyNetwork(blueprint, custom)
    except KeyError as error:
        raise UsageError(
            f"The policy in {folder} is damaged: {error} is unknown or missing."
        ) from None
    network.load(snapshot)
    notes = load_notes(folder)
    network.samples = bool(notes.get("samples"))
    network.distribution.epsilon = notes.get("epsilon") or network.distribution.epsilon
    return network


def restore_network(
    folder: Path,
    blueprint: Blueprint,
    custom_model: Reference | None,
    custom_core: Reference | None,
) -> KerasNetwork:
    """Build the network without its weights. The user's code runs only if it is named here."""
    from exarl_lite.models.keras import custom_layers
    from exarl_lite.models.keras.network import KerasNetwork

    spec, ready = blueprint.spec, {}
    for layer in spec.custom_layers():
        if (custom_model if layer.kind == "custom_model" else custom_core) is not None:
            continue
        path = layer_file(folder, layer.name)
        if (model := custom_layers.load_layer(path)) is None:
            source = layer.options["source"]
            raise CodeNeededError(
                f"{path} is missing, is damaged, or holds layers that only your own code defines, "
                "and loading a policy never runs code unasked. Name the code: "
                f"Policy.load(path, {layer.kind}={source!r}), or the flag --{layer.kind}."
            )
        ready[layer.name] = model

    network = KerasNetwork(
        spec,
        custom_model=custom_model,
        custom_model_config=spec.custom_model.options["config"] if spec.custom_model else None,
        custom_core=custom_core,
        ready=ready,
    )
    network.check_same_as(blueprint)
    return network
