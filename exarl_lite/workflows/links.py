"""How a learner's orders and its actors' reports travel: within one process, or over MPI."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Protocol

import numpy as np

from exarl_lite.console import tell
from exarl_lite.errors import RunError
from exarl_lite.models.layout import Snapshot
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array
from exarl_lite.workflows.actor import Actor
from exarl_lite.workflows.messages import Collect, Evaluate, Halt, Order, Report
from exarl_lite.workflows.mpi.channel import Channel, error_of, failure_of
from exarl_lite.workflows.mpi.mailbox import Tag
from exarl_lite.workflows.ranks import Ranks
from exarl_lite.workflows.watchdog import Signalled, Stuck, Watchdog

_NO_WEIGHTS: Array = np.zeros(0, np.float32)
SLOW_ROLLOUT = 0.01  # seconds. A thread would cost more than it saves beside a quicker one


class Link(Protocol):
    """The learner's end. An actor carries out its orders in turn, and reports on each."""

    concurrent: bool  # whether a report may come at any time

    @property
    def actors(self) -> Sequence[int]:
        """This learner's actors that are alive."""

    @property
    def failure(self) -> BaseException | None:
        """Why an actor cannot go on. It is not raised, so that the learners can save first."""

    def send(self, actors: Sequence[int], order: Order) -> None: ...

    def advance_sends(self) -> None:
        """Gets orders on their way. Call it before learning, during which they do not move."""

    def meanwhile(self, work: Callable[[], None]) -> None:
        """Does the learner's `work` while the actors carry out their orders."""

    def halt(self, actors: Sequence[int]) -> None:
        """Have those that are collecting report after their next step."""

    def receive(self, seconds: float) -> tuple[int, Report] | None:
        """The next report with its actor, or None if none arrives within `seconds`."""


class LocalLink:
    """The actor works in the main thread, which signals reach and which some simulators need.

    If its orders take long, the learner works in another thread meanwhile. An order carries its
    weights, so the results are the same either way.
    """

    actors = (0,)
    concurrent = False

    def __init__(self, actor: Actor, watchdog: Watchdog, stopwatch: Stopwatch) -> None:
        self.failure: BaseException | None = None
        self._actor, self._watchdog, self._stopwatch = actor, watchdog, stopwatch
        self._orders: deque[Order] = deque()
        self._reports: deque[Report] = deque()
        self._thread = ThreadPoolExecutor(1, "learner")
        self._is_slow = False
        self._run(actor.hello)

    def send(self, actors: Sequence[int], order: Order) -> None:
        self._orders.append(order)
        if not isinstance(order, Collect | Evaluate):
            self._carry_out_orders()

    def advance_sends(self) -> None:
        """Nothing travels."""

    def meanwhile(self, work: Callable[[], None]) -> None:
        if not (self._orders and self._is_slow):
            work()
            return
        learning = self._thread.submit(copy_context().run, self._work_beside_the_env, work)
        try:
            self._carry_out_orders()
        finally:
            with self._stopwatch.during("learning"):
                wait([learning])
        learning.result()

    def _work_beside_the_env(self, work: Callable[[], None]) -> None:
        with self._watchdog.learning():
            work()

    def halt(self, actors: Sequence[int]) -> None:
        """The one actor has finished its order before the learner decides anything."""

    def receive(self, seconds: float) -> tuple[int, Report] | None:
        self._carry_out_orders()
        return (0, self._reports.popleft()) if self._reports else None

    def _carry_out_orders(self) -> None:
        while self._orders:
            order, began = self._orders.popleft(), time.monotonic()
            self._run(functools.partial(self._actor.handle, order))
            if self._actor.cut_short is not None:
                self._reports.append(self._actor.cut_short)
            if isinstance(order, Collect):
                self._is_slow = time.monotonic() - began >= SLOW_ROLLOUT

    def _run(self, work: Callable[[], Report | None]) -> None:
        try:
            with self._watchdog:
                report = work()
        except Stuck as stuck:
            self.failure = RunError(str(stuck))
        except Signalled:  # an order would have caught it
            self.failure = RunError("a signal came while the env was starting.")
        except (Exception, SystemExit) as error:
            self.failure = error
        else:
            if report is not None:
                self._reports.append(report)

    def close(self) -> None:
        self._thread.shutdown()
        try:
            with self._watchdog:
                self._actor.close()
        except (Stuck, Signalled):
            tell("The env's close() did not return, so the run ends without it.")


class MpiLink:
    """Sending never waits. An actor keeps its weights until they are `lag` updates old."""

    concurrent = True

    def __init__(self, channel: Channel, ranks: Ranks, lag: int = 1) -> None:
        self._channel, self._ranks, self._lag = channel, ranks, lag
        self._sent: dict[int, int] = {}  # by actor: the version of its weights

    @property
    def actors(self) -> Sequence[int]:
        own, dead = self._ranks.actors_of(self._channel.mailbox.rank), self._channel.mailbox.dead
        return [actor for actor in own if self._ranks.rank_of(actor) not in dead] if dead else own

    @property
    def failure(self) -> BaseException | None:
        return None if self._channel.failure is None else error_of(self._channel.failure)

    def send(self, actors: Sequence[int], order: Order) -> None:
        if not isinstance(order, Collect):
            self._post(actors, order)
            return
        version, _, statistics = order.snapshot
        due = [x for x in actors if version - self._sent.get(x, -math.inf) >= self._lag]
        self._sent.update(dict.fromkeys(due, version))
        self._post(due, order)
        without = order._replace(snapshot=Snapshot(version, _NO_WEIGHTS, statistics))
        self._post(sorted({*actors} - {*due}), without)

    def _post(self, actors: Sequence[int], order: Order) -> None:
        if actors:
            self._channel.post(map(self._ranks.rank_of, actors), order, Tag.WORK)

    def meanwhile(self, work: Callable[[], None]) -> None:
        work()

    def advance_sends(self) -> None:
        self._channel.advance_sends()

    def halt(self, actors: Sequence[int]) -> None:
        self._channel.mailbox.post(map(self._ranks.rank_of, actors), Halt(), Tag.CONTROL)

    def receive(self, seconds: float) -> tuple[int, Report] | None:
        received = self._channel.receive(Tag.WORK, seconds=seconds)
        return received and (self._ranks.actor_of(received[0]), received[1])


def serve(actor: Actor, channel: Channel, learner: int) -> None:
    """The actor loop. It ends when the channel raises `Stopped`.

    A rollout is collected with the newest weights that have come, even in a later order.
    """
    orders: deque[Order] = deque()
    newest = Collect(Snapshot(0, _NO_WEIGHTS, _NO_WEIGHTS), 0)
    channel.post([learner], actor.hello(), Tag.WORK)
    while True:
        if received := channel.receive(Tag.WORK, learner, 0 if orders else None):
            orders.append(order := received[1])
            if isinstance(order, Collect):
                newest = _with_weights(order, newest.snapshot)
        elif orders:
            if isinstance(order := orders.popleft(), Collect):
                order = newest._replace(grant=order.grant)
            try:
                report = actor.handle(order)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                if actor.cut_short is not None:
                    # The failure goes first, or the leader would grant this actor more steps.
                    channel.report_first(failure_of(error, channel.mailbox.rank, may_save=True))
                    channel.post([learner], actor.cut_short, Tag.WORK)
                raise
            if report is not None:
                channel.post([learner], report, Tag.WORK)


def _with_weights(order: Collect, earlier: Snapshot) -> Collect:
    if order.snapshot.weights.size:
        return order
    return order._replace(snapshot=earlier._replace(statistics=order.snapshot.statistics))
