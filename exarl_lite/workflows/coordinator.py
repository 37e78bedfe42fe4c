"""The leader's part of each round: it counts what has arrived, and says when to save and stop."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Protocol

from exarl_lite.agents.learners.protocol import Learner
from exarl_lite.config.settings import Settings
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Arrival, Episode, Incident, RoundDecision, RoundReport
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.selection import Counters, Selection


class Observer(Protocol):
    wants_to_stop: bool

    def on_episode(self, actor: int, episode: Episode, counters: Counters) -> None:
        """`counters.env_steps` is as it was before the episode's rollout."""

    def on_rollout(self, policy_lag: int, counters: Counters) -> None: ...

    def on_incident(self, incident: Incident, counters: Counters) -> None: ...

    def on_round(self, counters: Counters) -> bool:
        """Returns whether a checkpoint is needed at once."""


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        link: Link,
        incidents: list[Incident],  # which it logs and removes
        learner: Learner,
        selection: Selection,
        observer: Observer,
        counters: Counters,
    ) -> None:
        self.selection, self.counters = selection, counters
        self._settings, self._link, self._learner = settings, link, learner
        self._observer, self._lockstep = observer, is_lockstep(settings, link)
        self._incidents = incidents
        self._told = set(learner.outliers())  # before the run was resumed
        self._seconds_before = counters.seconds  # of the run, before it was resumed
        self._started: float | None = None
        self._saved_at: float | None = None

    def decide(self, reports: Sequence[RoundReport]) -> RoundDecision:
        counters = self.counters
        self.read_clock()
        arrivals = sorted(arrival for report in reports for arrival in report.arrivals)
        take = bool(arrivals) and (not self._lockstep or all(t.complete for t in reports))
        for arrival in arrivals if take else ():
            self._count(arrival)
        self.log_incidents()
        must_save = self._observer.on_round(counters)
        stop = self._stop_reason(any(report.interrupted for report in reports))
        return RoundDecision(take, self._save_is_due() or must_save, stop, counters.env_steps)

    def read_clock(self) -> None:
        """The clock starts at the first reading."""
        self._started = self._started or time.monotonic()
        self.counters.seconds = self._seconds_before + time.monotonic() - self._started
        self.counters.updates = self._learner.updates

    def log_incidents(self) -> None:
        for subject, notice in self._learner.outliers().items():
            if subject not in self._told:
                self._told.add(subject)
                self._incidents.append(Incident(LEADER, "outlier", notice))
        while self._incidents:
            self._observer.on_incident(self._incidents.pop(0), self.counters)

    def _count(self, arrival: Arrival) -> None:
        counters = self.counters
        for episode in arrival.episodes:
            if counters.episodes < (self._settings.n_episodes or math.inf):
                counters.episodes += 1
                counters.return_sum += episode.episode_return
                counters.return_square_sum += episode.episode_return**2
                self._observer.on_episode(arrival.actor, episode, counters)
        counters.env_steps += arrival.env_steps
        self._observer.on_rollout(arrival.policy_lag, counters)

    def _save_is_due(self) -> bool:
        """The interval runs from the end of a save, so that slow saves leave time to train."""
        if self._saved_at is None:
            self._saved_at = self.counters.seconds
        due = self.counters.seconds - self._saved_at >= (
            self._settings.checkpoint_interval or math.inf
        )
        if due:
            self._saved_at = None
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
            "time_limit": counters.seconds - self._seconds_before >= (s.time_limit or math.inf),
            "callbacks": self._observer.wants_to_stop,
        }
        return next((key for key, holds in rules.items() if holds), None)


def is_lockstep(settings: Settings, link: Link) -> bool:
    return settings.workflow != "async" or not link.concurrent
