"""What a workflow needs of a learner, and the one that learns nothing. Neither imports Keras."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Arrays, Trajectory


class Learner:
    """All learners of a run call `learn`, `finish` and `try_update` at the same time."""

    @property
    def updates(self) -> int:
        """The optimizer steps so far."""
        return 0

    @property
    def replay_bytes(self) -> int:
        """The memory that its replay takes once it is full."""
        return 0

    @property
    def is_preparing(self) -> bool:
        """Whether it has more to `learn` before the actors begin."""
        return False

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None:
        """Make the updates that are due for the rollouts so far."""

    def finish(self) -> None:
        """No more steps will come, so learn from any that were too few for `learn`."""

    def try_update(self) -> None:
        """Raise now any error that the first update would raise."""

    def snapshot(self) -> Snapshot:
        """The latest weights, for actors to collect with."""
        raise NotImplementedError

    def policy(self) -> Snapshot:
        """The weights to evaluate and to save."""
        return self.snapshot()

    def imitation(self) -> Snapshot | None:
        """A policy that has learned from a teacher or demonstrations alone, if there is one."""
        return None

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""
        return {}

    def chosen(self) -> dict[str, float]:
        """The values that it has chosen for settings that are auto."""
        return {}

    def outliers(self) -> Mapping[str, str]:
        """For each input that has had an extreme value: a notice about the first one."""
        return {}

    def start_from(self, policy: Snapshot) -> None:
        """Begin a new run with the weights of a saved policy."""

    def get_state(self) -> dict[str, Array]:
        """What is the same on all learners, for a checkpoint."""
        return {}

    def set_state(self, stored: Mapping[str, Array]) -> None: ...

    def get_replay(self) -> Arrays:
        """The steps that only this learner holds, for a checkpoint."""
        return {}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """Take this learner's share of what any number of learners stored."""

    def close(self) -> None:
        """Free its large arrays, which a cycle with its compiled functions would keep alive."""


class NoLearner(Learner):
    """A learner with no weights, no replay and nothing to store."""

    def __init__(self, statistics_size: int) -> None:
        self._snapshot = Snapshot(0, np.zeros(0, np.float32), np.ones(statistics_size, np.float32))

    def snapshot(self) -> Snapshot:
        return self._snapshot
