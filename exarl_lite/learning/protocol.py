"""What a workflow needs of a learner, and the one that learns nothing. Neither imports Keras."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Arrays, Trajectory

Replays = Sequence[Mapping[str, Array]]  # what each learner of an earlier start has stored


class RolloutConsumer:
    """A learner, one of its sources, or a part of a source. It keeps what its `parts` keep."""

    parts: Iterable[RolloutConsumer] = ()

    @property
    def replay_bytes(self) -> int:
        """The memory that its replay takes once it is full."""
        return sum(part.replay_bytes for part in self.parts)

    @property
    def is_preparing(self) -> bool:
        """Whether it has updates to make before the actors begin."""
        return False

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def imitation(self) -> Snapshot | None:
        """A policy that has learned from a teacher or demonstrations alone, if there is one."""
        return next(filter(None, (part.imitation() for part in self.parts)), None)

    def chosen(self) -> dict[str, float]:
        """The values that it has chosen for settings that are auto."""
        return {key: x for part in self.parts for key, x in part.chosen().items()}

    def get_state(self) -> dict[str, Array]:
        """What is the same on all learners, for a checkpoint."""
        return {key: x for part in self.parts for key, x in part.get_state().items()}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        for part in self.parts:
            part.set_state(stored)

    def get_replay(self) -> Arrays:
        """The steps that only this learner holds, for a checkpoint."""
        return {key: x for part in self.parts for key, x in part.get_replay().items()}

    def set_replay(self, replays: Replays) -> None:
        """Take this learner's share of the stored steps."""

    def close(self) -> None:
        """Free its large arrays, which a cycle with the compiled functions would keep alive."""


class Learner(RolloutConsumer):
    """All learners of a run call `learn`, `finish` and `try_update` at the same time."""

    needs_main_thread = False

    @property
    def updates(self) -> int:
        return 0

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

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""
        return {}

    def outliers(self) -> Mapping[str, str]:
        """For each input that has had an extreme value: a notice about the first one."""
        return {}

    def violations(self) -> dict[str, float]:
        """By limit: the share of the steps so far that broke it."""
        return {}

    def start_from(self, policy: Snapshot) -> None:
        """Begin a new run with the weights of a saved policy."""


class NoLearner(Learner):
    """A learner with no weights, no replay and nothing to store."""

    def __init__(self, statistics_size: int) -> None:
        self._snapshot = Snapshot(0, np.zeros(0, np.float32), np.ones(statistics_size, np.float32))

    def snapshot(self) -> Snapshot:
        return self._snapshot
