"""Writes a saved policy in a format that runs without this package."""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exarl_lite import paths, storage
from exarl_lite.backend.startup import choose_backend, start_keras, stderr_captured
from exarl_lite.envs.actions import Actions, Leaf
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import Blueprint
from exarl_lite.models.summary import action_repeat_notice, control_notices
from exarl_lite.policy import policy_files
from exarl_lite.references import Reference
from exarl_lite.tools.export.c_policy import c_policy
from exarl_lite.tools.export.precision import part_needs_float64

_FORMATS = ("c", "onnx", "saved_model", "keras")


def export_run(
    path: Path,
    file_format: str,
    output: Path,
    custom_model: Reference | None = None,
    custom_core: Reference | None = None,
) -> str:
    """Returns a description of the exported inputs and outputs."""
    file_format = file_format.lower()
    if file_format not in _FORMATS:
        raise UsageError(f"--format cannot be {file_format!r}: use c, onnx, saved_model or keras.")
    if file_format == "keras" and output.suffix != ".keras":
        raise UsageError(f"--output is {output}, but Keras opens only files that end in .keras.")
    if file_format == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "tf2onnx"))):
        raise UsageError('--format onnx needs the onnx extra: pip install ".[onnx]".')
    folder = policy_files.find_policy(path)
    blueprint, snapshot = policy_files.load_policy(folder)
    if file_format == "c":
        return _export_c(folder, blueprint, snapshot, output)
    if file_format == "keras":
        _refuse_float64(blueprint, snapshot)
    storage.prepare_output_path(place := paths.absolute(output))

    choose_backend("tensorflow")  # whichever trained it
    start_keras()
    from exarl_lite.backend import tensorflow_export
    from exarl_lite.tools.export.step_model import step_model

    model = step_model(
        policy_files.restore_network(folder, blueprint, custom_model, custom_core),
        blueprint,
        snapshot,
    )
    with (
        storage.replacing(place) as draft,
        stderr_captured(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        if file_format == "keras":
            model.save(draft)
        else:
            tensorflow_export.export(model, draft, onnx=file_format == "onnx")
    way = "Its action is the greedy one, as the policy's is."
    if policy_files.load_notes(folder).get("samples"):
        fix = "draw from probabilities" if "probabilities" in model.output else "use Policy"
        way = f"Its action is the greedy one, but the policy was scored sampling. For that, {fix}."
    inputs = _listed(model.input, blueprint.spec.env.own_parts)
    outputs = _listed(model.output, Actions(blueprint.spec.env.actions).leaves)
    held = [action_repeat_notice(blueprint.spec)] * (blueprint.spec.env.action_repeat > 1)
    return "\n".join(
        [
            f"Wrote {output}",
            "Inputs",
            *inputs,
            "Outputs",
            *outputs,
            way,
            *held,
            *control_notices(blueprint.spec),
        ]
    )


def _refuse_float64(blueprint: Blueprint, snapshot: Snapshot) -> None:
    spec = blueprint.spec
    statistics = layout.views(spec.statistics_layout(), snapshot.statistics)
    names = [x.name for x in spec.env.parts if not x.sizes and part_needs_float64(x, statistics)]
    if names := names + ["the action"] * Actions(spec.env.actions).need_float64:
        raise UsageError(
            f"This policy needs float64 for {' and '.join(names)}, whose changes float32 would "
            "round away. --format keras cannot promise that, as Keras rounds to float32 in predict "
            "and on JAX. Use --format onnx, saved_model or c."
        )


def _export_c(folder: Path, blueprint: Blueprint, snapshot: Snapshot, output: Path) -> str:
    """`output` may be the folder of the solver's own sources."""
    notes, place = policy_files.load_notes(folder), paths.absolute(output)
    files, usage = c_policy(blueprint, snapshot, notes)
    for name in files:
        storage.prepare_output_path(place / name)
    for name, text in files.items():
        with storage.replacing(place / name) as draft:
            draft.write_text(text, encoding="utf-8")
    return "\n".join([f"Wrote {', '.join(files)} in {output}", *usage])


def _listed(tensors: dict[str, Any], parts: Sequence[Part | Leaf]) -> list[str]:
    from exarl_lite.tools.export.step_model import tensor_names

    named = zip(tensor_names(parts), parts, strict=True)
    remarks = {name: f"  is {part.name}" for name, part in named if part.path}
    width = max(map(len, tensors))
    return [
        f"  {name:{width}}  {tensor.dtype:8} {('batch', *tensor.shape[1:])}".replace("'", "")
        + remarks.get(name, "")
        for name, tensor in tensors.items()
    ]
