"""Replay of whole episodes, laid end to end in rows of one length."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.buffers.store import EPISODE_START
from exarl_lite.buffers.trajectories import TrajectoryBuffer
from exarl_lite.trajectory import Array, Timesteps, Trajectory

_DRAWN_AT_ONCE = 256


class EpisodeBuffer(TrajectoryBuffer):
    """Its windows are as long as a row can be, so nearly all begin with their episode.

    Where an episode ends within a row, another that is drawn at random begins. The row's end cuts
    off the last one. An episode's last observation takes a place, but is not learned from.
    """

    row_length = 0  # transitions; the learner sets it
    cuts_episodes = False  # some are longer than a window, so rows may need a state and burn-in

    def _fill(self, replay: Mapping[str, Array], rows: Array, slots: Array) -> None:
        """The run that stored them may have had shorter windows."""
        super()._fill(replay, rows, slots)
        drawn = replay["priority"][rows] > 0
        self.cuts_episodes |= bool((replay["kind"][rows][drawn] != EPISODE_START).any())

    def _grown(self, trajectory: Trajectory, serials: Array) -> Array:
        return np.zeros(0, np.int64)  # there are no priorities to renew

    def _gather(self, slots: Array) -> tuple[Timesteps, Array, Array, Array, Array, Array, Array]:
        path, valid = self._rows_from(slots)
        beyond = (0, 0), (0, self._return_steps - 1)
        action, reward, discount, count, valid = self._transitions(
            np.pad(path, beyond, "edge"), np.pad(valid, beyond)
        )
        state = np.zeros((len(slots), 0), np.float32)
        if self.cuts_episodes:
            before = self.store.walk_back(self.store.serials(slots), self._windows.burn_in)
            path = np.concatenate([before[:, :-1] % self.store.capacity, path], axis=1)
            state = self._state_at(path[:, 0])
        steps = self.store.gather(path)
        return steps, state, action, reward, discount, self._bootstrap(count), valid

    def _rows_from(self, slots: Array) -> tuple[Array, Array]:
        """The slots of each row, and which steps from one to the next are transitions."""
        path = np.empty((self.row_length + 1, len(slots)), np.intp)
        valid = np.empty((self.row_length, len(slots)), bool)
        path[0], starts, has_starts = slots, np.zeros(0, np.intp), True
        for t in range(self.row_length):
            path[t + 1] = self.store.following.take(path[t])
            valid[t] = path[t + 1] != path[t]
            (ended,) = (~valid[t]).nonzero()
            if has_starts and len(ended) > len(starts):
                starts = self._episode_starts(max(len(ended), _DRAWN_AT_ONCE))
                has_starts = bool(len(starts))
            if has_starts and len(ended):
                path[t + 1, ended], starts = starts[: len(ended)], starts[len(ended) :]
        return path.T.copy(), valid.T.copy()

    def _episode_starts(self, count: int) -> Array:
        """So many, or none if an env that never ends has left none in replay."""
        drawn = self._rng.permutation(self._draw(1, count))
        starts = drawn[self.store.columns["kind"][drawn] == EPISODE_START]
        return np.resize(starts, count) if len(starts) else starts
