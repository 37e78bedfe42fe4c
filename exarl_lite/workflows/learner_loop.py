"""The one learner loop, for `sync` and `async`, in one process or many, on every learner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence

from exarl_lite.learning.protocol import Learner
from exarl_lite.trajectory import Trajectory
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.coordination.coordinator import Coordinator
from exarl_lite.workflows.journal.reading import Recovered
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import (
    Arrival,
    Collect,
    Evaluate,
    Evaluation,
    Experience,
    Grant,
    Hello,
    RoundDecision,
    RoundReport,
)
from exarl_lite.workflows.mpi.learner_group import LearnerGroup

_SHORTEST_ROUND, _USUAL_ROUND, _LONGEST_ROUND = 0.001, 0.25, 1.0  # seconds of waiting for actors
_ACTORS_PER_EXTRA_REPORT = 8  # more reports per round would make actors' weights older
_SECONDS_TO_REPORT = 2.0  # that actors get at an urgent stop, before the checkpoint is written


class LearnerLoop:
    """In lockstep, learning waits for a rollout from every actor, and takes them in rank order.
    Otherwise each rollout is taken on arrival.

    Actors get their next orders before the learning, so that both work at once. Only a learner that
    needs `fresh_rollouts`, of its latest weights, learns first.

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
        fresh_rollouts: bool,
    ) -> None:
        self._link, self._group, self._learner = link, group, learner
        self._coordinator, self._context, self._lockstep = coordinator, context, lockstep
        self._save, self._log_rollout = save, log_rollout
        self._learns_first = lockstep and fresh_rollouts
        self._busy: dict[int, list[bool]] = {}  # by actor: whether each order is to collect
        self._pending: list[tuple[int, Experience]] = []
        self._granted: list[tuple[int, Grant]] = []  # rollouts that have yet to be ordered
        self._spent: list[tuple[int, int]] = []
        self._unlearned = self._signalled = False
        self._last_taken = time.monotonic()

    def recover(self, rounds: Iterator[Sequence[Recovered]]) -> str | None:
        """Learns from a journal before training. Returns the stop reason, if the run must stop."""
        while True:
            self._receive(0)  # no report is due, but a failure may be
            is_preparing = self._learner.is_preparing
            recovered = () if is_preparing else next(rounds, ())
            arrivals = tuple(self._arrival(actor, report) for actor, _, report in recovered)
            reports = self._group.gather(RoundReport(arrivals, (), (), self._context.interrupted()))
            decision: RoundDecision = self._group.broadcast(
                self._coordinator and self._coordinator.decide_in_recovery(reports)
            )
            for one in recovered:
                self._add(*one)
            self._unlearned = decision.take or is_preparing
            self._learn()
            if decision.stop or not (decision.take or is_preparing):
                return decision.stop
            if decision.save:
                self._save()

    def train(self) -> str:
        """Run until a stop rule holds or an actor fails, and return the stop reason."""
        while True:
            decision = self._decide()
            if self._learns_first or (self._lockstep and decision.stop):
                self._learn()
            if decision.stop:
                self._finish(decision.stop)
                return decision.stop
            if self._learner.is_preparing:
                self._unlearned = True
                self._receive(0)  # no report is due, but a failure may be
            else:
                self._send_orders(decision.env_steps)
            self._learn()
            if decision.save:
                self._save()
            self._await_reports()

    def evaluate(self) -> str | None:
        """Runs the coordinator's procedure after training. Returns a reason if it is cut short."""
        coordinator = self._coordinator
        assert coordinator is not None
        while coordinator.is_evaluating:
            if self._signalled or self._context.interrupted() or self._link.failure is not None:
                self._await_last_reports(is_urgent=True)
                return "signal" if self._signalled or self._context.interrupted() else "error"
            self._send_evaluation_orders()
            if self._busy:
                self._receive(_USUAL_ROUND)
            coordinator.settle(self._take_spent())
        return None

    def _finish(self, reason: str) -> None:
        """Take in the rollouts that are under way, as far as they have got."""
        self._spent += [(actor, 0) for actor, _ in self._granted]
        self._granted.clear()
        self._link.halt([actor for actor, collects in self._busy.items() if any(collects)])
        self._await_last_reports(is_urgent=reason in ("signal", "time_limit"))
        self._decide(reason)
        self._learn()
        if reason == "step_budget":
            with self._context.stopwatch.during("learning"):
                self._learner.finish()

    def _await_last_reports(self, *, is_urgent: bool) -> None:
        """An urgent stop waits only a moment. Steps that come too late are in the journal."""
        deadline = math.inf
        while self._awaits_any() and time.monotonic() < deadline:
            if not (self._receive(_USUAL_ROUND) or self._link.concurrent):
                return
            if is_urgent or self._link.failure is not None or self._context.interrupted():
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_REPORT)

    def _decide(self, stop: str | None = None) -> RoundDecision:
        arrivals = tuple(self._arrival(*pending) for pending in self._pending)
        interrupted = self._signalled or self._context.interrupted()
        report = RoundReport(arrivals, self._take_spent(), tuple(self._link.actors), interrupted)
        reports = self._group.gather(report)
        decision: RoundDecision = self._group.broadcast(
            self._coordinator and self._coordinator.decide(reports, stop)
        )
        if decision.take:
            pending, self._pending = sorted(self._pending, key=lambda pair: pair[0]), []
            for actor, experience in pending:
                self._add(actor, actor, experience)
            self._unlearned, self._last_taken = True, time.monotonic()
        self._granted += [pair for pair in decision.grants if pair[0] in report.actors]
        return decision

    def _arrival(self, actor: int, report: Experience) -> Arrival:
        steps = lag = longest = evaluated = 0
        for rollout in report.rollouts:
            if rollout.is_evaluation:
                evaluated += rollout.reward.size
                continue
            steps += rollout.env_steps
            lag = max(0, self._learner.updates - rollout.policy_version)
            longest = max(longest, max(rollout.episode_step[:, -1].tolist()) + 1)
        in_journal = report.number, report.journal_bytes
        return Arrival(
            actor, steps, lag, report.episodes, report.info, longest, *in_journal, evaluated
        )

    def _take_spent(self) -> tuple[tuple[int, int], ...]:
        spent, self._spent = tuple(self._spent), []
        return spent

    def _add(self, actor: int, source: int, report: Experience) -> None:
        for rollout in report.rollouts:
            self._learner.add(source, rollout)
            if not rollout.is_evaluation:
                self._log_rollout(actor, rollout)

    def _learn(self) -> None:
        """It does nothing if the learner has learned from all that it has taken."""
        if self._unlearned:
            self._unlearned = False
            if self._learner.needs_main_thread:
                self._learn_now()
            else:
                self._link.meanwhile(self._learn_now)

    def _learn_now(self) -> None:
        with self._context.stopwatch.during("learning"):
            self._learner.learn()

    def _send_orders(self, env_steps: int) -> None:
        if (coordinator := self._coordinator) is not None:
            if not coordinator.is_evaluating and self._granted:
                coordinator.begin(coordinator.selection.due(), in_training=True)
            if coordinator.is_evaluating:
                self._send_evaluation_orders()
                if self._lockstep or coordinator.is_trying_baseline:  # a trial may end the run
                    return
        any_idle = any(actor not in self._busy for actor, _ in self._granted)
        while self._granted and (by_grant := self._next_grants()):
            for grant, actors in by_grant.items():
                self._order(actors, Collect(self._learner.snapshot(), env_steps, grant))
        if any_idle and not self._learns_first:
            self._link.advance_sends()

    def _next_grants(self) -> dict[Grant, list[int]]:
        """Takes one grant for each actor that is not evaluating."""
        by_grant: dict[Grant, list[int]] = {}
        granted, self._granted, chosen = self._granted, [], set()
        for actor, grant in granted:
            if self._evaluates(actor) or actor in chosen:
                self._granted.append((actor, grant))
            else:
                chosen.add(actor)
                by_grant.setdefault(grant, []).append(actor)
        return by_grant

    def _send_evaluation_orders(self) -> None:
        assert self._coordinator is not None
        with_room = {actor for actor, _ in self._granted if not self._evaluates(actor)}
        idle = [x for x in self._link.actors if x not in self._busy or x in with_room]
        for actor, order in self._coordinator.evaluation_orders(idle).items():
            self._order([actor], order)

    def _evaluates(self, actor: int) -> bool:
        return not all(self._busy.get(actor, ()))

    def _order(self, actors: list[int], order: Collect | Evaluate) -> None:
        for actor in actors:
            self._busy.setdefault(actor, []).append(isinstance(order, Collect))
        self._link.send(actors, order)

    def _await_reports(self) -> None:
        now, least = time.monotonic(), _USUAL_ROUND
        if not self._lockstep and self._group.replicas.size > 1:  # other learners may have rollouts
            least = _SHORTEST_ROUND
        timeout = min(max((now - self._last_taken) / 8, least), _LONGEST_ROUND)
        while self._awaits_any() and self._link.failure is None:
            self._receive(max(0.0, now + timeout - time.monotonic()))
            if not self._lockstep or time.monotonic() >= now + timeout:
                break
        # A learner that is behind shares the cost of a round among several reports.
        for _ in range(0 if self._lockstep else len(self._busy) // _ACTORS_PER_EXTRA_REPORT):
            if not self._receive(0):
                break

    def _awaits_any(self) -> bool:
        return bool(self._busy) and not self._busy.keys().isdisjoint(self._link.actors)

    def _receive(self, seconds: float) -> bool:
        """Returns whether a report came. A rollout is held for the next decision."""
        if (received := self._link.receive(seconds)) is None:
            return False
        actor, report = received
        if later := self._busy.pop(actor)[1:]:
            self._busy[actor] = later
        assert not isinstance(report, Hello)
        self._signalled |= report.interrupted
        if isinstance(report, Evaluation):
            assert self._coordinator is not None
            self._coordinator.take_evaluation(actor, report)
            if report.experience is not None:
                self._pending.append((actor, report.experience))
        else:
            self._spent.append((actor, report.spent))
            if report.rollouts or report.episodes:
                self._pending.append((actor, report))
        return True
