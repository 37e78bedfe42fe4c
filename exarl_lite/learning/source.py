"""What a learner needs of a source of data. The sources themselves are in `data/`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exarl_lite.learning.averages import Averages
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.protocol import Replays, RolloutConsumer
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.statistics.limits import LimitPenalty
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.models.keras.network import Named
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Trajectory

MakeRollout = Callable[[int, int], Trajectory]  # envs and time -> made-up steps


@dataclass
class Shared:
    """What a learner shares with its sources."""

    replicas: Replicas
    stopwatch: Stopwatch
    normalizer: Normalizer
    limits: LimitPenalty | None = None
    metrics: Averages = field(default_factory=Averages)
    env_steps: int = 0  # of all learners
    rate: float = 1.0  # a factor on all learning rates
    fade_in: float = 1.0  # a factor on the learning rate of the networks that fade in


class Block(NamedTuple):
    """The batches of several updates, which are made in one compiled call."""

    batches: Any  # stacked on a first axis. None if only the other learners have data
    updates: int
    weight: float = 1.0  # of each of its steps, beside those of the other learners
    rate: float = 1.0  # a factor on the learning rates


class Source(RolloutConsumer):
    """A source takes trajectories in, and gives batches out when updates are due.

    In each round the learner calls `begin_round` on all sources. It then takes them in turn, learns
    from the blocks that are `due`, and calls `end_round`. All learners do this at the same time, so
    these methods may sum over `Shared.replicas`.
    """

    metric_names: tuple[str, ...] = ()  # of what it adds to `Shared.metrics`

    def begin_round(self, rollouts: Sequence[Trajectory], steps: int) -> None:
        """`rollouts` are this learner's new ones, and `steps` counts those of all learners."""

    def due(self) -> Iterator[Block]:
        """The learner learns from each block, and calls `take_errors`, before it takes the next."""
        raise NotImplementedError

    def take_errors(self, priorities: Array) -> None:
        """`priorities` is (updates, batch) for the latest block, or empty if no loss gave any."""

    def end_round(self) -> None:
        """Called when the weights have all the changes of this source's updates."""

    def last_blocks(self) -> Iterator[Block]:
        """Called when no more steps will come, for any steps that were too few for a round."""
        return iter(())

    def trial_block(self, make_rollout: MakeRollout) -> Block | None:
        """A block of made-up steps, with the shapes of a real one. The source stays as it is."""
        raise NotImplementedError

    def sequences(self, batch: Any, statistics: Named) -> Sequences:
        """Convert one of its batches to the form that losses read. This code is compiled."""
        raise NotImplementedError

    def filter_replays(self, replays: Replays) -> Replays:
        """Mark stored steps that no source should take back. Called before `set_replay`."""
        return replays
