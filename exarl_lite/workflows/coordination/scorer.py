"""Which episodes a policy plays: those that choose among policies, and the final ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from exarl_lite.agents.teaching import clipping
from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.coordination import candidates
from exarl_lite.workflows.coordination.budget import LEAST_USE, Budget
from exarl_lite.workflows.coordination.candidates import (
    Candidate,
    FinalEpisodes,
    Procedure,
    UnfinishedScoring,
)
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.evaluation import Batch
from exarl_lite.workflows.coordination.horizon import Horizon
from exarl_lite.workflows.stepping import crashes_of, returns_of

FEWEST_TO_CHOOSE_BY = 3  # episodes
_FIRST_FINAL = 2**30  # numbers from here up give the seeds of the final episodes


class Scorer:
    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        horizon: Horizon,
        first_seed: int,  # the run's first seed; `settings.seed` changes with each resume
        epsilons: Sequence[float],  # with which a Q-learner may sample, in rising order
    ) -> None:
        self._settings, self._counters, self._budget = settings, counters, budget
        self._horizon, self._first_seed, self._epsilons = horizon, first_seed, epsilons or (0.0,)
        self.final_policies = 1 + (settings.baseline is not None)
        self.action_modes = 1 + (settings.eval_actions == "auto") * len(self._epsilons)
        self._next_fresh = self._next_final = 0
        self._policy: list[Episode] = []
        self._baseline: list[Episode] = []
        self._running: list[Episode] | None = None  # which of the two is being played
        self._numbers: list[int] = []  # of the policy's final episodes, finished or not

    def with_action_mode(self, candidate: Candidate) -> Candidate:
        """Applies `eval_actions`. Under `auto`, the candidate is greedy at first."""
        samples = self._settings.eval_actions == "sample"
        return candidate._replace(samples=samples, epsilon=self._epsilons[0] * samples)

    def try_baseline(self) -> Procedure[None]:
        """Plays the baseline briefly, so that the actor can refuse one in the wrong units."""
        budget = self._budget
        steps = min(clipping.FIRST_STEPS, budget.for_evaluation / 3 / budget.step_cost)
        if steps >= clipping.FEWEST_STEPS:
            cap = min(int(steps), self._settings.evaluation_cap)
            yield Batch("baseline trial", None, self._seeds([-1]), cap)

    def confirm(
        self, candidate: Candidate, episodes: list[Episode], target: float, final: int
    ) -> Procedure[tuple[list[Episode], bool]]:
        """Returns the fresh episodes that it played, and whether two batches reached the target.

        The choosing `episodes` count as one batch. If they narrowly miss, two fresh batches decide,
        because one hard episode could otherwise keep the run going for ever.
        """
        more, share = list[Episode](), self._settings.limit_share
        if candidates.reaches(episodes, target, share):
            batches = 1
        elif candidates.may_reach(episodes, target) and not self._budget.is_limited:
            batches = 2
        else:
            return more, False
        for _ in range(batches):
            numbers = range(self._next_fresh, self._next_fresh + len(episodes))
            seeds = [derive_seed(self._settings.seed, Stream.EVALUATION, x) for x in numbers]
            self._next_fresh += len(seeds)
            more += (fresh := (yield from self._play(self._batch(candidate, seeds, final))))
            if len(fresh) < len(seeds) or not candidates.reaches(fresh, target, share):
                return more, False
        return more, True

    def evaluate(
        self, candidate: Candidate, count: int, final: int
    ) -> Procedure[tuple[Candidate, list[Episode]]]:
        """Plays the choosing episodes. Under `auto` it also picks the better action mode."""
        c, share = self._counters, self._settings.limit_share
        seeds = self._choosing_seeds(count)
        if self._budget.is_limited:
            c.choosing_episodes = c.choosing_episodes or count * (count >= FEWEST_TO_CHOOSE_BY)
        candidate = self.with_action_mode(candidate)
        if count:
            yield from self._horizon.probe(candidate)
        episodes = greedy = yield from self._play(self._batch(candidate, seeds, final))
        if not episodes:
            return candidate, episodes
        for epsilon in self._epsilons[: self.action_modes - 1]:
            sampling = candidate._replace(samples=True, epsilon=epsilon)
            sampled = yield from self._play(self._batch(sampling, seeds[: len(greedy)], final))
            if candidates.is_clearly_better(episodes, sampled, share):
                break  # more randomness would be worse still
            if candidates.is_clearly_better(sampled, greedy, share) and not (
                candidate.samples and candidates.is_as_good(episodes, sampled, share)
            ):
                candidate, episodes = sampling, sampled
        return self.scored(candidate, episodes), episodes

    def play_once(
        self, candidate: Candidate, reserve: Callable[[], float]
    ) -> Procedure[list[Episode]]:
        """Plays the first choosing episode, and leaves the `reserve` of steps unspent."""
        seeds = self._choosing_seeds(min(self._budget.copies, self._settings.eval_episodes))
        return (yield from self._play(candidate.batch(seeds, self._cap)._replace(reserve=reserve)))

    def score(self, candidate: Candidate, uses_up: bool) -> Procedure[None]:
        """Plays the final episodes with the policy and the baseline. `final` returns them."""
        budget, paired, policy = self._budget, self.final_policies > 1, self._policy
        yield from self._score_baseline()

        def missing() -> int:
            unused = budget.left - (1 - LEAST_USE) * budget.total if uses_up else 0
            more = math.ceil(unused / budget.episode_cost / self.final_policies) * budget.copies
            return max(self._settings.eval_episodes - len(policy), more)

        while missing() > 0 and budget.for_evaluation >= (
            budget.step_cost if policy else budget.episode_cost
        ):
            available, length = budget.for_evaluation, budget.episode_cost
            most = max(budget.copies, budget.episodes_in(available / self.final_policies))
            first = _FIRST_FINAL + self._next_final
            numbers = range(first, first + int(min(missing(), most)))
            self._numbers[len(policy) :], seeds = numbers, self._seeds(numbers)
            self._next_final += len(seeds)
            if paired and available >= 2 * length:
                available = max(available / 2, available - budget.resets(len(seeds)) * length)
            batch = self._batch(candidate, seeds)._replace(step_limit=available, paired=paired)
            self._running = policy
            policy += yield from self._play(batch)
            yield from self._score_baseline()
        self._running = None

    def _score_baseline(self) -> Procedure[None]:
        """The baseline catches up with the policy's final episodes."""
        policy, baseline = self._policy, self._baseline
        if self.final_policies > 1:
            seeds = self._seeds(self._numbers[len(baseline) : len(policy)])
            self._running = baseline
            batch = Batch("baseline", None, seeds, self._cap, paired=True)
            baseline += yield from self._play(batch)
            del policy[len(baseline) or len(policy) :]

    def _choosing_seeds(self, count: int) -> list[int]:
        return self._seeds(-2 - x for x in range(count))

    def _seeds(self, numbers: Iterable[int]) -> list[int]:
        return [derive_seed(self._first_seed, Stream.EVALUATION, x) for x in numbers]

    @property
    def _cap(self) -> int:
        return self._counters.horizon or self._settings.evaluation_cap

    def unfinished(self, version: int, under_way: Sequence[Episode]) -> UnfinishedScoring:
        policy, baseline, _ = self.final(under_way)
        numbers = self._numbers[: len(policy)]
        return UnfinishedScoring(version, self._counters.horizon, numbers, [*policy], [*baseline])

    def resume(self, earlier: UnfinishedScoring) -> None:
        _, self._counters.horizon, self._numbers, self._policy, self._baseline = earlier
        self._next_final = max(self._numbers) + 1 - _FIRST_FINAL

    def _batch(self, candidate: Candidate, seeds: Sequence[int], final: int = 0) -> Batch:
        """The batch leaves enough steps for this many `final` episodes."""
        budget = self._budget
        batch = candidate.batch(seeds, self._cap)
        if not (final and budget.is_limited):
            return batch
        resets = self.final_policies * budget.resets(final)
        return batch._replace(reserve=lambda: resets * budget.episode_cost)

    def _play(self, batch: Batch) -> Procedure[list[Episode]]:
        if not batch.seeds:
            return []
        episodes = yield batch
        if len(episodes) == len(batch.seeds) and batch.snapshot is not None:
            self._counters.eval_length = max(episode.length for episode in episodes)
        return episodes

    def scored(self, candidate: Candidate, episodes: Sequence[Episode]) -> Candidate:
        score, crashed = fmean(returns_of(episodes)), crashes_of(episodes) / len(episodes)
        return candidate._replace(score=score, crashed=crashed, horizon=self._counters.horizon)

    def final(self, under_way: Sequence[Episode] = ()) -> FinalEpisodes:
        """The final episodes so far. `under_way` has the finished ones of the running batch.

        The baseline has fewer episodes than the policy if scoring was cut short.
        """
        policy = [*self._policy, *(under_way if self._running is self._policy else ())]
        baseline = [*self._baseline, *(under_way if self._running is self._baseline else ())]
        horizon = self._counters.horizon
        is_cut_off = any(x.length >= horizon and not x.terminated for x in policy)
        return FinalEpisodes(policy, baseline, horizon * is_cut_off)
