"""The learners of a run: how they exchange messages, and how they add up their numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from exarl_lite.learning.replicas import Replicas
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array
from exarl_lite.workflows.mpi.channel import Channel
from exarl_lite.workflows.mpi.mailbox import Tag, is_a_death
from exarl_lite.workflows.mpi.world import World
from exarl_lite.workflows.ranks import LEADER, Ranks

_LONGEST_SLEEP_IN_A_SUM = 0.002  # a sum needs many polls to advance


class LoneLearner:
    def __init__(self, actors: int = 1) -> None:
        self.replicas = Replicas(actors=actors)

    def gather(self, message: Any) -> list[Any]:
        return [message]

    def broadcast(self, message: Any) -> Any:
        return message

    def close(self) -> None:
        """It holds nothing."""


class MpiLearnerGroup:
    """Every learner must make the same calls, in the same order."""

    def __init__(self, world: World, ranks: Ranks, channel: Channel, stopwatch: Stopwatch) -> None:
        self.replicas = Replicas(world.rank, ranks.learners, self._total, ranks.actors)
        self._world, self._channel, self._stopwatch = world, channel, stopwatch
        self._followers = range(1, ranks.learners)
        self._comm: Any = None
        self._summing: Any = None  # MPI writes to it until the sum is done, whatever is raised

    def gather(self, message: Any) -> list[Any]:
        """The leader gets each learner's message in rank order. The others get nothing."""
        if self._world.rank != LEADER:
            self._channel.send([LEADER], message, Tag.LEARNERS)
            return []
        return [
            message,
            *(self._channel.receive_from(rank, Tag.LEARNERS) for rank in self._followers),
        ]

    def broadcast(self, message: Any) -> Any:
        if self._world.rank == LEADER:
            self._channel.send(self._followers, message, Tag.LEARNERS)
        else:
            message = self._channel.receive_from(LEADER, Tag.LEARNERS)
        # Creating the communicator blocks, so it waits until all learners have been heard from.
        if self._comm is None:
            self._comm = self._world.subcommunicator(range(self.replicas.size))
        return message

    def close(self) -> None:
        if self._comm is not None and self._summing is None:
            self._comm.Free()

    def _total(self, values: Array) -> Array:
        from mpi4py import MPI

        total = np.array(values)
        self._summing = total, self._comm.Iallreduce(MPI.IN_PLACE, total)
        with self._stopwatch.during("waiting"):
            try:
                self._channel.wait(self._summing[1].Test, longest=_LONGEST_SLEEP_IN_A_SUM)
            except MPI.Exception as error:
                if not is_a_death(error):
                    raise
                self._channel.wait(lambda: False, 10)  # lets the channel report the dead rank
                raise
        self._summing = None
        return total


LearnerGroup = LoneLearner | MpiLearnerGroup
