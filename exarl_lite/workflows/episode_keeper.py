"""Keeps the steps of an evaluation's episodes, for an agent that learns from them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.teaching.recorded import Recorded, as_trajectory
from exarl_lite.envs.batched import BatchedEnv, Ending
from exarl_lite.trajectory import EVALUATED, Array, Timesteps, Trajectory, concatenate, excess_names


class _Episode(NamedTuple):
    steps: list[Timesteps]  # one more than `durations`, once it has ended
    durations: list[float]
    excess: list[Array]  # as many as `durations`
    terminated: bool = False


class EpisodeKeeper:
    def __init__(self, envs: BatchedEnv) -> None:
        self._envs = envs
        self._open: list[_Episode] = []  # by row
        self._ended: list[_Episode] = []

    def on_reset(self) -> None:
        self._open = [_Episode([], [], []) for _ in self._envs.current.episode_start]
        self._first_rows = list(range(len(self._open)))  # each row's number at the reset

    def on_step(self, seen: Timesteps, acted: Array | None, endings: Sequence[Ending]) -> None:
        durations = self._envs.duration
        for row in range(len(self._open)) if acted is None else np.flatnonzero(acted).tolist():
            if seen.episode_start[row]:
                self._open[row] = _Episode([], [], [])
            self._open[row].steps.append(seen.select([row]))
            self._open[row].durations.append(1.0 if durations is None else float(durations[row]))
            self._open[row].excess.append(self._envs.excess_of(self._first_rows[row]).copy())
        for row, final_step, terminated, episode, _ in endings:
            own, self._open[row] = self._open[row], _Episode([], [], [])
            if episode is not None and episode.crash is not None and not terminated:
                del own.durations[-1], own.excess[-1]  # that step has no result
            else:
                own.steps.append(final_step)
            if own.durations:
                self._ended.append(own._replace(terminated=terminated))
        if len(self._envs.current.episode_start) < len(self._open):  # finished rows were removed
            gone = {ending.row for ending in endings}
            self._open = [x for row, x in enumerate(self._open) if row not in gone]
            self._first_rows = [x for row, x in enumerate(self._first_rows) if row not in gone]

    def take(self, policy_version: int) -> Trajectory | None:
        """The episodes that have ended since the last call, end to end in one row."""
        episodes, self._ended = self._ended, []
        if not episodes:
            return None
        before = concatenate([step for x in episodes for step in x.steps[:-1]])
        after = concatenate([step for x in episodes for step in x.steps[1:]])
        durations = np.concatenate([x.durations for x in episodes], dtype=np.float32)
        lasts = np.cumsum([len(x.durations) for x in episodes]) - 1
        ended, terminated = np.zeros((2, len(durations)), bool)
        ended[lasts], terminated[lasts] = True, [x.terminated for x in episodes]
        recorded = Recorded(
            list(before.observation),
            after.previous_action,
            after.previous_reward,
            before.action_mask,
            terminated,
            ended,
            [part[lasts] for part in after.observation],
            None if (durations == 1).all() else durations,
        )
        excess = np.array([row for x in episodes for row in x.excess], np.float32).T[:, None]
        marks = dict(zip(excess_names(len(excess)), excess, strict=True))
        marks[EVALUATED] = np.ones((1, len(ended)), bool)
        return as_trajectory(recorded)._replace(policy_version=policy_version, extras=marks)
