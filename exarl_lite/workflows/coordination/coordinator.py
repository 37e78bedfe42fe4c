"""The leader's part of each round: it counts what has arrived, and says what the actors do next."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.learning.protocol import Learner
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import Procedure
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.early_ends import EarlyEndDetector
from exarl_lite.workflows.coordination.evaluation import RunningBatch
from exarl_lite.workflows.coordination.selection import Selection
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import (
    Arrival,
    Evaluate,
    Evaluation,
    Grant,
    Incident,
    RoundDecision,
    RoundReport,
)
from exarl_lite.workflows.ranks import LEADER

# A checkpoint empties the journal, and costs about as much as writing the replay. So one is due
# when the journal has grown by the replay's size, within these bounds.
_JOURNAL_BYTES_PER_CHECKPOINT = 64 << 20, 1 << 30


class Observer(Protocol):
    wants_to_stop: bool

    def on_episode(self, actor: int, env_steps: int, episode: Episode) -> None: ...

    def on_rollout(self, arrival: Arrival) -> None: ...

    def on_report(self, actor: int, spent: int) -> None: ...

    def on_incident(self, incident: Incident) -> None: ...

    def on_round(self) -> bool:
        """Returns whether a checkpoint is needed at once."""


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        link: Link,
        incidents: list[Incident],  # it logs these, and removes them from the list
        learner: Learner,
        selection: Selection,
        budget: Budget,
        observer: Observer,
        counters: Counters,
    ) -> None:
        self.selection, self.budget, self.counters = selection, budget, counters
        self.result: Any = None  # what the last procedure returned
        self._settings, self._link, self._learner = settings, link, learner
        self._observer, self._lockstep = observer, is_lockstep(settings, link)
        self._incidents = incidents
        self._early_ends = EarlyEndDetector(max(settings.discounts))
        self._reported_outliers = set(learner.outliers())
        self._seconds_before = counters.seconds  # of earlier starts
        self._started: float | None = None
        self._saved_at: float | None = None
        self._journal_bytes = 0  # written since the last checkpoint
        least, most = _JOURNAL_BYTES_PER_CHECKPOINT
        self._most_journal_bytes = max(least, min(most, learner.replay_bytes))
        self._procedure: Procedure[Any] | None = None
        self._batch: RunningBatch | None = None

    def decide(self, reports: Sequence[RoundReport], stop: str | None = None) -> RoundDecision:
        """`stop` is given in one extra round after training, which takes whatever has come."""
        counters, budget = self.counters, self.budget
        self.read_clock()
        alive: list[int] = []
        arrivals: list[Arrival] = []
        interrupted = False
        for report in reports:
            self._settle(report.spent)
            alive += report.actors
            arrivals += report.arrivals
            interrupted |= report.interrupted
        alive.sort()
        arrivals.sort(key=lambda arrival: arrival.actor)
        while dead := (awaited := budget.awaited).difference(alive):
            budget.settle(dead.pop(), None, evaluating=False)
        take = bool(stop or not (self._lockstep and awaited))
        for arrival in arrivals if take else ():
            self._count(arrival)
        self.log_incidents()
        must_save = self._observer.on_round()
        stop = stop or self._stop_reason(interrupted)
        grants: list[tuple[int, Grant]] = []
        if take and not stop:
            free = budget.actors_to_grant(alive, ahead=not self._lockstep)
            grants = budget.grant(free, self.selection.reserve())
            if not (grants or awaited or self.is_evaluating):
                stop, counters.budget_is_spent = "step_budget", True
        budget.record()
        save = self._save_is_due() or must_save
        take = take and bool(arrivals)
        return RoundDecision(take, save, stop, counters.env_steps, tuple(grants))

    def decide_in_recovery(self, reports: Sequence[RoundReport]) -> RoundDecision:
        """Takes rollouts from the journal. They are paid for, so the stop rules do not apply."""
        self.read_clock()
        arrivals = [arrival for report in reports for arrival in report.arrivals]
        for arrival in sorted(arrivals, key=lambda arrival: arrival.actor):
            self._count(arrival)
        self.log_incidents()
        self._observer.on_round()
        stop = None if self._link.failure is None else "error"
        if any(report.interrupted for report in reports):
            stop = "signal"
        return RoundDecision(bool(arrivals), self._save_is_due(), stop, self.counters.env_steps)

    def settle(self, spent: Iterable[tuple[int, int]]) -> None:
        """Takes the place of `decide` during the closing evaluations."""
        self._settle(spent)
        self._observer.on_round()

    def _settle(self, spent: Iterable[tuple[int, int]]) -> None:
        for actor, steps in spent:
            self.budget.settle(actor, steps, evaluating=False)
            self._observer.on_report(actor, steps)

    def read_clock(self) -> None:
        """The clock starts at the first reading."""
        self._started = self._started or time.monotonic()
        self.counters.seconds = self._seconds_before + time.monotonic() - self._started
        self.counters.updates = self._learner.updates

    @property
    def is_out_of_time(self) -> bool:
        seconds = self.counters.seconds - self._seconds_before
        return seconds >= (self._settings.time_limit or math.inf)

    def log_incidents(self) -> None:
        for subject, notice in self._learner.outliers().items():
            if subject not in self._reported_outliers:
                self._reported_outliers.add(subject)
                self._incidents.append(Incident(LEADER, "outlier", notice))
        while self._incidents:
            self._observer.on_incident(self._incidents.pop(0))

    @property
    def is_evaluating(self) -> bool:
        return self._procedure is not None

    @property
    def is_trying_baseline(self) -> bool:
        return self._batch is not None and self._batch.mode == "baseline trial"

    def begin(self, procedure: Procedure[Any] | None, *, in_training: bool = False) -> None:
        self._procedure, self._batch = procedure, None
        self._learns_from_it = in_training and self.selection.is_learned_from
        self._advance()

    def episodes_so_far(self) -> list[Episode]:
        return [] if self._batch is None else self._batch.episodes()

    def evaluation_orders(self, idle: Sequence[int]) -> dict[int, Evaluate]:
        while self._batch is not None:
            if orders := self._batch.orders(idle, self._link.actors):
                self.budget.record()
            if not self._batch.is_over:
                return orders
            self._advance()
        return {}

    def take_evaluation(self, actor: int, report: Evaluation) -> None:
        assert self._batch is not None
        self._batch.take(actor, report)
        self._observer.on_report(actor, report.spent)

    def _advance(self) -> None:
        if self._procedure is None:
            return
        try:
            if self._batch is None:
                batch = next(self._procedure)
            else:
                batch = self._procedure.send(self._batch.episodes())
        except StopIteration as end:
            self._procedure, self._batch, self.result = None, None, end.value
        else:
            is_learned = self._learns_from_it and batch.snapshot is not None
            self.budget.chunks_are_learned = is_learned
            self._batch = RunningBatch(batch, self.budget, lockstep=self._lockstep)

    def _count(self, arrival: Arrival) -> None:
        counters = self.counters
        for steps, episode in arrival.episodes:
            if counters.episodes < (self._settings.n_episodes or math.inf):
                counters.episodes += 1
                counters.crashed_episodes += episode.crash is not None
                counters.return_sum += episode.episode_return
                counters.return_square_sum += episode.episode_return**2
                self._observer.on_episode(arrival.actor, counters.env_steps + steps, episode)
                if self._settings.learns and (warning := self._early_ends.add(episode)):
                    self._incidents.append(Incident(LEADER, "early ends", warning))
        counters.env_steps += arrival.env_steps
        counters.learned_eval_steps += arrival.eval_steps
        logged = counters.journal.get(arrival.actor, (0, 0))[1] + len(arrival.episodes)
        counters.journal[arrival.actor] = arrival.number + 1, logged
        self._journal_bytes += arrival.journal_bytes
        lengths = [x.length for _, x in arrival.episodes if x.terminated or x.crash is None]
        if not arrival.eval_steps:
            self.budget.note_episodes(lengths, arrival.longest_under_way)
        self._observer.on_rollout(arrival)

    def _save_is_due(self) -> bool:
        """The interval runs from the end of a save, so that slow saves leave time to train."""
        if self._saved_at is None:
            self._saved_at = self.counters.seconds
        waited = self.counters.seconds - self._saved_at
        due = waited >= (self._settings.checkpoint_interval or math.inf)
        if due := due or self._journal_bytes > self._most_journal_bytes:
            self._saved_at, self._journal_bytes = None, 0
        return due

    def _stop_reason(self, interrupted: bool) -> str | None:
        s, counters = self._settings, self.counters
        rules = {
            # A signal often kills a simulator's own processes too. That is no failure of the run.
            "error": self._link.failure is not None and not interrupted,
            "target_return": counters.reached_target,
            "n_episodes": counters.episodes >= (s.n_episodes or math.inf),
            "total_steps": counters.env_steps >= (s.total_steps or math.inf),
            "signal": interrupted,
            # More steps would make new weights, with no steps left to evaluate them.
            "step_budget": counters.budget_is_spent,
            "time_limit": self.is_out_of_time,
            "logs": s.env is None and not self._learner.is_preparing,
            "callbacks": self._observer.wants_to_stop,
        }
        return next((key for key, holds in rules.items() if holds), None)


def is_lockstep(settings: Settings, link: Link) -> bool:
    return settings.workflow != "async" or not link.concurrent
