"""A saved policy's network in Keras again, for its custom blocks or for export."""

from __future__ import annotations

from pathlib import Path

from exarl_lite.errors import CodeNeededError
from exarl_lite.models import custom_blocks, policy_files
from exarl_lite.models.keras_network import KerasNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.references import Reference


def restore_network(
    folder: Path,
    blueprint: Blueprint,
    custom_model: Reference | None,
    custom_core: Reference | None,
) -> KerasNetwork:
    """Its weights are not set. The user's code runs only if the caller names it here."""
    spec, ready = blueprint.spec, {}
    for block in spec.custom_blocks():
        if (custom_model if block.kind == "custom_model" else custom_core) is not None:
            continue
        path = policy_files.block_file(folder, block.name)
        if (model := custom_blocks.load_block(path)) is None:
            source = block.options["source"]
            raise CodeNeededError(
                f"{path} is missing, is damaged, or holds layers that only your own code defines, "
                "and loading a policy never runs code unasked. Name the code: "
                f"Policy.load(path, {block.kind}={source!r}), or the flag --{block.kind}."
            )
        ready[block.name] = model

    network = KerasNetwork(
        spec,
        custom_model=custom_model,
        custom_model_config=spec.custom_model.options["config"] if spec.custom_model else None,
        custom_core=custom_core,
        ready=ready,
    )
    network.check_same_as(blueprint)
    return network
