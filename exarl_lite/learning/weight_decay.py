"""Which parameters `weight_decay` shrinks: those whose role is to weigh a layer's inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import keras
import numpy as np

from exarl_lite.trajectory import Array

# Keras's names for offsets and gains, which can have several axes, as a GRU's bias has.
_OFFSET_OR_GAIN = re.compile(r"(^|_)(bias|beta|gamma|scale|alpha)($|_)")
# An LRU's timescales and attention's keys of distance are stored as kernels, but are tables.
_TABLES = ("/lambda/", "/position/")


def decay_mask(variables: Mapping[str, keras.Variable]) -> Array:
    """For a network's flat vector: 1 for the entries that decay, and 0 for the rest."""
    decaying = [_decays(path, variable) for path, variable in variables.items()]
    sizes = [math.prod(variable.shape) for variable in variables.values()]
    return np.repeat(np.array(decaying, np.float32), sizes)


def _decays(path: str, variable: keras.Variable) -> bool:
    """Of the weights to which the user's layers give names of their own, vectors are spared."""
    if _OFFSET_OR_GAIN.search(variable.name) or any(table in path for table in _TABLES):
        return False
    return len(variable.shape) > 1
