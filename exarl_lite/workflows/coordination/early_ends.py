"""Whether an env pays the agent for ending an episode early, as by tripping a plant.

If rewards are costs, an early end saves the cost of all later steps. That is meant in a race to a
goal, so an end that is rewarded raises no warning.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from exarl_lite.envs.batched import Episode
from exarl_lite.trajectory import Array

_FEWEST_EPISODES, _MOST_KEPT = 20, 400
_MOST_END_EARLY, _MUCH_SHORTER = 0.8, 0.75
_SHARE_OF_HORIZON = 0.25  # an episode below this is short from the start
_MOST_GAINS = 0.1  # as a share of the costs
_ALIKE = 0.1  # costs that differ by less than this share are the same
_LOWEST_GAMMA = 0.5  # no lower gamma is proposed


class StepCosts(NamedTuple):
    """A cost is a negated reward."""

    usual: float  # the mean cost of a step that does not end its episode
    high: float  # the highest such cost
    end: float  # the mean cost of a step that terminates an episode early


def from_rewards(played: Sequence[tuple[Sequence[float], bool]], gamma: float) -> str | None:
    """A warning or None. `played` has each episode's rewards, and whether it terminated.

    An end counts as a goal if the steps before it cost less than others, or if all steps cost the
    same.
    """
    episodes = [Episode(sum(rewards), len(rewards), ended) for rewards, ended in played]
    early = [x for (x, _), is_early in zip(played, _end_early(episodes), strict=True) if is_early]
    steps = -np.array([x for rewards, ended in played for x in rewards[: len(rewards) - ended]])
    if not early or -steps[steps < 0].sum() >= _MOST_GAINS * steps[steps > 0].sum():
        return None
    costs = StepCosts(float(steps.mean()), float(steps.max()), -fmean(x[-1] for x in early))
    approach = -fmean(min(x[-2:]) for x in early)  # many envs give 0 for the step that fails
    has_penalty = costs.end > (1 + _ALIKE) * costs.usual
    is_goal = costs.end < 0 or approach < (1 - _ALIKE) * costs.usual
    if is_goal or not (has_penalty or steps.std() > _ALIKE * costs.usual):
        return None
    return _warning(costs, gamma, _horizon(episodes, gamma))


def from_log(reward: Array, terminated: Array, ended: Array, gamma: float) -> str | None:
    """The same for a log, whose arrays have a row for each step."""
    if not terminated.any():
        return None
    episodes = np.split(reward, np.flatnonzero(ended[:-1]) + 1)
    pairs = zip(episodes, terminated[ended].tolist(), strict=True)
    return from_rewards([(rewards.tolist(), ends) for rewards, ends in pairs], gamma)


def from_training(episodes: Sequence[Episode], gamma: float) -> str | None:
    """A warning, if the latest of a run's episodes end early. The oldest come first."""
    count = max(_FEWEST_EPISODES // 2, len(episodes) // 10)
    latest = episodes[-count:]
    if max(episode.episode_return for episode in latest) > 0:
        return None
    if fmean(_end_early(episodes)[-count:]) < _MOST_END_EARLY:
        return None
    costs, error = _fitted(episodes)
    if costs.usual <= 0 or costs.end + error < -costs.usual:
        return None
    before, now = (fmean(x.length for x in part) for part in (episodes[:count], latest))
    horizon = _horizon(episodes, gamma)
    has_penalty = costs.end - error > (1 + _ALIKE) * costs.usual  # so the end is no goal
    shows = now < _MUCH_SHORTER * before or (has_penalty and now < _SHARE_OF_HORIZON * horizon)
    if not (shows and (warning := _warning(costs, gamma, horizon))):
        return None
    return f"The last episodes were terminated after {now:.3g} steps on average. {warning}"


class EarlyEndDetector:
    """Gives `from_training` a sample of a run's episodes, less often as the run goes on."""

    def __init__(self, gamma: float) -> None:
        self._gamma, self._seen = gamma, 0
        self._kept: list[Episode] = []
        self._next_check: float = _FEWEST_EPISODES

    def add(self, episode: Episode) -> str | None:
        """Returns the warning at most once."""
        if not episode.length:  # a crash in its first step
            return None
        self._seen += 1
        if len(self._kept) == _MOST_KEPT:
            del self._kept[1::2]
        self._kept.append(episode)
        if self._seen < self._next_check:
            return None
        warning = from_training(self._kept, self._gamma)
        self._next_check = math.inf if warning else self._seen + max(5, self._seen // 10)
        return warning


def _own_end(episodes: Sequence[Episode]) -> float:
    """The step at which the task itself ends, if many episodes are terminated at their longest."""
    longest = max((episode.length for episode in episodes), default=0)
    count = sum(episode.terminated and episode.length == longest for episode in episodes)
    return longest if count >= max(2, len(episodes) / 10) or count == len(episodes) else math.inf


def _end_early(episodes: Sequence[Episode]) -> list[bool]:
    own_end = _own_end(episodes)
    return [episode.terminated and episode.length < own_end for episode in episodes]


def _horizon(episodes: Sequence[Episode], gamma: float) -> float:
    """The discounted number of steps if the episode goes on, even past a truncation."""
    if gamma == 1:
        return max(episode.length for episode in episodes)
    return (1 - gamma ** _own_end(episodes)) / (1 - gamma)


def _fitted(episodes: Sequence[Episode]) -> tuple[StepCosts, float]:
    """Least squares of each episode's cost on its counts of steps and of early ends.

    Also gives two standard errors of the cost of an end.
    """
    ends = np.array(_end_early(episodes), float)
    steps = np.array([episode.length for episode in episodes]) - ends
    totals = -np.array([episode.episode_return for episode in episodes])
    weights = 1 / np.sqrt(steps + ends)  # as the variance of a sum grows with its terms
    inverse = np.linalg.pinv(np.stack([steps, ends], 1) * weights[:, None])  # (2, episodes)
    usual, end = inverse @ (totals * weights)
    scatter = np.std((totals - usual * steps - end * ends) * weights)
    error = 2 * scatter * np.linalg.norm(inverse[1])
    high = np.max((totals - end * ends)[steps > 0] / steps[steps > 0], initial=usual)
    return StepCosts(float(usual), float(high), float(end)), float(error)


def _warning(costs: StepCosts, gamma: float, horizon: float) -> str | None:
    if costs.end >= 0.999 * costs.usual * horizon:  # which allows for rounding
        return None
    end = costs.end if costs.end > _ALIKE * costs.usual else 0
    fix = f"give that step a reward of {-_rounded_up(costs.high * horizon):g} or less"
    if end and (lower := 1 - _rounded_up(costs.high / end)) >= _LOWEST_GAMMA:
        fix = f"set gamma to {lower:g} or less, or {fix}"
    return (
        f"An early termination costs about {end:.3g}, but going on costs about "
        f"{costs.usual * horizon:.3g}: {costs.usual:.3g} a step, at a gamma of {gamma:g}. So the "
        "agent gains by ending its episodes early. If that is a failure, such as a trip of the "
        f"plant, {fix}. If it is the goal, nothing is wrong."
    )


def _rounded_up(value: float) -> float:
    """Keeps two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(round(value / unit, 3)) * unit
