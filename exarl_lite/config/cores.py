"""The one table of memory cores. Nothing else asks which core a model has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_KERAS, _NUMPY = "exarl_lite.models.keras.cores", "exarl_lite.models.numpy.cores"


class Core(NamedTuple):
    """Its halves go by name, so that reading settings imports neither Keras nor NumPy."""

    kind: str  # of its layers in a spec
    keras: str | None  # None: the user's code builds it, and Keras runs it for actors too
    numpy: str | None
    options: Mapping[str, str] = {}  # what its layers are given besides `units`, and by which key
    # The key that says how many past steps one layer sees. Replay rebuilds such a state from those
    # steps. Without one the core reaches back to the episode's start, and its state is stored.
    reach: str | None = None
    widest_for_xla: float = float("inf")  # beyond it, TensorFlow's own kernels are faster on a CPU
    stack: tuple[Core, ...] = ()  # the cores that it is made of, for each width in lstm_layers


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
    "Memory": Core("memory", None, None, _ATTENTION.options, stack=(_LRU, _ATTENTION)),
}
CUSTOM_CORE = Core("custom_core", None, None, {"source": "model_type"})
CORES_BY_KIND = {core.kind: core for core in (*CORES.values(), CUSTOM_CORE) if not core.stack}


def core_of(model_type: str) -> Core | None:
    return None if model_type == "MLP" else CORES.get(model_type, CUSTOM_CORE)
