"""A rank's sends and receives. While it waits, it checks for failures and sends heartbeats.

So no wait can outlast a failure elsewhere: the leader is told of every rank that fails, dies or is
stuck, and its `Stop` ends every other rank's wait.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from exarl_lite.errors import ActorError, UsageError, describe_failure
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.heartbeat import LEARNER_GRACE, Heartbeats, heartbeat_interval
from exarl_lite.workflows.messages import Failure, Halt, Incident, Progress, Stop
from exarl_lite.workflows.mpi.mailbox import Mailbox, Tag, Transfer
from exarl_lite.workflows.mpi.world import World, sleep_after, wait_for
from exarl_lite.workflows.ranks import LEADER, Ranks

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 0.02
_SECONDS_TO_START = 0.003
_LEARNER_POLL_FACTOR = 4  # a learner's sleeps between polls grow this much more slowly
_JUST_ENDED = 1e-6  # the idle seconds that are assumed after a large message
_LEADERS_WATCHER = 1


class Stopped(BaseException):
    """The leader has said `Stop`. An env's `except Exception` cannot catch it."""


class Channel:
    def __init__(self, world: World, stopwatch: Stopwatch) -> None:
        self.mailbox = Mailbox(world.comm)
        self.failure: Failure | None = None  # the first one that a learner hears of
        self.incidents: list[Incident] = []  # on the leader, until they are logged
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self.halted = False  # whether this actor's learner has said `Halt`
        self.stopped = self._stop_is_pending = False
        self.raises_on_stop = True  # whether `Stop` raises `Stopped`
        self._world, self._stopwatch = world, stopwatch
        self._ranks = Ranks(world.size)
        self._heartbeats: Heartbeats | None = None
        self._survives_deaths = False
        self._known_dead: set[int] = set()
        self._inbox: dict[Tag, list[Transfer]] = {tag: [] for tag in Tag}  # begun, and not yet read
        self._waiting_since: float | None = None
        self._next_check = self._next_heartbeat = 0.0

    def watch(self, ranks: Ranks, timeout: float | None, *, survive_deaths: bool) -> None:
        """The leader watches every rank, and one of them watches the leader."""
        self._ranks, self._survives_deaths = ranks, survive_deaths
        if timeout is not None:
            watched = {LEADER: range(1, ranks.size), _LEADERS_WATCHER: [LEADER]}
            self._heartbeats = Heartbeats(watched.get(self._world.rank, ()), timeout)
            self.heartbeat()

    def heartbeat(self, grace: float = 0.0) -> None:
        """Says that this rank is alive, and may now be silent for `grace` seconds more."""
        if self._heartbeats is not None and not self.stopped:
            rank = self._world.rank
            grace = max(grace, LEARNER_GRACE * (rank < self._ranks.learners))
            self.mailbox.post([_LEADERS_WATCHER if rank == LEADER else LEADER], grace, Tag.CONTROL)
            self._next_heartbeat = time.monotonic() + heartbeat_interval(self._heartbeats.timeout)

    def report(self, message: Failure | Incident | Progress) -> None:
        self.mailbox.post([LEADER], message, Tag.CONTROL)

    def report_first(self, failure: Failure) -> None:
        """Waits until the leader is sure to read this before any later message."""
        self.report(failure)
        time.sleep(2 * _SECONDS_BETWEEN_CHECKS)

    def post(self, ranks: Iterable[int], message: Any, tag: Tag) -> list[Transfer]:
        """Returns at once. Later waits and polls deliver the message."""
        with self._stopwatch.during("sending"):
            return self.mailbox.post(ranks, message, tag)

    def send(self, ranks: Iterable[int], message: Any, tag: Tag) -> None:
        """A large message moves only while its sender calls MPI, so this waits for its delivery."""
        large = self.mailbox.large.intersection(self.post(ranks, message, tag))
        if large:
            with self._stopwatch.during("sending"):
                self.wait(lambda: large.isdisjoint(self.mailbox.large))

    def advance_sends(self) -> None:
        """Gives large messages a moment to start, and polls for as long as they move."""
        if self.mailbox.large:
            with self._stopwatch.during("sending"):
                self.wait(lambda: not self.mailbox.large, _SECONDS_TO_START)
                self.poll()

    def send_despite_stop(self, ranks: Iterable[int], message: Any, tag: Tag) -> None:
        """A `Stop` that comes meanwhile is raised at the next wait."""
        self.raises_on_stop = False
        try:
            self.send(ranks, message, tag)
        finally:
            self.raises_on_stop = True

    def receive(
        self, tag: Tag, source: int | None = None, seconds: float | None = None
    ) -> tuple[int, Any] | None:
        """The next message and its sender's rank. None if none has come within `seconds`."""
        with self._stopwatch.during("waiting"):
            transfer = self.wait(lambda: self._next_whole(tag, source), seconds)
        if transfer is None or transfer.rank in self.mailbox.dead:
            return None
        with self._stopwatch.during("sending"):
            return transfer.rank, self.mailbox.read(transfer)

    def receive_from(self, rank: int, tag: Tag) -> Any:
        while (received := self.receive(tag, rank)) is None:
            pass
        return received[1]

    def wait(
        self, ready: Callable[[], T | None], seconds: float | None = None, longest: float = math.inf
    ) -> T | None:
        """Polls `ready`, with growing sleeps of up to `longest`. A timeout does not reset them."""

        def polled() -> T | None:
            self._check_if_due()
            return ready()

        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        answer = wait_for(polled, seconds, lambda _: min(self._sleep(), longest))
        if answer is not None:
            self._waiting_since = None
        return answer

    def _sleep(self) -> float:
        assert self._waiting_since is not None
        quiet = min(time.monotonic() - self._waiting_since, self._move_large())
        if self._world.rank < self._ranks.learners:  # every actor waits for the few learners
            quiet /= _LEARNER_POLL_FACTOR
        return quiet and sleep_after(quiet)

    def poll(self) -> None:
        """Checks for failures, and sends a heartbeat if due. It is cheap enough for every step."""
        self._waiting_since = None
        self._check_if_due()
        while not self._move_large():
            os.sched_yield()

    def _move_large(self) -> float:
        if not (count := len(self.mailbox.large)):
            return math.inf
        with self._stopwatch.during("sending"):
            stalled = self.mailbox.move_large()
        return stalled if len(self.mailbox.large) == count else _JUST_ENDED

    def _fetch_all(self, tag: Tag) -> list[Transfer]:
        inbox = self._inbox[tag]
        while transfer := self.mailbox.fetch(tag):
            inbox.append(transfer)
            self.mailbox.is_over(transfer)
        return inbox

    def _next_whole(self, tag: Tag, source: int | None) -> Transfer | None:
        """The first complete message. An incomplete one holds up only its own sender's."""
        inbox, behind = self._fetch_all(tag), set()
        for transfer in inbox:
            if source in (None, transfer.rank) and transfer.rank not in behind:
                if self.mailbox.is_over(transfer):
                    inbox.remove(transfer)
                    return transfer
                behind.add(transfer.rank)
        return None

    def _check_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_check:
            self._check(now)
        if self._stop_is_pending and self.raises_on_stop:
            self._stop_is_pending = False
            raise Stopped

    def _check(self, now: float) -> None:
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        mailbox = self.mailbox
        self._fetch_all(Tag.WORK)  # so that an actor's next weights come while it collects
        while transfer := self._next_whole(Tag.CONTROL, None):
            self._handle(transfer.rank, mailbox.read(transfer))
        mailbox.is_clear()
        if now >= self._next_heartbeat:
            self.heartbeat()
        for rank in sorted(mailbox.dead - self._known_dead):
            self._handle_death(rank)
        if self._heartbeats and not self.stopped and (stuck := self._heartbeats.overdue()):
            self._report_stuck(stuck, self._heartbeats.timeout)

    def _handle(self, rank: int, message: Any) -> None:
        match message:
            case float() if self._heartbeats is not None:
                self._heartbeats.record(rank, message)
            case Incident():
                self.incidents.append(message)
            case Progress():
                self.on_progress(message)
            case Halt():
                self.halted = True
            case Failure(may_save=False):
                raise error_of(self.failure or message)
            case Failure() if self.failure is None:
                self.failure = message
                if self._world.rank == LEADER:
                    self.mailbox.post(range(1, self._ranks.learners), message, Tag.CONTROL)
            case Stop():
                self.stopped = self._stop_is_pending = True

    def _handle_death(self, rank: int) -> None:
        self._known_dead.add(rank)
        if self._heartbeats is not None:
            self._heartbeats.forget(rank)
        ranks, dead = self._ranks, self.mailbox.dead
        text = f"Rank {rank} ({ranks.role(rank)}) was killed."
        if rank == LEADER:
            self._end_without_leader(text, prints=set(range(self._world.rank)) <= dead)
        if self._world.rank != LEADER:
            return
        same_learner = ranks.actors_of(ranks.learner_of(ranks.actor_of(rank)))
        left = sum(ranks.rank_of(actor) not in dead for actor in same_learner)
        if rank >= ranks.learners and self._survives_deaths and left:
            self.incidents.append(Incident(rank, "killed", "the run goes on without this actor"))
        else:
            self._handle(rank, Failure(text, False, may_save=rank >= ranks.learners))

    def _report_stuck(self, stuck: list[int], timeout: float) -> None:
        names = ", ".join(f"rank {rank} ({self._ranks.role(rank)})" for rank in stuck)
        text = (
            f"The run is stuck on {names}: silent for longer than actor_timeout ({timeout:g} s). "
            "If it is only slow, raise actor_timeout."
        )
        if self._world.rank != LEADER:
            self._end_without_leader(text, prints=True)
        self._handle(LEADER, Failure(text, False, may_save=min(stuck) >= self._ranks.learners))

    def _end_without_leader(self, text: str, *, prints: bool) -> None:
        if prints:
            print(text, file=sys.stderr)
        else:
            time.sleep(1)
        self._world.abort(1)


def failure_of(error: BaseException, rank: int, *, may_save: bool) -> Failure:
    is_usage_error = isinstance(error, UsageError)
    text = str(error) if is_usage_error else describe_failure(error, rank)
    return Failure(text, is_usage_error, may_save)


def error_of(failure: Failure) -> Exception:
    return (UsageError if failure.is_usage_error else ActorError)(failure.text)
