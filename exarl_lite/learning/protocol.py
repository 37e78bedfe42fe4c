"""What a workflow needs of a learner, and the one that learns nothing. Neither imports Keras."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Arrays, Trajectory


class Learner(Protocol):
    @property
    def updates(self) -> int:
        """Optimizer steps so far."""

    @property
    def replay_bytes(self) -> int:
        """The memory that its experience takes, once full."""

    @property
    def is_preparing(self) -> bool:
        """It has more to `learn` before actors should begin."""

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None:
        """Make whatever updates are due for the rollouts so far. All learners call it at once."""

    def try_update(self) -> None:
        """Raise now what the first update would. All learners call it at once."""

    def snapshot(self) -> Snapshot:
        """The latest weights, for actors to collect with."""

    def policy(self) -> Snapshot:
        """The weights to evaluate and to save."""

    def imitation(self) -> Snapshot | None:
        """A policy that has learned from a teacher or demonstrations alone, if there is one."""

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call."""

    def finish(self) -> None:
        """No more steps will come. Learn from any that were too few for `learn`."""

    def close(self) -> None:
        """Free what is large. A learner and its compiled functions hold each other, and linger."""

    def chosen(self) -> dict[str, float]:
        """By key: what the settings that are auto have come to."""

    def outliers(self) -> Mapping[str, str]:
        """By the name of the input: an account of the first wild value that it has had."""

    def start_from(self, policy: Snapshot) -> None:
        """Begin a new run with the weights of a saved policy."""

    def get_state(self) -> dict[str, Array]:
        """All that the learners have in common, for a checkpoint."""

    def set_state(self, stored: Mapping[str, Array]) -> None: ...

    def get_replay(self) -> Arrays:
        """The experience that this learner alone holds."""

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """Take this learner's share of what any number of learners held."""


class NoLearner:
    """A `Learner` with no weights, no replay and nothing to store."""

    updates = replay_bytes = 0
    is_preparing = False

    def __init__(self, statistics_size: int) -> None:
        self._snapshot = Snapshot(0, np.zeros(0, np.float32), np.ones(statistics_size, np.float32))

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None: ...

    def try_update(self) -> None: ...

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def policy(self) -> Snapshot:
        return self._snapshot

    def imitation(self) -> Snapshot | None:
        return None

    def take_metrics(self) -> dict[str, float]:
        return {}

    def finish(self) -> None: ...

    def close(self) -> None: ...

    def chosen(self) -> dict[str, float]:
        return {}

    def outliers(self) -> Mapping[str, str]:
        return {}

    def start_from(self, policy: Snapshot) -> None: ...

    def get_state(self) -> dict[str, Array]:
        return {}

    def set_state(self, stored: Mapping[str, Array]) -> None: ...

    def get_replay(self) -> Arrays:
        return {}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None: ...
