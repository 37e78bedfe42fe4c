"""When to evaluate, and which version of the policy is the best so far."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

from exarl_lite.config.settings import Settings
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.messages import Evaluate, Evaluation


@dataclass
class Counters:
    """A run's progress. A checkpoint stores it."""

    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    seconds: float = 0.0
    return_sum: float = 0.0  # over the episodes
    return_square_sum: float = 0.0
    evaluated_at: int = 0  # env steps when the last evaluation came in
    evaluated_version: int = 0  # and of which weights it was
    reached_target: bool = False


class Candidate(NamedTuple):
    """One pinned version of the policy."""

    snapshot: Snapshot
    env_steps: int
    seconds: float
    score: float | None = None


class EvaluationObserver(Protocol):
    def on_evaluation(self, candidate: Candidate, returns: tuple[float, ...]) -> None: ...

    def on_rescoring(self, candidate: Candidate, counters: Counters) -> None: ...


class Start(NamedTuple):
    """The policy that a run begins with. Without a score, it is evaluated before all else."""

    candidate: Candidate
    is_saved: bool  # by an earlier start of this run; else it is a warm start's


class Selection:
    """Nothing but a higher or equal score replaces the best."""

    def __init__(
        self,
        settings: Settings,
        policy: Callable[[], Snapshot],
        observer: EvaluationObserver,
        on_best: Callable[[Candidate], None],
        start: Start | None,
    ) -> None:
        self._start = start if start and start.candidate.score is None else None  # until scored
        self.best = start.candidate if start and not self._start else None
        self._on_best = on_best
        self.evaluator: int | None = None  # the actor that is evaluating
        self._settings, self._policy, self._observer = settings, policy, observer
        self._evaluated = Candidate(policy(), 0, 0.0)  # the last that was sent for evaluation

    def latest(self, counters: Counters) -> Candidate:
        return Candidate(self._policy(), counters.env_steps, counters.seconds)

    def order_if_due(self, actor: int, counters: Counters) -> Evaluate | None:
        s = self._settings
        if self._start is not None and s.eval_episodes:
            self._evaluated, self.evaluator = self._start.candidate, actor
            return Evaluate(self._evaluated.snapshot, None)
        # Counted from the last result, so that slow evaluations leave the actor time to collect.
        due = counters.env_steps // s.eval_interval > counters.evaluated_at // s.eval_interval
        if not (due and s.eval_episodes and self._has_news(counters)):
            return None
        self._evaluated, self.evaluator = self.latest(counters), actor
        return Evaluate(self._evaluated.snapshot, s.target_return)

    def take(self, report: Evaluation, counters: Counters) -> None:
        scored = self._evaluated._replace(score=fmean(report.returns))
        start, self._start, self.evaluator = self._start, None, None
        if start is not None and start.is_saved:
            self._observer.on_rescoring(scored, counters)
        else:
            counters.evaluated_at = counters.env_steps
            counters.evaluated_version = scored.snapshot.version
            self._observer.on_evaluation(scored, report.returns)
        if _score(scored) >= _score(self.best):
            self._keep(scored)
        counters.reached_target |= report.reached_target

    def conclude(
        self, ask: Callable[[Evaluate], Evaluation | None], counters: Counters
    ) -> tuple[float, ...]:
        """Settle `best`, and return how it does on episodes that had no part in choosing it."""

        def evaluate(candidate: Candidate) -> None:
            self._evaluated = candidate
            if (report := ask(Evaluate(candidate.snapshot, None))) is not None:
                self.take(report, counters)

        if not self._settings.eval_episodes:
            return ()
        if self._start is not None:
            evaluate(self._start.candidate)
        if self._start is None and (
            self.best is None or (self._has_news(counters) and not counters.reached_target)
        ):
            evaluate(self.latest(counters))
        report = None if self.best is None else ask(Evaluate(self.best.snapshot, None))
        return () if report is None else report.returns

    def keep_latest_if_none(self, counters: Counters) -> Candidate:
        """Returns the policy that the run leaves."""
        if self.best is not None:
            return self.best
        if (
            self._start is not None and self._settings.eval_episodes
        ):  # none has been seen to beat it
            if not self._start.is_saved:
                self._on_best(self._start.candidate)
            return self._start.candidate
        self._on_best(latest := self.latest(counters))
        return latest

    def _keep(self, candidate: Candidate) -> None:
        self.best = candidate
        self._on_best(candidate)

    def _has_news(self, counters: Counters) -> bool:
        return self._policy().version != counters.evaluated_version


def _score(candidate: Candidate | None) -> float:
    return -math.inf if candidate is None or candidate.score is None else candidate.score
