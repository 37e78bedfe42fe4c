"""When to evaluate, which version of the policy is the best so far, and its final score.

Each procedure is a generator. It yields a `Batch`, and is sent the episodes that ended.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.learning.protocol import Learner
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.coordination import candidates
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import (
    Candidate,
    Final,
    Procedure,
    Start,
    Unfinished,
)
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.horizon import Horizon
from exarl_lite.workflows.coordination.scorer import FEWEST_TO_CHOOSE_BY, Scorer


class EvaluationObserver(Protocol):
    def on_evaluation(self, candidate: Candidate, episodes: Sequence[Episode]) -> None: ...

    def note(self, kind: str, detail: str, *, aloud: bool = True) -> None: ...


class Selection:
    """Only a policy that crashes less, or as little and scores as much, replaces the best.

    All candidates play the same episodes, in this start, so that luck does not choose among them.
    """

    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        learner: Learner,
        observer: EvaluationObserver,
        on_best: Callable[[Candidate], None],
        start: Start | None,
        first_seed: int = 0,  # these two as for `Scorer`
        epsilons: Sequence[float] = (),
    ) -> None:
        self._start = start  # until it is scored
        self._best: Candidate | None = None
        self._finalist: Candidate | None = None
        self._best_episodes: Sequence[Episode] = ()
        self._settings, self._counters, self._budget = settings, counters, budget
        self._learner, self._observer, self._on_best = learner, observer, on_best
        self._horizon = Horizon(settings, counters, budget, observer.note)
        self._scorer = Scorer(settings, counters, budget, self._horizon, first_seed, epsilons)
        self._players, self._ways = self._scorer.players, self._scorer.ways
        self.tries_baseline = False  # before the first rollout
        self._start_tried = self._best_missed_target = self._told_no_score = False

    def kept_back(self) -> float:
        """The simulator steps that training must leave for the closing evaluations."""
        if not (self._budget.is_limited and self._settings.eval_episodes):
            return 0
        self._update_horizon()
        return self._kept_back(self._closing_rounds())

    def _closing_rounds(self) -> int:
        """Of episodes, by which `choose_finalist` would choose."""
        rivals = (self._start is not None) + self._settings.is_taught
        chooses = rivals or self._best is not None or self._ways > 1
        return (1 + rivals) * self._ways if chooses else 0

    def _kept_back(self, rounds: int) -> float:
        budget, most = self._budget, self._settings.eval_episodes
        choosing = rounds * budget.plays(self._counters.choosing_episodes or most)
        return budget.kept_back(self._players, self._players * budget.plays(most) + choosing)

    def _update_horizon(self, *, is_last: bool = False) -> None:
        rounds = self._players + self._closing_rounds()
        self._horizon.update(self._players, rounds, is_last=is_last)
        if self._best is not None and self._best.horizon != self._counters.horizon:
            self._start, self._best = Start(self._best, is_saved=True), None

    def due(self) -> Procedure[None] | None:
        s, c = self._settings, self._counters
        if self.tries_baseline:
            self.tries_baseline = False
            return self._scorer.try_baseline()
        if not s.eval_episodes or (self._budget.is_limited and not self._has_steps_for_one()):
            return None
        if self._start is not None and not (self._start.is_saved or self._start_tried):
            self._start_tried = True
            return self._score_start(self._affordable(self._players + self._closing_rounds()))
        # Counted from the last result, so that slow evaluations leave the actors time to collect.
        if c.env_steps // s.eval_interval <= c.evaluated_at // s.eval_interval:
            return None
        self._update_horizon()
        c.imitation_compared &= not self._has_new_weights()
        count = self._affordable_now() if self._has_new_weights() else 0
        if count < max(c.choosing_episodes, min(s.eval_episodes, FEWEST_TO_CHOOSE_BY)):
            return None
        return self._choose(self._latest(), count, s.target_return, s.eval_episodes)

    def _has_steps_for_one(self) -> bool:
        """A run that will have no score is told so once an episode has shown its length."""
        c, budget = self._counters, self._budget
        fits = budget.for_evaluation >= budget.play_cost
        share = self._settings.eval_share * budget.total
        if c.recent_lengths and not self._told_no_score and share < budget.shortest_play_cost:
            self._told_no_score = True
            self._observer.note(
                "no score",
                f"an episode takes {budget.shortest_play_cost:,} simulator steps, and eval_share "
                f"leaves {int(share):,}. For a score, stop the run and resume it with a higher "
                "eval_share or step_budget, or with eval_max_steps.",
            )
        return fits and not self._horizon.is_undecided

    def choose_finalist(self) -> Procedure[None]:
        """After training: settle which policy is the best."""
        if self._settings.eval_episodes:
            self._update_horizon(is_last=True)
            self._finalist = yield from self._choose_last()

    def conclude(self, earlier: Unfinished | None = None, *, uses_up: bool) -> Procedure[Final]:
        """Score the finalist. With `uses_up`, more episodes take what is left."""
        candidate = self._finalist
        if candidate is None:
            return Final()
        if earlier is not None and earlier.version == candidate.snapshot.version:
            self._scorer.go_on_with(earlier)
        yield from self._scorer.score(candidate, uses_up)
        final = self._scorer.final()
        # With no steps to compare it in, a new version is saved, and the old one kept beside it.
        if candidate.score is None and (final.policy or not self._has_scored_policy):
            self._keep_uncompared(candidate)
            if final.policy:
                scored = self._scorer.scored(candidate, final.policy)._replace(
                    horizon=final.horizon
                )
                self._keep(scored)
                self._observer.on_evaluation(scored, final.policy)
        return final

    @property
    def _has_scored_policy(self) -> bool:
        earlier = self._start is not None and self._start.candidate.score is not None
        return earlier or self._best is not None

    def _choose_last(self) -> Procedure[Candidate]:
        """The policy to give the final score. It has no `score` if none could be compared."""
        c, budget = self._counters, self._budget
        holder = self._best or (self._start and self._start.candidate)
        rivals = []
        if not (holder and c.reached_target):
            c.imitation_compared &= not self._has_new_weights()
            imitation = None if holder and c.imitation_compared else self._learner.imitation()
            if imitation is not None and not (holder and _is_of(holder, imitation)):
                rivals.append(self._candidate(imitation)._replace(imitates=True))
            if not holder or self._has_new_weights():
                rivals.append(self._latest())
        if holder and holder.score is not None and not rivals:
            return holder
        rounds = (len(rivals) + (self._start is not None)) * self._ways
        count = self._affordable(self._players + rounds)
        if count and (holder or rounds > 1 or not budget.is_limited):
            if self._start is not None:
                yield from self._score_start(count)
            for rival in rivals:
                yield from self._choose(rival, count, None, count)
        if (holder := self._best or holder) and not (rivals and self._has_new_weights()):
            return holder
        # Rewards have had little time to improve on the imitation, and may have made it worse.
        is_early = c.env_steps <= 2 * self._settings.imitation_ends
        if rivals[0].imitates and is_early:
            return self._best or rivals[0]
        return rivals[-1]

    def cut_short(self, under_way: Sequence[Episode]) -> Final:
        """In place of the result of `conclude`. The episodes that ended are not lost."""
        final = self._scorer.final(under_way)
        if final.policy and self._finalist is not None and self._finalist.score is None:
            self._keep_uncompared(self._finalist)
            self._keep(self._scorer.scored(self._finalist, final.policy))
        return final

    def unfinished(self, under_way: Sequence[Episode]) -> Unfinished | None:
        """None until a final episode has ended."""
        if self._finalist is None:
            return None
        played = self._scorer.unfinished(self._finalist.snapshot.version, under_way)
        return played if played.policy else None

    def _keep_uncompared(self, finalist: Candidate) -> None:
        c, self._start = self._counters, None
        c.evaluated_version, c.imitation_compared = self._learner.policy().version, True
        self._keep(finalist)

    def keep_latest_if_none(self) -> Candidate:
        """Returns the policy that the run leaves."""
        if self._best is not None:
            return self._best
        if self._start is not None and self._settings.eval_episodes:  # nothing has beaten it
            if not self._start.is_saved:
                self._on_best(self._start.candidate)
            return self._start.candidate
        self._on_best(latest := self._latest())
        return latest

    def _latest(self) -> Candidate:
        return self._candidate(self._learner.policy())

    def _candidate(self, snapshot: Snapshot) -> Candidate:
        return self._scorer.as_set(
            Candidate(snapshot, self._counters.env_steps, self._counters.seconds)
        )

    def _has_new_weights(self) -> bool:
        return self._learner.policy().version != self._counters.evaluated_version

    def _affordable(self, rounds: int) -> int:
        """Episodes, if so many rounds of them share what is left."""
        most = self._budget.episodes_in(self._budget.for_evaluation / rounds)
        return int(min(self._counters.choosing_episodes or self._settings.eval_episodes, most))

    def _affordable_now(self) -> int:
        """Episodes, from the part of the budget's spare steps that training has earned so far."""
        s, c, budget = self._settings, self._counters, self._budget
        if not budget.is_limited:
            return s.eval_episodes
        spare = budget.for_evaluation - self._kept_back(self._closing_rounds() or self._ways)
        done = min(1.0, c.env_steps / (s.training_steps or 1))
        funds = (spare + c.eval_steps) * done - c.eval_steps
        return int(
            min(c.choosing_episodes or s.eval_episodes, budget.episodes_in(funds / self._ways))
        )

    def _score_start(self, count: int) -> Procedure[None]:
        assert self._start is not None
        candidate, is_saved = self._start
        scored, episodes = yield from self._scorer.evaluate(candidate, count, count)
        if not episodes:
            return
        self._start = None
        if is_saved:
            detail = f"the saved policy scores {scored.score:.6g} now, which a new one must beat"
            self._observer.note("policy scored again", detail, aloud=False)
        else:
            self._observer.on_evaluation(scored, episodes)
        self._keep(scored, episodes)

    def _choose(
        self, candidate: Candidate, count: int, target: float | None, final: int
    ) -> Procedure[None]:
        """By `count` episodes, as long as that leaves the steps for so many `final` ones."""
        c = self._counters
        if self._start is not None:
            yield from self._score_start(count)
        scored, episodes = yield from self._scorer.evaluate(candidate, count, final)
        more, reached = list[Episode](), False
        if target is not None and not c.horizon:
            more, reached = yield from self._scorer.confirm(scored, episodes, target, final)
        c.evaluated_at = c.env_steps
        if not episodes:
            return
        self._start = None
        if candidate.imitates:
            c.imitation_compared = True
            detail = f"the policy that only imitates scores {scored.score:.6g}"
            self._observer.note("imitation scored", detail, aloud=False)
        else:
            c.evaluated_version = candidate.snapshot.version
            self._observer.on_evaluation(
                self._scorer.scored(scored, episodes + more), episodes + more
            )
        is_best = self._best is None or candidates.is_as_good(episodes, self._best_episodes)
        if is_best or (reached and self._best_missed_target):
            self._keep(scored, episodes)
            self._best_missed_target = bool(more) and not reached
        c.reached_target |= reached

    def _keep(self, candidate: Candidate, episodes: Sequence[Episode] = ()) -> None:
        self._best, self._best_episodes = candidate, episodes
        self._on_best(candidate)


def _is_of(candidate: Candidate, imitation: Snapshot) -> bool:
    return candidate.imitates and candidate.snapshot.version == imitation.version
