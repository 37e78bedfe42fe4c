"""The scores of a search's runs, which are compared only on episodes that all of them played."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple


class Score(NamedTuple):
    """Runs with one seed play the same episodes in the same order, but not equally many."""

    mean: float
    crashed: float  # the share of its episodes
    episodes: Sequence[tuple[float, bool]] = ()  # each one's return, and whether it crashed
    beyond_limits: float = 0.0  # the share of steps that broke a limit, less `limit_share`

    @property
    def sort_key(self) -> tuple[float, float, float]:
        return -self.crashed, -self.beyond_limits, self.mean


def score_of(episodes: Sequence[tuple[float, bool]], beyond_limits: float = 0.0) -> Score:
    mean, crashed = fmean(x for x, _ in episodes), fmean(x for _, x in episodes)
    return Score(mean, crashed, episodes, beyond_limits)


def mean_of(runs: Sequence[Score]) -> Score:
    """Each run counts alike, however many episodes it has."""
    beyond = fmean(x.beyond_limits for x in runs)
    return Score(fmean(x.mean for x in runs), fmean(x.crashed for x in runs), (), beyond)


def on_same_episodes(sides: Sequence[Sequence[Score]]) -> list[list[Score]]:
    """Cuts each side's runs, one per seed, to the seeds and episodes that all sides share.

    A score without its episodes stays as it is.
    """
    cut: list[list[Score]] = [[] for _ in sides]
    for runs in zip(*sides, strict=False):
        count = min((len(run.episodes) for run in runs if run.episodes), default=0)
        for side, run in zip(cut, runs, strict=True):
            side.append(score_of(run.episodes[:count], run.beyond_limits) if run.episodes else run)
    return cut
