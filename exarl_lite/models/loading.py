"""A saved policy as a NumPy network. Keras is imported only if it has custom blocks."""

from __future__ import annotations

from pathlib import Path

from exarl_lite.errors import UsageError
from exarl_lite.models import policy_files
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.models.startup import start_keras
from exarl_lite.references import Reference


def load_network(
    path: Path, custom_model: Reference | None = None, custom_core: Reference | None = None
) -> NumpyNetwork:
    folder = policy_files.find_policy(path.expanduser())
    blueprint, snapshot = policy_files.load_policy(folder)
    kinds = {block.kind for block in blueprint.spec.custom_blocks()}
    for kind, code in (("custom_model", custom_model), ("custom_core", custom_core)):
        if code is not None and kind not in kinds:
            raise UsageError(f"{kind} was given, but the policy in {folder} has none.")
    custom = {}
    if kinds:
        start_keras()
        from exarl_lite.models.custom_blocks import compile_blocks
        from exarl_lite.models.restoring import restore_network

        custom = compile_blocks(
            restore_network(folder, blueprint, custom_model, custom_core).custom
        )
    try:
        network = NumpyNetwork(blueprint, custom)
    except KeyError as error:
        raise UsageError(
            f"The policy in {folder} is damaged: {error} is unknown or missing."
        ) from None
    network.load(snapshot)
    return network
