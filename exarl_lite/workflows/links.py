"""How orders and reports travel: within one process, or over MPI."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from exarl_lite.errors import ActorError, UsageError
from exarl_lite.workflows import wire
from exarl_lite.workflows.actor import Actor
from exarl_lite.workflows.messages import Failure, Goodbye, Order, Report, Stop
from exarl_lite.workflows.world import LEARNER_RANK, wait_for


class Link(Protocol):
    """The learner's end. An actor has at most one order at a time, so no queue can grow."""

    actors: int
    concurrent: bool  # whether actors work while the learner does

    def send(self, actors: Sequence[int], order: Order) -> None: ...

    def receive(self) -> tuple[int, Report]:
        """The next report to arrive, and whose it is."""


class LocalLink:
    actors = 1
    concurrent = False

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._reports: deque[Report] = deque([actor.hello()])

    def send(self, actors: Sequence[int], order: Order) -> None:
        if (report := self._actor.obey(order)) is not None:
            self._reports.append(report)

    def receive(self) -> tuple[int, Report]:
        return 0, self._reports.popleft()


class Channel:
    """Whole messages over MPI, with waits that sleep."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._mpi = comm, MPI

    def post(self, ranks: Iterable[int], message: Order | Report) -> list[Any]:
        buffer = wire.encode(message)
        return [self._comm.Isend(buffer, rank) for rank in ranks]  # the requests hold the buffer

    def finish(self, requests: list[Any], timeout: float | None = None) -> None:
        wait_for(lambda: self._mpi.Request.Testall(requests), timeout)

    def send(
        self, ranks: Iterable[int], message: Order | Report, timeout: float | None = None
    ) -> None:
        """Returns once it is delivered: a large message moves only while its sender calls MPI."""
        self.finish(self.post(ranks, message), timeout)

    def receive(self, timeout: float | None = None) -> tuple[int, Any]:
        status = self._mpi.Status()
        wait_for(lambda: self._comm.Iprobe(status=status), timeout)
        buffer = np.empty(status.Get_count(self._mpi.BYTE), np.uint8)
        self.finish([self._comm.Irecv(buffer, status.source)], timeout)
        return status.source, wire.decode(buffer)


class MpiLink:
    concurrent = True

    def __init__(self, comm: Any) -> None:
        self.actors = comm.size - 1
        self._channel = Channel(comm)

    def send(self, actors: Sequence[int], order: Order) -> None:
        self._channel.send([rank_of(actor) for actor in actors], order)

    def receive(self) -> tuple[int, Report]:
        rank, report = self._channel.receive()
        if isinstance(report, Failure):
            raise (UsageError if report.is_usage_error else ActorError)(report.text)
        return actor_of(rank), report

    def dismiss(self, stop: Stop, timeout: float | None = None) -> None:
        """Stop every actor, dropping whatever they were still sending."""
        deadline = None if timeout is None else time.monotonic() + timeout
        requests = self._channel.post(map(rank_of, range(self.actors)), stop)
        remaining = self.actors
        while remaining:
            _, report = self._channel.receive(deadline and deadline - time.monotonic())
            remaining -= isinstance(report, Goodbye)
        self._channel.finish(requests)


def serve(actor: Actor, channel: Channel) -> Stop:
    """The actor loop: obey the learner until it says stop."""
    channel.send([LEARNER_RANK], actor.hello())
    while not isinstance(order := channel.receive()[1], Stop):
        if (report := actor.obey(order)) is not None:
            channel.send([LEARNER_RANK], report)
    return order


def rank_of(actor: int) -> int:
    return actor + 1


def actor_of(rank: int) -> int:
    return rank - 1
