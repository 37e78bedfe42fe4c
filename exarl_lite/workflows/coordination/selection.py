"""When to evaluate, which version of the policy is the best so far, and its final score.

Each procedure is a generator. It yields a `Batch`, and is sent the episodes that ended.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from statistics import fmean
from typing import NamedTuple, Protocol, TypeVar

from exarl_lite import intervals
from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.models.layout import Snapshot
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.coordination.budget import LEAST_USE, Budget
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.evaluation import Batch
from exarl_lite.workflows.stepping import crashes_of, returns_of

T = TypeVar("T")
Procedure = Generator[Batch, list[Episode], T]

_FEWEST_TO_CHOOSE_BY = 3  # episodes
# For an env that never ends: the steps given to an episode to show that it does, as a multiple of
# those of training and at least; and the longest episodes that are played instead.
_PROBE, _LEAST_PROBE, _LONGEST_HORIZON = 3, 1000, 1000


class Candidate(NamedTuple):
    """One pinned version of the policy."""

    snapshot: Snapshot
    env_steps: int
    seconds: float
    score: float | None = None
    crashed: float = 0.0  # the share of the episodes behind its score
    samples: bool = False  # its way to act
    horizon: int = 0  # under which it was scored; see `Counters`
    epsilon: float = 0.0  # of a Q-learner that samples

    @property
    def sort_key(self) -> tuple[float, float]:
        return (-math.inf, 0.0) if self.score is None else (-self.crashed, self.score)


class Start(NamedTuple):
    """The policy that a run begins with. Without a score, it is evaluated before all else."""

    candidate: Candidate
    is_saved: bool  # by this run; else it is a warm start's


class Final(NamedTuple):
    """Episodes that had no part in choosing the policy. The baseline's are the same ones."""

    policy: Sequence[Episode] = ()
    baseline: Sequence[Episode] = ()


class EvaluationObserver(Protocol):
    def on_evaluation(self, candidate: Candidate, episodes: Sequence[Episode]) -> None: ...

    def note(self, kind: str, detail: str, *, aloud: bool = True) -> None: ...


