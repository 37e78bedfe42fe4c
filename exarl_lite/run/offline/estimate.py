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
        **dict.fromkeys(("estimated_gain", "estimated_gain_spread")),
        "estimated_violations": {},
        "log_return": episodes.mean_return,
        "log_violations": {},
        "log_steps": len(logs.recorded.action),
        "log_episode_length": episodes.length,
        "log_excitation": as_figures(logs.excitation),
    }


def judge(s: Settings, learning: Learning, logs: Logs) -> Verdict:
    """The trained policy is chosen if it keeps the limits better, or has a clear gain.

    The copy of the controller has no dither, so it stands for the loop as it usually runs.
    """
    learner, episodes = learning.learner, episodes_of(logs.recorded, s.n_steps)
    simulation, copy = _simulation(s, learning, logs.recorded, episodes), learner.imitation()
    assert copy is not None

    def play(snapshot: Snapshot) -> Played:
        (network := NumpyNetwork(learning.blueprint, {})).load(snapshot)
        return simulation.play(DeployedNetwork(network))

    log, copied = simulation.play(None), play(copy)
    figures = unfinished_figures(s, logs) | {"log_violations": _violations(s, log)}
    if all(x.is_enough for x in logs.excitation):
        trained = play(learner.policy())
        # The copy acts much as the log does. If the members differ even on that, none is reliable.
        doubt = _of_members(copied.returns)
        gains = trained.returns - max(copied.returns, log.returns, key=np.mean)
        gain = float(gains.mean())
        spread = math.hypot(_spread(gains), doubt, _SHARE_OF_GAIN * gain)
        figures |= {"estimated_gain": gain, "estimated_gain_spread": spread}
        own, *others = (
            beyond_limits(_violations(s, x), s.limit_share) for x in (trained, copied, log)
        )
        best = episodes.length * float(logs.recorded.reward.max())
        is_safer = own < min(others) and doubt < best - episodes.mean_return
        if is_safer or (gain > spread and own <= min(others)):
            estimate = float(trained.returns.mean())
            cost = best - estimate
            bias = (log.returns - episodes.returns).mean()
            shared = math.hypot(_SHARE_OF_GAIN * gain, _SHARE_OF_COST * cost, bias)
            spread = math.hypot(_spread(trained.returns), doubt, shared)
            figures |= _estimates(estimate, spread, _violations(s, trained))
            return Verdict(learner.policy(), False, figures, log, trained)
    # The model cannot be relied on for other actions, so it only shows how well the copy repeats.
    off = float(np.median((copied.returns - log.returns).mean(axis=1)))
    spread = math.hypot(_of_episodes(log.returns), off)
    figures |= _estimates(episodes.mean_return, spread, _violations(s, log))
    return Verdict(copy, True, figures, log, copied)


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
