"""The one learner loop, for `sync` and `async`, in one process or many, on every learner."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from exarl_lite.agents.protocols import Learner
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Trajectory
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import (
    Arrival,
    Collect,
    Evaluate,
    Evaluation,
    Experience,
    Tally,
    Verdict,
)
from exarl_lite.workflows.referee import Referee
from exarl_lite.workflows.team import Team

_LONGEST_ROUND, _SHORTEST_ROUND = 0.25, 0.001  # seconds of waiting for actors


class Duties(NamedTuple):
    """What the loop needs of the run around it."""

    save: Callable[[], object]  # a checkpoint; all learners call it together
    log_block: Callable[[int, Trajectory], None]
    interrupted: Callable[[], bool]
    stopwatch: Stopwatch


class LearnerLoop:
    """In lockstep, learning waits for a block from every actor, and takes them in rank order.
    Otherwise each block is taken on arrival, and its actor is sent off again before the learning.

    Each round ends with the leader's verdict, even if nothing has arrived. So the learners agree
    on learning, saving and stopping, and a slow env delays neither a checkpoint nor a stop.
    """

    def __init__(
        self,
        link: Link,
        team: Team,
        learner: Learner,
        referee: Referee | None,  # on the leader
        duties: Duties,
        *,
        lockstep: bool,
    ) -> None:
        self._link, self._team, self._learner = link, team, learner
        self._referee, self._duties, self._lockstep = referee, duties, lockstep
        self._busy: set[int] = set()
        self._held: dict[int, Experience] = {}
        self._unlearned = self._signalled = False
        self._last_taken = time.monotonic()

    def train(self) -> str:
        """Run until a stop rule holds or an actor fails, and return the stop reason."""
        while True:
            verdict = self._confer()
            if verdict.take:
                self._take()
            if self._lockstep or verdict.stop:
                self._learn()
            if verdict.stop:
                return verdict.stop
            self._send_orders(verdict.env_steps)
            self._learn()
            if verdict.save:
                self._duties.save()
            self._await_blocks()

    def ask(self, order: Evaluate) -> Evaluation | None:
        """After training: one more evaluation. None if a signal cuts it short."""
        while not (self._signalled or self._duties.interrupted()):
            if (failure := self._link.failure) is not None:
                raise failure
            if (evaluator := next(iter(self._link.actors), None)) not in self._busy:
                self._order([evaluator] if evaluator is not None else [], order)
            if (report := self._receive(_LONGEST_ROUND)) is not None:
                return report
        return None

    def settle(self) -> None:
        """After training: wait for an evaluation that is under way, so that it counts."""
        assert self._referee is not None
        selection = self._referee.selection
        while selection.evaluator in self._busy.intersection(self._link.actors):
            if self._link.failure is not None or self._duties.interrupted():
                return
            if (report := self._receive(_LONGEST_ROUND)) is not None:
                selection.take(report, self._referee.counters)

    def _confer(self) -> Verdict:
        updates = self._learner.updates
        arrivals = tuple(
            Arrival(actor, block.reward.size, updates - block.policy_version, episodes)
            for actor, (block, episodes) in self._held.items()
        )
        interrupted = self._signalled or self._duties.interrupted()
        tally = Tally(arrivals, len(arrivals) == len(self._link.actors), interrupted)
        tallies = self._team.gather(tally)
        verdict: Verdict = self._team.share(self._referee and self._referee.judge(tallies))
        return verdict

    def _take(self) -> None:
        for actor in sorted(self._held):
            trajectory = self._held.pop(actor).trajectory
            self._learner.add(actor, trajectory)
            self._duties.log_block(actor, trajectory)
        self._unlearned, self._last_taken = True, time.monotonic()

    def _learn(self) -> None:
        if self._unlearned:
            self._unlearned = False
            with self._duties.stopwatch.during("learning"):
                self._learner.learn()

    def _send_orders(self, env_steps: int) -> None:
        actors = self._link.actors
        idle = [actor for actor in actors if actor not in self._busy and actor not in self._held]
        if self._referee is not None and idle and idle[0] == actors[0]:
            order = self._referee.selection.order_if_due(idle[0], self._referee.counters)
            if order is not None:
                self._order([idle.pop(0)], order)
        if idle:
            self._order(idle, Collect(self._learner.snapshot(), env_steps))

    def _order(self, actors: list[int], order: Collect | Evaluate) -> None:
        self._busy.update(actors)
        self._link.send(actors, order)

    def _await_blocks(self) -> None:
        now = time.monotonic()
        patience = _LONGEST_ROUND
        if not self._lockstep and self._team.replicas.size > 1:  # the others may have blocks
            patience = min(max((now - self._last_taken) / 8, _SHORTEST_ROUND), _LONGEST_ROUND)
        while self._busy and self._link.failure is None:
            report = self._receive(max(0.0, now + patience - time.monotonic()))
            if report is not None and self._referee is not None:
                self._referee.selection.take(report, self._referee.counters)
                return
            if not self._lockstep or time.monotonic() >= now + patience:
                return

    def _receive(self, seconds: float) -> Evaluation | None:
        """A block is held for the next verdict. An evaluation is returned."""
        if (received := self._link.receive(seconds)) is None:
            return None
        actor, report = received
        self._busy.remove(actor)
        if isinstance(report, Evaluation):
            return report
        if isinstance(report, Experience):
            self._held[actor] = report
        else:
            self._signalled = True
        return None
