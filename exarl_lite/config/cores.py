"""The table of memory cores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

HISTORY = "history"
_KERAS, _NUMPY = "exarl_lite.models.keras.cores", "exarl_lite.models.numpy.cores"


class Core(NamedTuple):
    """Its implementations are given by name, so that reading settings imports no Keras or NumPy."""

    kind: str  # the kind of its layers in a spec
    keras: str | None  # None if the network builds it, from the user's code or its input's width
    numpy: str | None
    options: Mapping[str, str] = {}  # its layers' options besides `units`, each with its setting
    # The setting that limits how many past steps a layer sees. Replay rebuilds the state from those
    # steps. If there is no limit, replay stores the state instead.
    reach: str | None = None
    widest_for_xla: float = float("inf")  # beyond it, TensorFlow's own kernels are faster on a CPU
    stack: tuple[Core, ...] = ()  # the cores that it is made of, for each width in lstm_layers
    has_weights: bool = True  # if not, it is one layer, which reads the observation itself
    has_slots: bool = False  # a slot of memory for each discrete action may follow it


_ATTENTION = Core(
    "attention",
    f"{_KERAS}:AttentionCore",
    f"{_NUMPY}:attention",
    {"heads": "attention_heads", "memory": "memory_length"},
    reach="memory_length",
)
_LRU = Core("lru", f"{_KERAS}:LinearRecurrentCore", f"{_NUMPY}:lru")
CORES = {
    "LSTM": Core("lstm", f"{_KERAS}:lstm", f"{_NUMPY}:lstm", widest_for_xla=255),
    "GRU": Core("gru", f"{_KERAS}:gru", f"{_NUMPY}:gru", widest_for_xla=255),
    "LRU": _LRU,
    "Attention": _ATTENTION,
    "Memory": Core(
        "memory", None, None, _ATTENTION.options, stack=(_LRU, _ATTENTION), has_slots=True
    ),
    "History": Core(
        HISTORY,
        None,
        f"{_NUMPY}:history",
        {"memory": "memory_length"},
        reach="memory_length",
        has_weights=False,
    ),
}
CUSTOM_CORE = Core("custom_core", None, None, {"source": "model_type"})
CORES_BY_KIND = {core.kind: core for core in (*CORES.values(), CUSTOM_CORE) if not core.stack}
