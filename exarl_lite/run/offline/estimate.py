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

_SHARE_OF_CHANGE = 0.1  # of the difference from the log, for errors that all members share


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
    """The trained policy is chosen only if it is clearly better than the copy of the controller.

    The copy has no dither, so the gain over it is the gain over the loop as it usually runs.
    """
    learner, episodes = learning.learner, episodes_of(logs.recorded, s.n_steps)
    simulation, copy = _simulation(s, learning, logs.recorded, episodes), learner.imitation()
    assert copy is not None

    def play(snapshot: Snapshot) -> Played:
        (network := NumpyNetwork(learning.blueprint, {})).load(snapshot)
        return simulation.play(DeployedNetwork(network))

    log, copied = simulation.play(None), play(copy)
    figures = unfinished_figures(s, logs) | {"log_violations": _violations(s, log)}
    if not all(x.is_enough for x in logs.excitation):
        # The model cannot judge any other actions, so it only shows how well the copy repeats them.
        spread = math.hypot(_of_episodes(log.returns), (copied.returns - log.returns).mean())
        figures |= {"estimated_return": episodes.mean_return, "estimated_return_spread": spread}
        return Verdict(
            copy, True, figures | {"estimated_violations": _violations(s, log)}, log, copied
        )

    trained = play(learner.policy())
    gains = trained.returns - max(copied.returns, log.returns, key=np.mean)
    gain, spread = float(gains.mean()), _spread(gains, gains.mean())
    own, others = (beyond_limits(_violations(s, x), s.limit_share) for x in (trained, copied))
    is_poor_copy = copied.returns.mean() < min(log.returns.mean(), trained.returns.mean())
    is_better = (gain > spread or is_poor_copy) if own == others else own < others
    played = trained if is_better else copied
    change, bias = (played.returns - log.returns).mean(), (log.returns - episodes.returns).mean()
    figures |= {
        "estimated_return": float(played.returns.mean()),
        "estimated_return_spread": math.hypot(_spread(played.returns, change), bias),
        "estimated_gain": gain,
        "estimated_gain_spread": spread,
        "estimated_violations": _violations(s, played),
    }
    return Verdict(learner.policy() if is_better else copy, not is_better, figures, log, played)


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


def _spread(values: Array, change: float) -> float:
    """For (members, episodes). The plant may be like any member, so theirs does not average out."""
    of_members = intervals.margin(values.mean(axis=1).std(ddof=1), len(values)) * len(values) ** 0.5
    return math.hypot(of_members, _of_episodes(values), _SHARE_OF_CHANGE * change)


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
