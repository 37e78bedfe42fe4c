"""When to evaluate, which version of the policy is the best so far, and its final score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from exarl_lite.agents.schedule import schedule_of
from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.learning.protocol import Learner
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import (
    Candidate,
    FinalEpisodes,
    InitialPolicy,
    Procedure,
    UnfinishedScoring,
    is_as_good,
    reaches,
)
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.horizon import Horizon
from exarl_lite.workflows.coordination.scorer import FEWEST_TO_CHOOSE_BY, Scorer

_PROGRESS_REPORTS = 5  # in a run, at most
_ROOM_FOR_PROGRESS = 1.5  # episodes, so that the run can still learn from the one that it shows


class EvaluationObserver(Protocol):
    def on_evaluation(self, candidate: Candidate, episodes: Sequence[Episode]) -> None: ...

    def note(self, kind: str, detail: str, *, aloud: bool = True) -> None: ...


class Selection:
    """A policy replaces the best only if it is as good: by crashes, then limits, then return.

    All candidates of one start of the run play the same episodes, so luck does not choose.
    """

    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        learner: Learner,
        observer: EvaluationObserver,
        on_best: Callable[[Candidate], None],
        start: InitialPolicy | None,
        first_seed: int = 0,  # see `Scorer` for this and `epsilons`
        epsilons: Sequence[float] = (),
    ) -> None:
        self.is_learned_from = schedule_of(settings).learns_model  # an evaluation during training
        self._start = start  # None once it has been scored
        self._best: Candidate | None = None
        self._selected: Candidate | None = None
        self._best_episodes: Sequence[Episode] = ()
        self._settings, self._counters, self._budget = settings, counters, budget
        self._learner, self._observer, self._on_best = learner, observer, on_best
        self._horizon = Horizon(settings, counters, budget, observer.note)
        self._scorer = Scorer(settings, counters, budget, self._horizon, first_seed, epsilons)
        self._policies, self._modes = self._scorer.final_policies, self._scorer.action_modes
        self.tries_baseline = False  # before the first rollout
        self._start_tried = self._best_missed_target = self._told_no_score = False

    def reserve(self) -> float:
        """The simulator steps that training must leave for the closing evaluations."""
        if not (self._budget.is_limited and self._settings.eval_episodes):
            return 0
        self._update_horizon()
        return self._reserve(self._closing_rounds())

    def _closing_rounds(self) -> int:
        """The number of batches that `select_policy` would play."""
        others = (self._start is not None) + self._settings.is_taught
        chooses = others or self._best is not None or self._modes > 1
        return (1 + others) * self._modes if chooses else 0

    def _reserve(self, rounds: int) -> float:
        budget, most = self._budget, self._settings.eval_episodes
        choosing = rounds * budget.resets(self._counters.choosing_episodes or most)
        return budget.reserve(self._policies, self._policies * budget.resets(most) + choosing)

    def _update_horizon(self, *, is_last: bool = False) -> None:
        rounds = self._policies + self._closing_rounds()
        self._horizon.update(self._policies, rounds, is_last=is_last)
        if self._best is not None and self._best.horizon != self._counters.horizon:
            self._start, self._best = InitialPolicy(self._best, is_saved=True), None

    def due(self) -> Procedure[None] | None:
        s = self._settings
        if self.tries_baseline:
            self.tries_baseline = False
            return self._scorer.try_baseline()
        if not s.eval_episodes or (self._budget.is_limited and not self._has_steps_for_one()):
            return None
        if self._start is not None and not (self._start.is_saved or self._start_tried):
            self._start_tried = True
            return self._score_start(self._affordable(self._policies + self._closing_rounds()))
        return self._choice_due() or self._progress_due()

    def _choice_due(self) -> Procedure[None] | None:
        s, c = self._settings, self._counters
        # The interval runs from the last result, so slow evaluations leave time to collect.
        if c.env_steps // s.eval_interval <= c.evaluated_at // s.eval_interval:
            return None
        self._update_horizon()
        c.imitation_compared &= not self._has_new_weights()
        count = self._affordable_now() if self._has_new_weights() else 0
        if count < max(c.choosing_episodes, min(s.eval_episodes, FEWEST_TO_CHOOSE_BY)):
            return None
        return self._choose(self._latest(), count, s.target_return, s.eval_episodes)

    def _progress_due(self) -> Procedure[None] | None:
        """A small budget has no room to compare policies. One episode still shows the progress.

        It is played only if it is learned from, and not while a teacher still keeps the plant safe.
        """
        s, c, budget = self._settings, self._counters, self._budget
        if not (self.is_learned_from and budget.is_limited) or c.choosing_episodes:
            return None
        gap = max(s.env_steps_in(budget.episode_cost), (s.training_steps or 0) // _PROGRESS_REPORTS)
        first = s.imitation_ends if s.teacher is not None else 0
        if c.env_steps < max(first, c.shown_at + gap) or not self._has_new_weights():
            return None
        has_room = budget.left - self.reserve() >= _ROOM_FOR_PROGRESS * budget.episode_cost
        return self._show_progress(self._latest()) if has_room else None

    def _show_progress(self, candidate: Candidate) -> Procedure[None]:
        self._counters.shown_at = candidate.env_steps
        if episodes := (yield from self._scorer.play_once(candidate, self.reserve)):
            self._observer.on_evaluation(self._scorer.scored(candidate, episodes), episodes)

    def _has_steps_for_one(self) -> bool:
        """Also warns, once, if the budget is too small for any evaluation episode."""
        c, budget = self._counters, self._budget
        fits = budget.for_evaluation >= budget.episode_cost
        share = self._settings.eval_share * budget.total
        if c.recent_lengths and not self._told_no_score and share < budget.shortest_episode_cost:
            self._told_no_score = True
            self._observer.note(
                "no score",
                f"an episode takes {budget.shortest_episode_cost:,} simulator steps, and "
                f"eval_share leaves {int(share):,}. For a score, stop the run and resume it with a "
                "higher eval_share or step_budget, or with eval_max_steps.",
            )
        return fits and not self._horizon.is_undecided

    def select_policy(self) -> Procedure[None]:
        """Settles which policy is the best, after training."""
        if self._settings.eval_episodes:
            self._update_horizon(is_last=True)
            self._selected = yield from self._choose_last()

    def score_selected(
        self, earlier: UnfinishedScoring | None = None, *, uses_up: bool
    ) -> Procedure[FinalEpisodes]:
        """With `uses_up`, further episodes spend what is left of the budget."""
        candidate = self._selected
        if candidate is None:
            return FinalEpisodes()
        if earlier is not None and earlier.version == candidate.snapshot.version:
            self._scorer.resume(earlier)
        yield from self._scorer.score(candidate, uses_up)
        final = self._scorer.final()
        start_is_scored = self._start is not None and self._start.candidate.score is not None
        if candidate.score is None and (final.policy or not (self._best or start_is_scored)):
            kept = self._keep_uncompared(candidate, final)
            if final.policy:
                self._observer.on_evaluation(kept, final.policy)
        return final

    def _choose_last(self) -> Procedure[Candidate]:
        """The policy for the final score. Its `score` is None if no comparison was affordable."""
        c, budget = self._counters, self._budget
        best = self._best or (self._start and self._start.candidate)
        others = []
        if not (best and c.reached_target):
            c.imitation_compared &= not self._has_new_weights()
            imitation = None if best and c.imitation_compared else self._learner.imitation()
            if imitation is not None and not (best and _is_imitation(best, imitation)):
                others.append(self._candidate(imitation)._replace(imitates=True))
            if not best or self._has_new_weights():
                others.append(self._latest())
        if best and best.score is not None and not others:
            return best
        rounds = (len(others) + (self._start is not None)) * self._modes
        count = self._affordable(self._policies + rounds)
        if count and (best or rounds > 1 or not budget.is_limited):
            if self._start is not None:
                yield from self._score_start(count)
            for other in others:
                yield from self._choose(other, count, None, count)
        if (best := self._best or best) and not (others and self._has_new_weights()):
            return best
        # Rewards have had little time to improve on the imitation, and may have made it worse.
        is_early = c.env_steps <= 2 * self._settings.imitation_ends
        if others[0].imitates and is_early:
            return self._best or others[0]
        return others[-1]

    def cut_short(self, under_way: Sequence[Episode]) -> FinalEpisodes:
        """Returns the finished episodes of a `score_selected` that was stopped."""
        final = self._scorer.final(under_way)
        if final.policy and self._selected is not None and self._selected.score is None:
            self._keep_uncompared(self._selected, final)
        return final

    def unfinished(self, under_way: Sequence[Episode]) -> UnfinishedScoring | None:
        """None until a final episode has ended."""
        if self._selected is None:
            return None
        played = self._scorer.unfinished(self._selected.snapshot.version, under_way)
        return played if played.policy else None

    def _keep_uncompared(self, candidate: Candidate, final: FinalEpisodes) -> Candidate:
        """Saves it without a score first, which keeps a copy of the policy that it replaces."""
        c, self._start = self._counters, None
        c.evaluated_version, c.imitation_compared = self._learner.updates, True
        self._keep(candidate)
        if final.policy:
            candidate = self._scorer.scored(candidate, final.policy)._replace(horizon=final.horizon)
            self._keep(candidate)
        return candidate

    def keep_estimated(self, snapshot: Snapshot, *, imitates: bool) -> None:
        """Saves the policy that a run without an env has chosen."""
        self._keep(self._candidate(snapshot)._replace(imitates=imitates))

    def keep_latest_if_none(self) -> Candidate:
        """Returns the policy that the run leaves."""
        if self._best is not None:
            return self._best
        compares = self._settings.eval_episodes or self._settings.env is None
        if self._start is not None and compares:  # nothing has beaten it
            if not self._start.is_saved:
                self._on_best(self._start.candidate)
            return self._start.candidate
        self._on_best(latest := self._latest())
        return latest

    def _latest(self) -> Candidate:
        return self._candidate(self._learner.policy())

    def _candidate(self, snapshot: Snapshot) -> Candidate:
        c = self._counters
        return self._scorer.with_action_mode(Candidate(snapshot, c.env_steps, c.seconds))

    def _has_new_weights(self) -> bool:
        return self._learner.updates != self._counters.evaluated_version

    def _affordable(self, rounds: int) -> int:
        """The episodes per batch, if this many batches share the remaining steps."""
        return self._episodes_in(self._budget.for_evaluation / rounds)

    def _episodes_in(self, steps: float) -> int:
        wanted = self._counters.choosing_episodes or self._settings.eval_episodes
        return int(min(wanted, self._budget.episodes_in(steps)))

    def _affordable_now(self) -> int:
        """The episodes per batch, if the spare steps are spread evenly over training."""
        s, c, budget = self._settings, self._counters, self._budget
        if not budget.is_limited:
            return s.eval_episodes
        spare = budget.for_evaluation - self._reserve(self._closing_rounds() or self._modes)
        done = min(1.0, c.env_steps / (s.training_steps or 1))
        available = (spare + c.eval_steps) * done - c.eval_steps
        return self._episodes_in(available / self._modes)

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
        """Compares it with the best on `count` episodes, and leaves steps for `final` more."""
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
            played = episodes + more
            self._observer.on_evaluation(self._scorer.scored(scored, played), played)
        share = self._settings.limit_share
        is_best = self._best is None or is_as_good(episodes, self._best_episodes, share)
        if reached and target is not None:  # the run stops, so no policy that missed it may stay
            is_best |= self._best_missed_target or not reaches(self._best_episodes, target, share)
        if is_best:
            self._keep(scored, episodes)
            self._best_missed_target = bool(more) and not reached
        c.reached_target |= reached

    def _keep(self, candidate: Candidate, episodes: Sequence[Episode] = ()) -> None:
        self._best, self._best_episodes = candidate, episodes
        self._on_best(candidate)


def _is_imitation(candidate: Candidate, imitation: Snapshot) -> bool:
    return candidate.imitates and candidate.snapshot.version == imitation.version
