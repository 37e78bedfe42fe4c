"""Estimates what a policy would score on the plant, and chooses the policy to save."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from exarl_lite import intervals, references
from exarl_lite.agents.model_based.algorithm import MODEL
from exarl_lite.agents.model_based.numpy_model import NumpyModel
from exarl_lite.agents.offline.excitation import as_figures
from exarl_lite.agents.offline.logs import Logs
from exarl_lite.agents.offline.simulation import Episodes, Played, Simulation, episodes_of
from exarl_lite.agents.teaching.recorded import Recorded, excess_of
from exarl_lite.config.settings import Settings
from exarl_lite.envs.info import printable
from exarl_lite.learning.statistics.limits import deviations_in
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy.deployed import DeployedNetwork
from exarl_lite.run.assembly import Learning
from exarl_lite.trajectory import Array
from exarl_lite.workflows.coordination.candidates import beyond_limits

# Allowances for the errors that all members share. The cost is the shortfall from the best reward.
_SHARE_OF_GAIN, _SHARE_OF_COST = 0.1, 0.25
_MORE_ENDS = 0.02  # a share of the episodes
_MOST_DISAGREEMENT = 1.75  # times that on the logged steps; docs/learning.md has the trials
# The values of `no_gain_reason`.
NO_EXCITATION, POOR_MODEL, UNCLEAR = "no_excitation", "poor_model", "unclear"
MORE_ENDS, MORE_VIOLATIONS = "more_terminations", "more_violations"
MEMBERS_DISAGREE = "members_disagree"


class Verdict(NamedTuple):
    policy: Snapshot
    imitates: bool  # it is the copy of the logged controller
    figures: dict[str, Any]  # for `summary.json`
    log: Played
    played: Played  # by that policy


def unfinished_figures(s: Settings, logs: Logs) -> dict[str, Any]:
    """What is known before training has ended."""
    episodes = episodes_of(logs.recorded, s.n_steps)
    return {
        **dict.fromkeys(("estimated_return", "estimated_return_spread")),
        **dict.fromkeys(("estimated_gain", "estimated_gain_spread", "no_gain_reason")),
        "estimated_violations": {},
        "log_return": episodes.mean_return,
        "log_violations": {},
        "log_steps": len(logs.recorded.action),
        "log_episode_length": episodes.length,
        "log_excitation": as_figures(logs.excitation),
    }


def judge(s: Settings, learning: Learning, logs: Logs) -> Verdict:
    """The copy of the controller has no dither, so it stands for the loop as it usually runs."""
    learner, episodes = learning.learner, episodes_of(logs.recorded, s.n_steps)
    simulation, copy = _simulation(s, learning, logs.recorded, episodes), learner.imitation()
    assert copy is not None

    def play(snapshot: Snapshot) -> Played:
        (network := NumpyNetwork(learning.blueprint, {})).load(snapshot)
        return simulation.play(DeployedNetwork(network))

    log, copied = simulation.play(None), play(copy)
    figures = unfinished_figures(s, logs) | {"log_violations": _violations(s, log)}
    if not all(x.is_enough for x in logs.excitation):
        reason: str | None = NO_EXCITATION
    elif any(map(simulation.misses_effect_of, logs.excitation)):
        reason = POOR_MODEL
    else:
        best = episodes.length * float(logs.recorded.reward.max())
        comparison = Comparison(s, play(learner.policy()), copied, log, best)
        if (reason := comparison.objection()) != MEMBERS_DISAGREE:
            figures["estimated_gain"] = comparison.gain
            figures["estimated_gain_spread"] = comparison.spread
        if reason is None:
            trained, bias = comparison.trained, (log.returns - episodes.returns).mean()
            spread = math.hypot(comparison.spread_of_return(), bias)
            figures |= _estimates(float(trained.returns.mean()), spread, _violations(s, trained))
            return Verdict(learner.policy(), False, figures, log, trained)
    # The model cannot be relied on for other actions, so it only shows how well the copy repeats.
    off = float(np.median((copied.returns - log.returns).mean(axis=1)))
    spread = math.hypot(_of_episodes(log.returns), off)
    figures |= _estimates(episodes.mean_return, spread, _violations(s, log))
    return Verdict(copy, True, figures | {"no_gain_reason": reason}, log, copied)


class Comparison:
    """Of the trained policy with the copy and the log. No episode can return more than `best`."""

    def __init__(
        self, s: Settings, trained: Played, copied: Played, log: Played, best: float
    ) -> None:
        self.trained, self._copied, self._log = trained, copied, log
        self._settings, self._best = s, best
        # The copy acts much as the log does. If the members differ even on that, none is reliable.
        self._doubt = _of_members(copied.returns)
        gains = trained.returns - max(copied.returns, log.returns, key=np.mean)
        self.gain = float(gains.mean())
        self.spread = math.hypot(_spread(gains), self._doubt, _SHARE_OF_GAIN * self.gain)

    def objection(self) -> str | None:
        """None if the policy has a clear gain, or clearly keeps the limits better."""
        others = self._copied, self._log
        most_ends = _MORE_ENDS + min(x.ended.mean() for x in others)
        if self.trained.ended.mean() > most_ends:
            return MORE_ENDS  # an early end saves the cost of all later steps
        # Shutting the plant down is no way to keep a limit.
        safest = min((x for x in others if x.ended.mean() <= most_ends), key=self._beyond_limits)
        if self._beyond_limits(self.trained) > self._beyond_limits(safest):
            return MORE_VIOLATIONS
        fewer = (safest.broken - self.trained.broken).sum(axis=-1)
        is_safer = self._beyond_limits(safest) > 0 and fewer.mean() > _spread(fewer)
        is_safer &= self._doubt < self._best - safest.returns.mean()
        if not (is_safer or self.gain > self.spread):
            return UNCLEAR
        # The policy has learned to do well with every member, so their returns may agree even so.
        is_sure = self.trained.disagreement <= _MOST_DISAGREEMENT * self._log.disagreement
        return None if is_sure else MEMBERS_DISAGREE

    def spread_of_return(self) -> float:
        cost = self._best - self.trained.returns.mean()
        shared = _SHARE_OF_GAIN * self.gain, _SHARE_OF_COST * cost
        return math.hypot(_spread(self.trained.returns), self._doubt, *shared)

    def _beyond_limits(self, played: Played) -> float:
        return beyond_limits(_violations(self._settings, played), self._settings.limit_share)


def _estimates(value: float, spread: float, violations: dict[str, float]) -> dict[str, Any]:
    figures = {"estimated_return": value, "estimated_return_spread": spread}
    return figures | {"estimated_violations": violations}


def _simulation(
    s: Settings, learning: Learning, recorded: Recorded, episodes: Episodes
) -> Simulation:
    stored, spec = learning.learner.get_state(), learning.blueprint.spec
    return Simulation(
        NumpyModel(learning.other_blueprints[MODEL], spec, stored),
        recorded,
        episodes,
        list(excess_of(recorded, s.bounds, spec.env).values()),
        deviations_in(stored, s.bounds),
        references.load(s.reward_function, "reward_function") if s.reward_function else None,
    )


def _spread(values: Array) -> float:
    """Of the mean of (members, episodes)."""
    return math.hypot(_of_members(values), _of_episodes(values))


def _of_members(values: Array) -> float:
    """The plant may be like any one member, so their differences do not average out."""
    count = len(values)
    return float(intervals.margin(values.mean(axis=1).std(ddof=1), count) * count**0.5)


def _of_episodes(values: Array) -> float:
    """A single episode says nothing of the others, so its whole size is in doubt."""
    mean, margin = intervals.estimate(values.mean(axis=0).tolist())
    return margin if math.isfinite(margin) else abs(mean)


def _violations(s: Settings, played: Played) -> dict[str, float]:
    shares = played.broken.mean(axis=(0, 1))
    return {
        printable(name): float(shares[np.array([x.name == name for x in s.bounds])].sum())
        for name in sorted(s.limits)
    }
