"""A preset is a named set of defaults. Each family of agents keeps a table of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exarl_lite.config.cores import CORES

OWN_CORE = "file.py:name"  # stands for any core that the user wrote
WITH_MEMORY = (*CORES, OWN_CORE)
ANY_MODEL = ("MLP", *WITH_MEMORY)
WHOLE_EPISODE_MODELS = ("LRU", "Memory")


class Preset:
    """The defaults `values`, for runs whose model_type is one of `models`."""

    def __init__(self, models: tuple[str, ...], /, **values: Any) -> None:
        self.models, self.values = models, values


def presets_for(table: Mapping[str, Preset], model_type: str) -> dict[str, dict[str, Any]]:
    """The values of each preset that applies, by its name. A later preset wins."""
    model = model_type if model_type in ANY_MODEL else OWN_CORE
    return {name: preset.values for name, preset in table.items() if model in preset.models}
