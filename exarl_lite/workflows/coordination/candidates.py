"""The versions of a policy that a run chooses among, and how their episodes are compared."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from exarl_lite import intervals
from exarl_lite.envs.batched import Episode
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.coordination.evaluation import Batch
from exarl_lite.workflows.stepping import crashes_of, returns_of

T = TypeVar("T")
Procedure = Generator[Batch, list[Episode], T]  # yields a batch, and is sent its episodes


class Candidate(NamedTuple):
    """One fixed version of the policy."""

    snapshot: Snapshot
    env_steps: int
    seconds: float
    score: float | None = None
    crashed: float = 0.0  # the share of its episodes that crashed
    samples: bool = False  # whether its actions are sampled
    horizon: int = 0  # under which it was scored; see `Counters`
    epsilon: float = 0.0  # of a Q-learner that samples
    imitates: bool = False  # it has learned from the teacher alone, and not from rewards

    def batch(self, seeds: Sequence[int], max_steps: int) -> Batch:
        mode = "sample" if self.samples else "greedy"
        return Batch(mode, self.snapshot, seeds, max_steps, epsilon=self.epsilon)


class InitialPolicy(NamedTuple):
    """The policy that a run begins with. It is scored again, as the plant may have changed."""

    candidate: Candidate
    is_saved: bool  # True for a resumed run's own policy, False for a warm start


class FinalEpisodes(NamedTuple):
    """The episodes of the final score. They had no part in choosing the policy."""

    policy: Sequence[Episode] = ()
    baseline: Sequence[Episode] = ()  # with the same seeds
    horizon: int = 0  # at which they were cut off; see `Counters`


class UnfinishedScoring(NamedTuple):
    """The final episodes so far, from which a resumed run goes on if it has not trained since."""

    version: int  # of the policy
    horizon: int
    numbers: list[int]  # of the policy's episodes, from which their seeds follow
    policy: list[Episode]
    baseline: list[Episode]


def is_as_good(one: Sequence[Episode], other: Sequence[Episode]) -> bool:
    """Compares the episodes that both have played: by crashes first, and then by return."""
    both = min(len(one), len(other))
    own, others = ((-crashes_of(x[:both]), fmean(returns_of(x[:both]))) for x in (one, other))
    return own >= others


def is_clearly_better(one: Sequence[Episode], other: Sequence[Episode]) -> bool:
    """Whether `one` crashes less or scores more, by more than the 95% interval."""
    one, other = one[: len(other)], other[: len(one)]
    if not one or crashes_of(one) > crashes_of(other):
        return False
    crashes = ([float(x.crash is not None) for x in side] for side in (other, one))
    gains = (
        intervals.paired_difference(*crashes),
        intervals.paired_difference(returns_of(one), returns_of(other)),
    )
    return any(gain.mean > gain.margin for gain in gains)


def reaches(episodes: Sequence[Episode], target: float) -> bool:
    return bool(episodes) and not crashes_of(episodes) and fmean(returns_of(episodes)) >= target


def may_reach(episodes: Sequence[Episode], target: float) -> bool:
    """Whether the target is within the 95% interval of their mean."""
    if not episodes or crashes_of(episodes):
        return False
    mean, margin = intervals.estimate(returns_of(episodes))
    return math.isfinite(margin) and mean + margin >= target
