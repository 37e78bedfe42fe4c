"""The one learner loop, for `sync` and `async`, in one process or many."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

from exarl_lite.agents.protocols import Learner
from exarl_lite.config.settings import Settings
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Collect, Episode, Evaluate, Evaluation, Experience, Report

_EVALUATOR = 0  # the actor that evaluates


@dataclass
class Counters:
    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    seconds: float = 0.0


class Candidate(NamedTuple):
    """One pinned version of the policy."""

    snapshot: Snapshot
    env_steps: int
    seconds: float


class Observer(Protocol):
    def on_episode(self, actor: int, episode: Episode, counters: Counters) -> None:
        """`counters.env_steps` is as it was before the episode's block."""

    def on_block(self, policy_lag: int, counters: Counters) -> None: ...

    def on_evaluation(self, candidate: Candidate, returns: tuple[float, ...]) -> None: ...

    def on_best(self, candidate: Candidate) -> None: ...


class LearnerLoop:
    """In lockstep, a round is a block from every actor, taken in rank order, and then learning.
    Otherwise each block is taken on arrival, and its actor is sent off again before the learning.
    """

    def __init__(
        self,
        settings: Settings,
        link: Link,
        learner: Learner,
        observer: Observer,
        interrupted: Callable[[], bool],
    ) -> None:
        self._settings, self._link, self._learner = settings, link, learner
        self._observer, self._interrupted = observer, interrupted
        self._lockstep = settings.workflow == "sync" or not link.concurrent
        self.counters = Counters()
        self.latest = Candidate(learner.policy(), 0, 0.0)
        self.best: Candidate | None = None
        self._best_score = -math.inf
        self._evaluated = self.latest  # the last that was sent for evaluation
        self._next_evaluation = settings.eval_interval
        self._reached_target = self._evaluation_cut_short = False
        self._idle = list(range(link.actors))

    def train(self) -> str:
        """Run until a stop rule holds, and return its key."""
        self._started = time.monotonic()
        while (reason := self._stop_reason()) is None:
            self._pin()
            if _EVALUATOR in self._idle and self._evaluation_due():
                self._order_evaluation(self._settings.target_return)
                if self._lockstep:
                    self._take(*self._receive())
                    continue
            if self._idle:
                snapshot = self._learner.snapshot()
                self._link.send(self._idle, Collect(snapshot, self.counters.env_steps))
                self._idle = []
            if self._lockstep:
                reports = dict(self._receive() for _ in range(self._link.actors))
                for actor in sorted(reports):
                    self._take(actor, reports[actor])
                self._learn()
            else:
                self._learn()
                self._take(*self._receive())
        self._learn()
        self._pin()
        return reason

    def choose_policy(self, *, evaluate: bool) -> tuple[float, ...]:
        """Settle `best`, and return how it does on episodes that had no part in choosing it."""
        while len(self._idle) < self._link.actors:
            actor, report = self._receive()
            if isinstance(report, Evaluation):  # a block that comes this late is not counted
                self._take(actor, report)
        if evaluate and self._settings.eval_episodes:
            untried = self.best is None or self._has_learned_since_evaluation()
            if untried and not self._reached_target:
                self._order_evaluation(None)
                self._take(*self._receive())
        if evaluate and self.best is not None:
            self._link.send([_EVALUATOR], Evaluate(self.best.snapshot, None))
            _, report = self._link.receive()
            assert isinstance(report, Evaluation)
            return report.returns
        if self.best is None:
            self.best = self.latest
            self._observer.on_best(self.best)
        return ()

    def _stop_reason(self) -> str | None:
        s, counters = self._settings, self.counters
        counters.seconds = time.monotonic() - self._started
        rules = {
            "target_return": self._reached_target,
            "n_episodes": counters.episodes >= (s.n_episodes or math.inf),
            "total_steps": counters.env_steps >= (s.total_steps or math.inf),
            "time_limit": counters.seconds >= (s.time_limit or math.inf),
            "signal": self._interrupted() or self._evaluation_cut_short,
        }
        return next((key for key, holds in rules.items() if holds), None)

    def _learn(self) -> None:
        self._learner.learn()
        self.counters.updates = self._learner.updates
        self.counters.seconds = time.monotonic() - self._started

    def _pin(self) -> None:
        self.latest = Candidate(
            self._learner.policy(), self.counters.env_steps, self.counters.seconds
        )

    def _has_learned_since_evaluation(self) -> bool:
        return self.latest.snapshot.version > self._evaluated.snapshot.version

    def _evaluation_due(self) -> bool:
        due = self._settings.eval_episodes > 0 and self.counters.env_steps >= self._next_evaluation
        return due and self._has_learned_since_evaluation()

    def _order_evaluation(self, target: float | None) -> None:
        self._evaluated = self.latest
        self._idle.remove(_EVALUATOR)
        self._link.send([_EVALUATOR], Evaluate(self.latest.snapshot, target))

    def _receive(self) -> tuple[int, Report]:
        actor, report = self._link.receive()
        self._idle.append(actor)
        return actor, report

    def _take(self, actor: int, report: Report) -> None:
        if isinstance(report, Evaluation):
            self._take_evaluation(report)
        else:
            assert isinstance(report, Experience)
            self._take_experience(actor, report)

    def _take_experience(self, actor: int, report: Experience) -> None:
        counters = self.counters
        counters.seconds = time.monotonic() - self._started
        for episode in report.episodes:
            if counters.episodes < (self._settings.n_episodes or math.inf):
                counters.episodes += 1
                self._observer.on_episode(actor, episode, counters)
        self._learner.add(actor, report.trajectory)
        counters.env_steps += report.trajectory.reward.size
        self._observer.on_block(self._learner.updates - report.trajectory.policy_version, counters)

    def _take_evaluation(self, report: Evaluation) -> None:
        if not report.returns:
            self._evaluation_cut_short = True
            return
        # Counted from now, so that slow evaluations still leave the actor time to collect.
        interval = self._settings.eval_interval
        self._next_evaluation = (self.counters.env_steps // interval + 1) * interval
        self._observer.on_evaluation(self._evaluated, report.returns)
        score = fmean(report.returns)
        if report.reached_target or score >= self._best_score:
            self.best, self._best_score = self._evaluated, score
            self._observer.on_best(self.best)
        self._reached_target |= report.reached_target
