"""A preset is a named set of defaults. Each family of agents keeps a table of them."""

from __future__ import annotations

from typing import Any

from exarl_lite.config.cores import CORES

_OWN_CORE = "file.py:name"  # stands for any core that the user wrote
WITH_MEMORY = (*CORES, _OWN_CORE)
ANY_MODEL = ("MLP", *WITH_MEMORY)
WHOLE_EPISODE_MODELS = ("LRU", "Memory")


class Preset:
    """The defaults `values`, for runs whose model_type is one of `models`."""

    def __init__(self, models: tuple[str, ...], /, **values: Any) -> None:
        self.models, self.values = models, values

    def applies_to(self, model_type: str) -> bool:
        return (model_type if model_type in ANY_MODEL else _OWN_CORE) in self.models


# A slot is written to when its action was the previous one.
SLOTS_PRESET = Preset(tuple(x for x, core in CORES.items() if core.has_slots), use_prev_action=True)
