"""The one learner loop, for `sync` and `async`, in one process or many, on every learner."""

from __future__ import annotations

import time
from collections.abc import Callable

from exarl_lite.agents.learners.protocol import Learner
from exarl_lite.trajectory import Trajectory
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.coordinator import Coordinator
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import (
    Arrival,
    Collect,
    Evaluate,
    Evaluation,
    Experience,
    RoundDecision,
    RoundReport,
)
from exarl_lite.workflows.mpi.learner_group import LearnerGroup

_LONGEST_ROUND, _SHORTEST_ROUND = 0.25, 0.001  # seconds of waiting for actors


class LearnerLoop:
    """In lockstep, learning waits for a rollout from every actor, and takes them in rank order.
    Otherwise each rollout is taken on arrival, and its actor is sent off again before the learning.

    Each round ends with the leader's decision, even if nothing has arrived. So the learners agree
    on learning, saving and stopping, and a slow env delays neither a checkpoint nor a stop.
    """

    def __init__(
        self,
        link: Link,
        group: LearnerGroup,
        learner: Learner,
        coordinator: Coordinator | None,  # on the leader
        context: Context,
        *,
        save: Callable[[], object],  # a checkpoint; all learners call it together
        log_rollout: Callable[[int, Trajectory], None],
        lockstep: bool,
    ) -> None:
        self._link, self._group, self._learner = link, group, learner
        self._coordinator, self._context, self._lockstep = coordinator, context, lockstep
        self._save, self._log_rollout = save, log_rollout
        self._busy: set[int] = set()
        self._held: dict[int, Experience] = {}
        self._unlearned = self._signalled = False
        self._last_taken = time.monotonic()

    def train(self) -> str:
        """Run until a stop rule holds or an actor fails, and return the stop reason."""
        while True:
            decision = self._decide()
            if decision.take:
                self._take()
            if self._lockstep or decision.stop:
                self._learn()
            if decision.stop:
                return decision.stop
            self._send_orders(decision.env_steps)
            self._learn()
            if decision.save:
                self._save()
            self._await_rollouts()

    def ask(self, order: Evaluate) -> Evaluation | None:
        """After training: one more evaluation. None if a signal cuts it short."""
        while not (self._signalled or self._context.interrupted()):
            if (failure := self._link.failure) is not None:
                raise failure
            if (evaluator := next(iter(self._link.actors), None)) not in self._busy:
                self._order([evaluator] if evaluator is not None else [], order)
            if (report := self._receive(_LONGEST_ROUND)) is not None:
                return report
        return None

    def settle(self) -> None:
        """After training: wait for an evaluation that is under way, so that it counts."""
        assert self._coordinator is not None
        selection = self._coordinator.selection
        while selection.evaluator in self._busy.intersection(self._link.actors):
            if self._link.failure is not None or self._context.interrupted():
                return
            if (report := self._receive(_LONGEST_ROUND)) is not None:
                selection.take(report, self._coordinator.counters)

    def _decide(self) -> RoundDecision:
        updates = self._learner.updates
        arrivals = tuple(
            Arrival(actor, rollout.reward.size, updates - rollout.policy_version, episodes)
            for actor, (rollout, episodes) in self._held.items()
        )
        interrupted = self._signalled or self._context.interrupted()
        report = RoundReport(arrivals, len(arrivals) == len(self._link.actors), interrupted)
        reports = self._group.gather(report)
        decision: RoundDecision = self._group.broadcast(
            self._coordinator and self._coordinator.decide(reports)
        )
        return decision

    def _take(self) -> None:
        for actor in sorted(self._held):
            trajectory = self._held.pop(actor).trajectory
            self._learner.add(actor, trajectory)
            self._log_rollout(actor, trajectory)
        self._unlearned, self._last_taken = True, time.monotonic()

    def _learn(self) -> None:
        if self._unlearned:
            self._unlearned = False
            with self._context.stopwatch.during("learning"):
                self._learner.learn()

    def _send_orders(self, env_steps: int) -> None:
        actors = self._link.actors
        idle = [actor for actor in actors if actor not in self._busy and actor not in self._held]
        if self._coordinator is not None and idle and idle[0] == actors[0]:
            order = self._coordinator.selection.order_if_due(idle[0], self._coordinator.counters)
            if order is not None:
                self._order([idle.pop(0)], order)
        if idle:
            self._order(idle, Collect(self._learner.snapshot(), env_steps))

    def _order(self, actors: list[int], order: Collect | Evaluate) -> None:
        self._busy.update(actors)
        self._link.send(actors, order)

    def _await_rollouts(self) -> None:
        now = time.monotonic()
        patience = _LONGEST_ROUND
        if not self._lockstep and self._group.replicas.size > 1:  # the others may have rollouts
            patience = min(max((now - self._last_taken) / 8, _SHORTEST_ROUND), _LONGEST_ROUND)
        while self._busy and self._link.failure is None:
            report = self._receive(max(0.0, now + patience - time.monotonic()))
            if report is not None and self._coordinator is not None:
                self._coordinator.selection.take(report, self._coordinator.counters)
                return
            if not self._lockstep or time.monotonic() >= now + patience:
                return

    def _receive(self, seconds: float) -> Evaluation | None:
        """A rollout is held for the next decision. An evaluation is returned."""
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