class Selection:
    """Only a policy that crashes less, or as little and scores as much, replaces the best."""

    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        policy: Callable[[], Snapshot],
        observer: EvaluationObserver,
        on_best: Callable[[Candidate], None],
        start: Start | None,
        first_seed: int = 0,  # the run's own; that of `settings` changes with each resume
        epsilons: Sequence[float] = (),  # rising; those with which a Q-learner may sample
    ) -> None:
        self._first_seed, self._epsilons = first_seed, epsilons or (0.0,)
        self._start = start if start and start.candidate.score is None else None  # until scored
        self.best = start.candidate if start and not self._start else None
        self._settings, self._counters, self._budget = settings, counters, budget
        self._policy, self._observer, self._on_best = policy, observer, on_best
        self._players = 1 + (settings.baseline is not None)  # of the final episodes
        # In which a candidate may be played.
        self._ways = 1 + (settings.eval_actions == "auto") * len(self._epsilons)
        self._played = 0
        self._best_episodes: Sequence[Episode] = ()  # if it was scored in this start
        self._start_tried = False
        if settings.eval_max_steps or settings.n_steps or budget.is_limited:
            counters.horizon = 0

    def kept_back(self) -> float:
        """The simulator steps that training must leave for `conclude`."""
        chooses = self.best is not None or self._start is not None or self._ways > 1
        return self._kept_back(chooses=chooses) if self._budget.is_limited else 0

    def _kept_back(self, *, chooses: bool) -> float:
        budget, most = self._budget, self._settings.eval_episodes
        choosing = chooses * self._ways * budget.plays(self._counters.choosing_episodes or most)
        return budget.kept_back(self._players, self._players * budget.plays(most) + choosing)

    def due(self) -> Procedure[None] | None:
        s, c = self._settings, self._counters
        if not s.eval_episodes:
            return None
        if self._start is not None and not self._start_tried:
            self._start_tried = True
            return self._score_start(self._affordable(self._players + 2 * self._ways))
        # Counted from the last result, so that slow evaluations leave the actors time to collect.
        if c.env_steps // s.eval_interval <= c.evaluated_at // s.eval_interval:
            return None
        count = self._affordable_now() if self._has_new_weights() else 0
        if count < max(c.choosing_episodes, min(s.eval_episodes, _FEWEST_TO_CHOOSE_BY)):
            return None
        return self._choose(self._latest(), count, s.target_return, s.eval_episodes)

    def conclude(self, *, uses_up: bool) -> Procedure[Final]:
        """Settle `best`, and score it. With `uses_up`, more episodes take what is left."""
        s, c, budget = self._settings, self._counters, self._budget
        if not s.eval_episodes:
            return Final()
        if self._start is not None:
            yield from self._score_start(self._affordable(self._players + 2 * self._ways))
        candidate = self.best
        if candidate is None or (self._has_new_weights() and not c.reached_target):
            candidate, count = self._latest(), self._affordable(self._players + self._ways)
            if count and (self.best is not None or self._ways > 1 or not budget.is_limited):
                yield from self._choose(candidate, count, None, count)
                candidate = self.best if self.best and not self._has_new_weights() else candidate
        final = yield from self._score(candidate, uses_up)
        # With no steps to compare it in, the last version is saved, and the old one kept beside it.
        if candidate.score is None and (final.policy or self.best is None):
            self._start, c.evaluated_version = None, candidate.snapshot.version
            self._keep(candidate)
            if final.policy:
                self._keep(scored := self._scored(candidate, final.policy))
                self._observer.on_evaluation(scored, final.policy)
        return final

    def keep_latest_if_none(self) -> Candidate:
        """Returns the policy that the run leaves."""
        if self.best is not None:
            return self.best
        if self._start is not None and self._settings.eval_episodes:  # nothing has beaten it
            if not self._start.is_saved:
                self._on_best(self._start.candidate)
            return self._start.candidate
        self._on_best(latest := self._latest())
        return latest

    def _latest(self) -> Candidate:
        c = self._counters
        return self._as_set(Candidate(self._policy(), c.env_steps, c.seconds))

    def _as_set(self, candidate: Candidate) -> Candidate:
        """In the way to act that `eval_actions` names. `auto` starts from greedy."""
        samples = self._settings.eval_actions == "sample"
        return candidate._replace(samples=samples, epsilon=self._epsilons[0] * samples)

    def _has_new_weights(self) -> bool:
        return self._policy().version != self._counters.evaluated_version

    def _affordable(self, rounds: int) -> int:
        """Episodes, if so many rounds of them share what is left."""
        most = self._budget.episodes_in(self._budget.for_evaluation / rounds)
        return int(min(self._counters.choosing_episodes or self._settings.eval_episodes, most))

    def _affordable_now(self) -> int:
        """Episodes, from the part of the budget's spare steps that training has earned so far."""
        s, c, budget = self._settings, self._counters, self._budget
        if not budget.is_limited:
            return s.eval_episodes
        spare = budget.for_evaluation - self._kept_back(chooses=True)
        done = min(1.0, c.env_steps / (s.training_steps or 1))
        funds = (spare + c.eval_steps) * done - c.eval_steps
        return int(
            min(c.choosing_episodes or s.eval_episodes, budget.episodes_in(funds / self._ways))
        )

    def _score_start(self, count: int) -> Procedure[None]:
        assert self._start is not None
        candidate, is_saved = self._start
        scored, episodes = yield from self._evaluate(candidate, count, count)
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
        if c.horizon and c.recent_lengths:  # episodes do end, after all
            c.horizon = 0
        if self.best is not None and self.best.horizon != c.horizon:
            self._start, self.best = Start(self.best, is_saved=True), None
        if self._start is not None:
            yield from self._score_start(count)
        scored, episodes = yield from self._evaluate(candidate, count, final)
        if reached := _reaches(episodes, target):
            second = yield from self._play(self._batch(scored, self._seeds(count), final))
            reached = len(second) == count and _reaches(second, target)
            scored = self._scored(scored, episodes := episodes + second)
        c.evaluated_at = c.env_steps
        if episodes:
            c.evaluated_version, self._start = candidate.snapshot.version, None
            self._observer.on_evaluation(scored, episodes)
            if self._beats_best(scored, episodes):
                self._keep(scored, episodes)
        c.reached_target |= reached

    def _evaluate(
        self, candidate: Candidate, count: int, final: int
    ) -> Procedure[tuple[Candidate, list[Episode]]]:
        """Under `auto`, it is played in each way on the same episodes."""
        c, seeds = self._counters, self._seeds(count)
        # All candidates play the same episodes, so that luck does not choose between them. Only a
        # run that waits for its target takes new ones, as hard ones could keep it waiting for good.
        if self._budget.is_limited or self._settings.target_return is None:
            seeds = [derive_seed(self._first_seed, Stream.EVALUATION, -2 - x) for x in range(count)]
        if self._budget.is_limited:
            c.choosing_episodes = c.choosing_episodes or count * (count >= _FEWEST_TO_CHOOSE_BY)
        candidate = self._as_set(candidate)
        if count:
            yield from self._find_horizon(candidate)
        episodes = yield from self._play(self._batch(candidate, seeds, final))
        if not episodes:
            return candidate, episodes
        greedy, candidate = episodes, self._scored(candidate, episodes)
        for epsilon in self._epsilons[: self._ways - 1]:
            sampling = candidate._replace(samples=True, epsilon=epsilon)
            sampled = yield from self._play(self._batch(sampling, seeds[: len(greedy)], final))
            if _is_clearly_better(episodes[: len(sampled)], sampled[: len(episodes)]):
                break  # more randomness would be worse still
            if _is_clearly_better(sampled, greedy[: len(sampled)]):
                sampling = self._scored(sampling, sampled)
                if not candidate.samples or sampling.sort_key > candidate.sort_key:
                    candidate, episodes = sampling, sampled
        return candidate, episodes

    def _find_horizon(self, candidate: Candidate) -> Procedure[None]:
        """Where no episode has been seen to end, one is tried before many are."""
        s, c, budget = self._settings, self._counters, self._budget
        known = budget.max_episode_steps or s.eval_max_steps or c.recent_lengths or c.eval_length
        if known or c.horizon or budget.is_limited or s.target_return is not None:
            return
        rows = s.env_layout.rows
        patience = max(_LEAST_PROBE, _PROBE * c.env_steps // rows)
        seeds = [derive_seed(s.seed, Stream.EVALUATION, -1)]
        (probe,) = yield Batch(
            _way(candidate), candidate.snapshot, seeds, patience, epsilon=candidate.epsilon
        )
        if probe.terminated or probe.length < patience:
            c.eval_length = probe.length
            return
        steps = min(c.env_steps, s.eval_interval) or s.eval_interval
        c.horizon = max(
            1, min(_LONGEST_HORIZON, int(2.5 * steps / rows / budget.plays(s.eval_episodes)))
        )
        self._observer.note(
            "no episode ends",
            f"none has in training, nor in {patience:,} steps of evaluation. So a score is of an "
            f"episode's first {c.horizon:,} steps. eval_max_steps sets that.",
        )

    def _score(self, candidate: Candidate, uses_up: bool) -> Procedure[Final]:
        budget, paired = self._budget, self._players > 1
        own: list[Episode] = []
        others: list[Episode] = []

        def missing() -> int:
            unused = budget.left - (1 - LEAST_USE) * budget.total if uses_up else 0
            more = math.ceil(unused / budget.play_cost / self._players) * budget.copies
            return max(self._settings.eval_episodes - len(own), more)

        while missing() > 0 and budget.for_evaluation >= (
            budget.step_cost if own else budget.play_cost
        ):
            funds, length = budget.for_evaluation, budget.play_cost
            most = max(budget.copies, budget.episodes_in(funds / self._players))
            seeds = self._seeds(int(min(missing(), most)))
            if paired and funds >= 2 * length:
                funds = max(funds / 2, funds - budget.plays(len(seeds)) * length)
            batch = self._batch(candidate, seeds)._replace(funds=funds, paired=paired)
            played = yield from self._play(batch)
            own += played
            if paired:
                same = Batch("baseline", None, seeds[: len(played)], batch.max_steps, paired=True)
                others += yield from self._play(same)
                del own[len(others) or len(own) :]
        return Final(own, others)

    def _batch(self, candidate: Candidate, seeds: Sequence[int], final: int = 0) -> Batch:
        """It leaves the steps for so many `final` episodes, however long they turn out to be."""
        budget, max_steps = self._budget, self._counters.horizon or self._settings.evaluation_cap
        batch = Batch(
            _way(candidate), candidate.snapshot, seeds, max_steps, epsilon=candidate.epsilon
        )
        if not (final and budget.is_limited):
            return batch
        plays = self._players * budget.plays(final)
        return batch._replace(keeps_back=lambda: plays * budget.play_cost)

    def _play(self, batch: Batch) -> Procedure[list[Episode]]:
        if not batch.seeds:
            return []
        episodes = yield batch
        if len(episodes) == len(batch.seeds) and batch.snapshot is not None:
            self._counters.eval_length = max(episode.length for episode in episodes)
        return episodes

    def _seeds(self, count: int) -> list[int]:
        """Of episodes that have not been played before."""
        numbers, self._played = range(self._played, self._played + count), self._played + count
        return [derive_seed(self._settings.seed, Stream.EVALUATION, number) for number in numbers]

    def _scored(self, candidate: Candidate, episodes: Sequence[Episode]) -> Candidate:
        score, crashed = fmean(returns_of(episodes)), crashes_of(episodes) / len(episodes)
        return candidate._replace(score=score, crashed=crashed, horizon=self._counters.horizon)

    def _beats_best(self, scored: Candidate, episodes: Sequence[Episode]) -> bool:
        best = self.best
        if (
            best
            and self._budget.is_limited
            and (both := min(len(episodes), len(self._best_episodes)))
        ):
            scored, best = (self._scored(best, x[:both]) for x in (episodes, self._best_episodes))
        return best is None or scored.sort_key >= best.sort_key

    def _keep(self, candidate: Candidate, episodes: Sequence[Episode] = ()) -> None:
        self.best, self._best_episodes = candidate, episodes
        self._on_best(candidate)


def _way(candidate: Candidate) -> str:
    return "sample" if candidate.samples else "greedy"


def _reaches(episodes: Sequence[Episode], target: float | None) -> bool:
    if target is None or not episodes or crashes_of(episodes):
        return False
    return fmean(returns_of(episodes)) >= target


def _is_clearly_better(one: Sequence[Episode], other: Sequence[Episode]) -> bool:
    """On the same episodes. Crashes come first, as in ranking."""
    if not one or crashes_of(one) > crashes_of(other):
        return False
    crashes = ([float(x.crash is not None) for x in side] for side in (other, one))
    gains = (
        intervals.paired_difference(*crashes),
        intervals.paired_difference(returns_of(one), returns_of(other)),
    )
    return any(gain.mean > gain.margin for gain in gains)
