"""What stands in for the env of a run that has none."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from exarl_lite import paths
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.opening import adapt, batch_envs
from exarl_lite.errors import RunError, UsageError
from exarl_lite.logs.reading import is_log, read_logs
from exarl_lite.trajectory import Array


class NoSimulator(gymnasium.Env[Array, Array]):
    """It has the spaces and names of the logs, so the run is planned like any other."""

    def __init__(self, settings: Settings) -> None:
        self._first, actions = _first_row(settings)
        if len(bounds := settings.action_bounds or ()) not in (1, actions):
            raise UsageError(
                f"action_bounds has {len(bounds)} pairs, but the logs have {actions} actions. Give "
                "one [low, high] for each action, or one for all."
            )
        low, high = np.broadcast_to(np.array(bounds, float), (actions, 2)).T.copy()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._first.shape)
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        return self._first, {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Any]:
        raise RunError("The run has no env, so it cannot take a step.")


def describe_logs(settings: Settings) -> EnvDescription:
    env = adapt(NoSimulator(settings), settings, "the logs", None)
    batch_envs([env]).reset([settings.seed])
    return env.describe()


def _first_row(settings: Settings) -> tuple[Array, int]:
    """The first observation, which shows the precision that it needs, and the number of actions."""
    path = paths.absolute(settings.demonstration_sources[0])
    if any(map(is_log, settings.demonstration_sources)):
        log = read_logs(settings, tuple(settings.limits))
        return log.observation[0].copy(), log.action.shape[1]
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return np.atleast_1d(arrays["observation"][0]).astype(float), arrays["action"][0].size
    except Exception as error:  # NumPy raises many kinds for a damaged file
        raise UsageError(
            f"With an env of null, demonstrations must be CSV, Parquet or Excel logs, or an .npz "
            f"file with the arrays observation and action. {paths.for_display(path)} is neither: "
            f"{error}"
        ) from None
