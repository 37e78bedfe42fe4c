"""What an agent's source of data asks of actors: the length of rollouts, and their states."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.algorithm import source_of
from exarl_lite.agents.settings import AgentSettings, agent_settings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.config.settings import Settings
from exarl_lite.data.buffers.trajectories import Windows
from exarl_lite.data.lengths import LONGEST_ROW
from exarl_lite.trajectory import Array, excess_names

_LONGEST_ROLLOUT, _RANDOM_ROLLOUT = 256, 32


class Schedule(NamedTuple):
    """What an agent's source of data asks of its actors."""

    rollout_length: int  # steps per env between sends
    state_interval: int = 0  # the learner may need the state that enters every so many; 0: none
    windows: Windows | None = None  # of replay
    warm_up_steps: int = 0  # env steps of the run before learning begins
    info_keys: tuple[str, ...] = ()  # the numbers of each step's `info` that the losses read
    # Any step teaches a model, whoever chose its action. So a teacher hands over gradually, and
    # the episodes of evaluation go to the learner too.
    learns_model: bool = False
    excess: tuple[str, ...] = ()  # the names of the extras for the limits

    @property
    def replays(self) -> bool:
        return self.windows is not None

    def keeps_state(self, episode_step: Array) -> Array:
        """(envs, time): whether the learner needs the state that entered each step."""
        if self.windows is not None:
            return self.windows.needs_state(episode_step)
        keeps = np.zeros(episode_step.shape, bool)
        keeps[:, :: self.state_interval] = True
        return keeps


def schedule_of(settings: Settings, actors: int = 1) -> Schedule:
    s = agent_settings(settings)
    if not s.learns:
        return Schedule(_RANDOM_ROLLOUT)
    keys = tuple((algorithm := algorithm_of(s)).info_keys)
    excess = excess_names(len(s.bounds))
    if source_of(algorithm).on_policy:
        interval = s.sequence_length or s.rollout_length
        return Schedule(s.rollout_length, interval, info_keys=keys, excess=excess)
    # Enough steps per env for one rollout to earn one fused call of updates.
    steps = min(s.update_block / updates_per_env_step(s) / s.rows_per_actor, _LONGEST_ROLLOUT)
    windows = windows_of(s, actors)
    length = max(1, math.ceil(steps - 1e-9))
    models = source_of(algorithm).learns_model
    interval = int(windows.stores_state)
    return Schedule(length, interval, windows, s.min_replay_size, keys, models, excess)


def updates_per_env_step(s: AgentSettings) -> float:
    """A model takes many updates, so agents that share a policy earn them once between them."""
    if source_of(algorithm_of(s)).learns_model:
        return s.updates_per_step * s.env_layout.copies / s.env_layout.rows
    return s.updates_per_step


def allowed_lag(settings: Settings) -> int:
    """An actor is sent new weights with its next order, once its own are so many updates old."""
    s = agent_settings(settings)
    if s.workflow != "async" or not s.learns or source_of(algorithm_of(s)).on_policy:
        return 1
    return s.target_update_interval if s.weights_interval is None else s.weights_interval


def windows_of(s: AgentSettings, actors: int = 1) -> Windows:
    if (length := s.sequence_length) is None:  # replay must hold several windows of every env
        room = s.buffer_capacity // (4 * actors * s.rows_per_actor)
        length = stride = max(1, min(LONGEST_ROW, room))
    else:
        stride = max(1, round(length * (1 - s.trajectory_overlap)))
    if s.core is None:
        return Windows(length, stride, 0, False)
    if s.core.reach:  # each layer sees that much further back
        layers = len(s.lstm_layers) if s.core.has_weights else 1
        return Windows(length, stride, s.core_option(s.core.reach) * layers, False)
    return Windows(length, stride, s.burn_in, True)
