"""The versions of a policy that a run chooses among, and how their episodes are compared."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from exarl_lite import intervals
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.control.measures import VIOLATIONS, means_of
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


def violations_of(episodes: Sequence[Episode]) -> dict[str, float]:
    """By limit: the share of all their steps that broke it."""
    return means_of((x.measures for x in episodes), VIOLATIONS)


def beyond_limits(violations: Mapping[str, float], limit_share: float) -> float:
    """By how much the limits are broken more often than is allowed."""
    return sum(max(0.0, share - limit_share) for share in violations.values())


def _beyond(episodes: Sequence[Episode], limit_share: float) -> float:
    return beyond_limits(violations_of(episodes), limit_share)


def shutdowns(sides: Sequence[Sequence[tuple[float, bool]]]) -> list[float]:
    """By side, the share of its episodes that ended early where another went on to score more.

    The sides have played the same episodes. Each is its return, and whether it ended early.
    """
    plays = zip(*sides, strict=True)
    best = [max((x for x, ended in play if not ended), default=-math.inf) for play in plays]
    return [
        sum(ended and x < most for (x, ended), most in zip(side, best, strict=True))
        / max(len(side), 1)
        for side in sides
    ]


def shutdowns_of(*sides: Sequence[Episode]) -> list[float]:
    return shutdowns(
        [[(x.episode_return, x.terminated or x.crash is not None) for x in side] for side in sides]
    )


def faults_at_limits(beyond: Sequence[float], shut_down: Sequence[float]) -> list[float]:
    """By side; lower is better. Shutting the plant down is no way to keep a limit.

    If all sides keep the limits, their returns alone are left to judge their shutdowns.
    """
    return [x + y * any(beyond) for x, y in zip(beyond, shut_down, strict=True)]


def _faults(sides: Sequence[Sequence[Episode]], limit_share: float) -> list[float]:
    return faults_at_limits([_beyond(x, limit_share) for x in sides], shutdowns_of(*sides))


def merits_of(
    sides: Sequence[Sequence[Episode]], limit_share: float
) -> list[tuple[float, float, float]]:
    """By side; higher is better. Crashes count first, then broken limits, and then the return."""
    return [
        (-crashes_of(x), -faults, fmean(returns_of(x)))
        for x, faults in zip(sides, _faults(sides, limit_share), strict=True)
    ]


def is_as_good(one: Sequence[Episode], other: Sequence[Episode], limit_share: float) -> bool:
    """Compares the episodes that both have played."""
    own, others = merits_of((one[: len(other)], other[: len(one)]), limit_share)
    return own >= others


def is_clearly_better(one: Sequence[Episode], other: Sequence[Episode], limit_share: float) -> bool:
    """Whether `one` keeps the limits better, or crashes less or scores more by the 95% interval."""
    one, other = one[: len(other)], other[: len(one)]
    if not one or crashes_of(one) > crashes_of(other):
        return False
    own, others = _faults((one, other), limit_share)
    if own != others:
        return own < others
    crashes = ([float(x.crash is not None) for x in side] for side in (other, one))
    gains = (
        intervals.paired_difference(*crashes),
        intervals.paired_difference(returns_of(one), returns_of(other)),
    )
    return any(gain.mean > gain.margin for gain in gains)


def reaches(episodes: Sequence[Episode], target: float, limit_share: float) -> bool:
    is_sound = bool(episodes) and not (crashes_of(episodes) or _beyond(episodes, limit_share))
    return is_sound and fmean(returns_of(episodes)) >= target


def may_reach(episodes: Sequence[Episode], target: float) -> bool:
    """Whether the target is within the 95% interval of their mean."""
    if not episodes or crashes_of(episodes):
        return False
    mean, margin = intervals.estimate(returns_of(episodes))
    return math.isfinite(margin) and mean + margin >= target
