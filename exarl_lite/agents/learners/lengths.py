"""The length of the rows into which whole episodes are packed. It follows the env's episodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.config.sections import LONGEST_SPAN
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import AUTO
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import Array

_SHORTEST = 16


class RowLength:
    """At first it is the longest episode so far, so that episodes of one length fit exactly.

    A longer episode raises it to a power of two, as each new length has to be compiled.
    """

    def __init__(self, limit: int, replicas: Replicas) -> None:
        self._limit, self._replicas = limit, replicas
        self.longest = 0  # episode so far
        self.steps = 0  # none until it is first settled

    @property
    def cuts_episodes(self) -> bool:
        return self.longest > self._limit

    def update(self, own: int) -> None:
        """The longest that this learner has just had. All learners call it at once."""
        self.longest = max(self.longest, int(self._replicas.gather(np.array(own)).max()))

    def settle(self) -> int:
        if not self.steps:
            self.steps = max(_SHORTEST, self.longest)
        elif self.longest > self.steps:
            self.steps = 1 << (self.longest - 1).bit_length()
        self.steps = min(self.steps, self._limit)
        return self.steps

    def get_state(self) -> dict[str, Array]:
        return {"longest_episode": np.array(self.longest), "row_length": np.array(self.steps)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self.longest, self.steps = int(stored["longest_episode"]), int(stored["row_length"])


def lengths_chosen(settings: Settings, row_length: int) -> dict[str, float]:
    """What the settings that are auto have come to."""
    chosen: dict[str, float] = {"trajectory_length": row_length} if row_length else {}
    has_span = settings.core and "memory_length" in settings.core.options.values()
    if row_length and has_span and settings.memory_length == AUTO:
        chosen["memory_length"] = min(row_length, LONGEST_SPAN)
    return chosen
