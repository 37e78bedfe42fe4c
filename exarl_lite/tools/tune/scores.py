"""The scores of a search's runs, which are compared only on episodes that all of them played."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from exarl_lite.workflows.coordination.candidates import faults_at_limits, shutdowns

# An episode's return, whether it crashed, and (but in an older search) whether it was terminated.
Played = Sequence[float]


class Score(NamedTuple):
    """Runs with one seed play the same episodes in the same order, but not equally many."""

    mean: float
    crashed: float  # the share of its episodes
    episodes: Sequence[Played] = ()
    beyond_limits: float = 0.0  # the share of steps that broke a limit, less `limit_share`
    shut_down: float = 0.0  # what shutdowns add to that; known only beside other runs
    terminated: float = 0.0  # the share of its episodes; kept only where they themselves are not

    @property
    def sort_key(self) -> tuple[float, float, float]:
        return -self.crashed, -self.beyond_limits - self.shut_down, self.mean


def score_of(episodes: Sequence[Played], beyond_limits: float = 0.0) -> Score:
    mean, crashed = fmean(x[0] for x in episodes), fmean(x[1] for x in episodes)
    return Score(mean, crashed, episodes, beyond_limits)


def mean_of(runs: Sequence[Score]) -> Score:
    """Each run counts alike, however many episodes it has."""
    limits = fmean(x.beyond_limits for x in runs), fmean(x.shut_down for x in runs)
    return Score(fmean(x.mean for x in runs), fmean(x.crashed for x in runs), (), *limits)


def on_same_episodes(sides: Sequence[Sequence[Score]]) -> list[list[Score]]:
    """Cuts each side's runs, one per seed, to the seeds and episodes that all sides share.

    A score without its episodes stays as it is.
    """
    cut: list[list[Score]] = [[] for _ in sides]
    for runs in zip(*sides, strict=False):
        count = min((len(run.episodes) for run in runs if run.episodes), default=0)
        shared = [score_of(x.episodes[:count], x.beyond_limits) for x in runs if x.episodes]
        shut_down = shutdowns([[(x[0], any(x[1:])) for x in run.episodes] for run in shared])
        scored = iter(_with_shutdowns(shared, shut_down))
        for side, run in zip(cut, runs, strict=True):
            side.append(next(scored) if run.episodes else run)
    return cut


def beside_each_other(one: Score, other: Score) -> list[Score]:
    """For two evaluations on the same episodes, of which only the means are known.

    Where the one with the lower return is terminated more often, those ends count as shutdowns.
    """
    pairs = (one, other), (other, one)
    shut_down = [max(0.0, x.terminated - y.terminated) * (x.mean < y.mean) for x, y in pairs]
    return _with_shutdowns((one, other), shut_down)


def _with_shutdowns(runs: Sequence[Score], shut_down: Sequence[float]) -> list[Score]:
    faults = faults_at_limits([run.beyond_limits for run in runs], shut_down)
    return [x._replace(shut_down=y - x.beyond_limits) for x, y in zip(runs, faults, strict=True)]
