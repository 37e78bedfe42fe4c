"""Which episodes a policy plays: those that choose among policies, and the final ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
_FIRST_FINAL = 2**30  # the number of the first final episode, among those of evaluation


class Scorer:
    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        horizon: Horizon,
        first_seed: int,  # the run's own; that of `settings` changes with each resume
        epsilons: Sequence[float],  # rising; those with which a Q-learner may sample
    ) -> None:
        self._settings, self._counters, self._budget = settings, counters, budget
        self._horizon, self._first_seed, self._epsilons = horizon, first_seed, epsilons or (0.0,)
        self.final_policies = 1 + (settings.baseline is not None)  # of the final episodes
        self.action_modes = 1 + (settings.eval_actions == "auto") * len(self._epsilons)  # to act
        self._played = self._final_played = 0
        # The final episodes: the policy's, the baseline's, and the list that is being added to.
        self._own: list[Episode] = []
        self._others: list[Episode] = []
        self._running: list[Episode] | None = None
        self._numbers: list[int] = []  # of the policy's, and of those that it is playing

    def with_action_mode(self, candidate: Candidate) -> Candidate:
        """In the way to act that `eval_actions` names. `auto` starts from greedy."""
        samples = self._settings.eval_actions == "sample"
        return candidate._replace(samples=samples, epsilon=self._epsilons[0] * samples)

    def try_baseline(self) -> Procedure[None]:
        """The actor refuses one in the wrong units, which only its own play can show."""
        budget = self._budget
        steps = min(clipping.FIRST_STEPS, budget.for_evaluation / 3 / budget.step_cost)
        if steps >= clipping.FEWEST_STEPS:
            seed = derive_seed(self._first_seed, Stream.EVALUATION, -1)
            cap = min(int(steps), self._settings.evaluation_cap)
            yield Batch("baseline trial", None, [seed], cap)

    def confirm(
        self, candidate: Candidate, episodes: list[Episode], target: float, final: int
    ) -> Procedure[tuple[list[Episode], bool]]:
        """A target must be reached on two batches. Returns the fresh episodes, and whether it was.

        The episodes that choose count as one batch. If they narrowly miss, two fresh ones decide,
        as hard episodes could otherwise keep the run going for good.
        """
        more: list[Episode] = []
        if candidates.reaches(episodes, target):
            batches = 1
        elif candidates.may_reach(episodes, target) and not self._budget.is_limited:
            batches = 2
        else:
            return more, False
        for _ in range(batches):
            numbers = range(self._played, self._played + len(episodes))
            seeds = [derive_seed(self._settings.seed, Stream.EVALUATION, x) for x in numbers]
            self._played += len(seeds)
            more += (fresh := (yield from self._play(self._batch(candidate, seeds, final))))
            if len(fresh) < len(seeds) or not candidates.reaches(fresh, target):
                return more, False
        return more, True

    def evaluate(
        self, candidate: Candidate, count: int, final: int
    ) -> Procedure[tuple[Candidate, list[Episode]]]:
        """On the episodes that choose. Under `auto`, it plays them in each way to act."""
        c = self._counters
        seeds = [derive_seed(self._first_seed, Stream.EVALUATION, -2 - x) for x in range(count)]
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
            if candidates.is_clearly_better(episodes, sampled):
                break  # more randomness would be worse still
            if candidates.is_clearly_better(sampled, greedy) and not (
                candidate.samples and candidates.is_as_good(episodes, sampled)
            ):
                candidate, episodes = sampling, sampled
        return self.scored(candidate, episodes), episodes

    def score(self, candidate: Candidate, uses_up: bool) -> Procedure[None]:
        """On the final episodes, beside the baseline. `final` then has them."""
        budget, paired, own = self._budget, self.final_policies > 1, self._own
        yield from self._score_baseline()

        def missing() -> int:
            unused = budget.left - (1 - LEAST_USE) * budget.total if uses_up else 0
            more = math.ceil(unused / budget.episode_cost / self.final_policies) * budget.copies
            return max(self._settings.eval_episodes - len(own), more)

        while missing() > 0 and budget.for_evaluation >= (
            budget.step_cost if own else budget.episode_cost
        ):
            available, length = budget.for_evaluation, budget.episode_cost
            most = max(budget.copies, budget.episodes_in(available / self.final_policies))
            first = _FIRST_FINAL + self._final_played
            numbers = range(first, first + int(min(missing(), most)))
            self._numbers[len(own) :], seeds = numbers, self._final_seeds(numbers)
            self._final_played += len(seeds)
            if paired and available >= 2 * length:
                available = max(available / 2, available - budget.resets(len(seeds)) * length)
            batch = self._batch(candidate, seeds)._replace(step_limit=available, paired=paired)
            self._running = own
            own += yield from self._play(batch)
            yield from self._score_baseline()
        self._running = None

    def _score_baseline(self) -> Procedure[None]:
        """On those of the policy's final episodes that it has not played."""
        own, others = self._own, self._others
        if self.final_policies > 1:
            seeds = self._final_seeds(self._numbers[len(others) : len(own)])
            self._running = others
            others += yield from self._play(Batch("baseline", None, seeds, self._cap, paired=True))
            del own[len(others) or len(own) :]

    def _final_seeds(self, numbers: Sequence[int]) -> list[int]:
        return [derive_seed(self._first_seed, Stream.EVALUATION, x) for x in numbers]

    @property
    def _cap(self) -> int:
        return self._counters.horizon or self._settings.evaluation_cap

    def unfinished(self, version: int, under_way: Sequence[Episode]) -> UnfinishedScoring:
        own, others, _ = self.final(under_way)
        numbers = self._numbers[: len(own)]
        return UnfinishedScoring(version, self._counters.horizon, numbers, [*own], [*others])

    def resume(self, earlier: UnfinishedScoring) -> None:
        _, self._counters.horizon, self._numbers, self._own, self._others = earlier
        self._final_played = max(self._numbers) + 1 - _FIRST_FINAL

    def _batch(self, candidate: Candidate, seeds: Sequence[int], final: int = 0) -> Batch:
        """It leaves the steps for so many `final` episodes, however long they turn out to be."""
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
        """The final episodes so far, with those that have ended in the batch that is `under_way`.

        The baseline's are the first of the policy's. They are fewer if scoring was cut short.
        """
        own = [*self._own, *(under_way if self._running is self._own else ())]
        others = [*self._others, *(under_way if self._running is self._others else ())]
        horizon = self._counters.horizon
        is_cut_off = any(x.length >= horizon and not x.terminated for x in own)
        return FinalEpisodes(own, others, horizon * is_cut_off)
