"""One batch of evaluation episodes. The leader's actors play it in chunks of granted steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from exarl_lite.envs.batched import Episode
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.messages import Assignment, Evaluate, Evaluation


class Batch(NamedTuple):
    mode: str  # "greedy", "sample", "baseline" or "baseline trial"
    snapshot: Snapshot | None
    seeds: Sequence[int]
    max_steps: int
    step_limit: float = math.inf  # simulator steps
    paired: bool = False  # the policy and the baseline play the same episodes
    reserve: Callable[[], float] | None = None  # the steps that it must leave unspent
    epsilon: float = 0.0  # of a Q-learner that samples


class RunningBatch:
    """In lockstep, chunks go out in rounds, so timing never decides who gets the last steps."""

    def __init__(self, batch: Batch, budget: Budget, *, lockstep: bool) -> None:
        self._batch, self._budget, self._lockstep = batch, budget, lockstep
        self.mode = batch.mode
        self._steps_left = min(batch.step_limit, budget.for_chunks)
        self._unassigned = list(batch.seeds)
        self._assigned: dict[int, list[int]] = {}  # by actor: the seeds that it has not finished
        self._taken: dict[int, int] = {}  # by actor: the steps of its assignment so far
        self._ended: dict[int, Episode] = {}  # by seed

    @property
    def is_over(self) -> bool:
        is_spent = self._available < self._budget.step_cost
        return not self._budget.chunks and (is_spent or not (self._assigned or self._may_start()))

    def episodes(self) -> list[Episode]:
        """Stops at the first unfinished episode, as the later ones would favour short episodes."""
        ended = itertools.takewhile(self._ended.__contains__, self._batch.seeds)
        return [self._ended[seed] for seed in ended]

    def orders(self, idle: Sequence[int], alive: Collection[int]) -> dict[int, Evaluate]:
        for actor in self._assigned.keys() - set(alive):
            self._unassigned += self._assigned.pop(actor)
            self._taken.pop(actor, None)
            if actor in self._budget.chunks:
                self._budget.settle(actor, None, evaluating=True)
        if self._lockstep and self._budget.chunks:
            return {}
        orders = {}
        for actor in idle:
            limit = int(min(self._budget.rollout_steps, self._available))
            if self._budget.is_limited:  # so that one actor holds no steps that others need
                limit = min(limit, self._budget.longest_episode_cost)
            if limit >= self._budget.step_cost and (actor in self._assigned or self._may_start()):
                assignment = None if actor in self._assigned else self._assign(actor, len(alive))
                orders[actor], self._budget.chunks[actor] = Evaluate(assignment, limit), limit
                self._steps_left -= limit
        return orders

    @property
    def _available(self) -> float:
        kept = self._batch.reserve() if self._batch.reserve else 0
        return min(self._steps_left, self._budget.for_chunks - kept)

    def _may_start(self) -> bool:
        """Under a budget, an episode starts only if the steps are likely to last until its end."""
        if not (self._unassigned and self._budget.is_limited):
            return bool(self._unassigned)
        available = self._available + sum(self._budget.chunks.values()) + sum(self._taken.values())
        if not self._assigned:
            return available >= (self._budget.episode_cost if self._batch.reserve else 1)
        return available >= (len(self._assigned) + 1) * self._budget.longest_episode_cost

    def _assign(self, actor: int, actors: int) -> Assignment:
        batch, is_limited = self._batch, self._budget.is_limited
        resets = 1 if is_limited else math.ceil(self._budget.resets(len(batch.seeds)) / actors)
        count = resets * self._budget.copies
        self._assigned[actor], self._unassigned = self._unassigned[:count], self._unassigned[count:]
        seeds, one_at_a_time = tuple(self._assigned[actor]), batch.paired or is_limited
        given = batch.mode, batch.snapshot, seeds, batch.max_steps, one_at_a_time, batch.epsilon
        return Assignment(*given, self._budget.chunks_are_learned)

    def take(self, actor: int, report: Evaluation) -> None:
        self._steps_left += self._budget.chunks[actor] - report.spent
        self._budget.settle(actor, report.spent, evaluating=True)
        self._taken[actor] = self._taken.get(actor, 0) + report.spent
        self._ended.update(report.episodes)
        self._assigned[actor] = [seed for seed in self._assigned[actor] if seed not in self._ended]
        if self._budget.is_limited and self._batch.snapshot is not None:
            self._budget.note_evaluation(self._taken[actor] + bool(self._assigned[actor]))
        if not self._assigned[actor]:
            del self._assigned[actor], self._taken[actor]
