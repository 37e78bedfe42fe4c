"""The constants of the History core, which its NumPy, Keras and C versions share.

The core has no weights. For each of the last `memory` steps it keeps a record: how much each entry
of the observation changed, the action and reward that led there, and a 1 to show that the step
exists. It gives the current observation, followed by sums of those records over spans of age.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from exarl_lite.trajectory import Array, Tensor

LARGEST_CHANGE = 6.0  # in usual changes; a step in a set point would otherwise swamp the rest
_SMALLEST_SIZE = 1e-3  # of a usual change, as a share of the entry's spread
_EXISTS_GAIN = 0.3
_FEW_INPUTS = 4


def per_usual_change(change_size: Tensor) -> Tensor:
    """The factor that gives changes a size of 1. It is 0 for an entry that has never changed."""
    return change_size / (change_size * change_size + _SMALLEST_SIZE**2)


def span_weights(options: Mapping[str, Any], width: int) -> tuple[Array, Array]:
    """The sums as (memory, spans), oldest step first, and their gains as (width + 1, spans).

    The spans begin at the ages 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. Older ones get lower
    gains, so a network uses them only where the data asks for it. With many inputs the gains
    fall faster: less of the state is hidden then, and a long past would be mostly noise to fit.
    """
    memory, observed = options["memory"], options["observed"]
    doubling = (first << power for power in itertools.count() for first in (2, 3))
    firsts = np.array([*itertools.takewhile(memory.__gt__, itertools.chain((0, 1), doubling))])
    ends, age = np.append(firsts[1:], memory), np.arange(memory)[::-1, None]
    sums = ((firsts <= age) & (age < ends)) / np.sqrt(ends - firsts)
    gains = np.empty((width + 1, len(firsts)))
    fading = max(1, width / _FEW_INPUTS)
    gains[:observed] = 1 / (1 + fading * firsts)
    gains[observed:width] = 1 / np.sqrt(1 + fading**2 * firsts)  # an action's effect may be late
    gains[width] = _EXISTS_GAIN / np.sqrt(ends - firsts)
    return sums.astype(np.float32), gains.astype(np.float32)
