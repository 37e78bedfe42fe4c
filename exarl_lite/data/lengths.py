"""The length of the rows into which whole episodes are packed. It follows the env's episodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.learning.protocol import RolloutConsumer
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import Array

_SHORTEST = 16
LONGEST_ROW = 1024  # steps of an episode that are learned from at once


class RowLength(RolloutConsumer):
    """At first it is the longest episode so far, so that episodes of one length fit exactly.

    A longer episode raises it to a power of two, as each new length has to be compiled.
    """

    def __init__(self, limit: int, replicas: Replicas, longest_span: int = 0) -> None:
        """`longest_span` is given where attention sees a whole row, up to so many steps."""
        self._limit, self._replicas, self._longest_span = limit, replicas, longest_span
        self.longest = 0  # the steps of the longest episode so far
        self.steps = 0  # 0 until `settle` is first called

    @property
    def cuts_episodes(self) -> bool:
        return self.longest > self._limit

    def update(self, own: int) -> None:
        """`own` is the longest of this learner's new episodes. All learners call it at once."""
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

    def chosen(self) -> dict[str, float]:
        chosen: dict[str, float] = {"trajectory_length": self.steps}
        if self._longest_span:
            chosen["memory_length"] = min(self.steps, self._longest_span)
        return chosen if self.steps else {}
