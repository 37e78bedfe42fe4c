"""Replay of whole episodes, laid end to end in rows of one length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from exarl_lite.data.buffers.replay import Samples, Transitions
from exarl_lite.data.buffers.store import EPISODE_START
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer
from exarl_lite.data.packing import pack_rows
from exarl_lite.trajectory import Array, Timesteps, Trajectory

_SPARE = 1.2  # windows that are drawn, for each that is likely to be needed
_MOST_SLOTS = 2**20  # that are walked at once


class EpisodeBuffer(TrajectoryBuffer):
    """Its windows are as long as a row can be, so nearly all begin with their episode.

    Windows are drawn uniformly and packed whole into rows, so every step is as likely as any other.
    What room is left is padding. An episode's last observation takes a place, but is not learned
    from.
    """

    row_length = 0  # transitions; the learner sets it
    cuts_episodes = False  # some are longer than a window, so rows may need a state and burn-in

    def sample(self, batches: int, batch_size: int) -> tuple[Samples, Array]:
        # Drawing ends when the last row is begun, so no window is put back because it does not fit.
        # That would favour short episodes. The rows are shuffled, as the first are the fullest.
        count, width = batches * batch_size, self.row_length + 1
        rows = self._rng.permutation(pack_rows(self._random_windows(count * width), width, count))
        weight = np.ones((batches, batch_size), np.float32)
        return self._batches(rows, weight), self.store.serials(rows[:, 0]).reshape(weight.shape)

    def _fill(self, replay: Mapping[str, Array], rows: Array, slots: Array) -> None:
        """The run that stored them may have had shorter windows."""
        super()._fill(replay, rows, slots)
        drawn = replay["priority"][rows] > 0
        self.cuts_episodes |= bool((replay["kind"][rows][drawn] != EPISODE_START).any())

    def _grown(self, trajectory: Trajectory, serials: Array) -> Array:
        return np.zeros(0, np.int64)  # there are no priorities to renew

    def _gather(self, slots: Array) -> tuple[Timesteps, Array, Transitions]:
        """`slots` are whole rows, (rows, row_length + 1)."""
        left, reached = slots[:, :-1], slots[:, 1:]
        valid = (reached != left) & (reached == self.store.following.take(left))
        beyond = (0, 0), (0, self._return_steps - 1)
        moves = self._transitions(np.pad(slots, beyond, "edge"), np.pad(valid, beyond))
        state = np.zeros((len(slots), 0), np.float32)
        if self.cuts_episodes:
            before = self.store.walk_back(self.store.serials(slots[:, 0]), self._windows.burn_in)
            slots = np.concatenate([before[:, :-1] % self.store.capacity, slots], axis=1)
            state = self._state_at(slots[:, 0])
        return self.store.gather(slots, self.parts_as_slots), state, moves

    def _random_windows(self, places: int) -> Iterator[tuple[Array, bool]]:
        """Yields each window's slots, and whether it begins its episode, without end.

        They are drawn in groups that fill about so many `places`.
        """
        while True:
            expected = math.ceil(_SPARE * places * self._tree.total / max(len(self.store), 1))
            starts = self._draw(min(expected + 1, _MOST_SLOTS // self.row_length), 1)
            paths = self.store.walk_forward(starts, self.row_length)
            steps = paths[:, 1:] != paths[:, :-1]
            if self.cuts_episodes:  # a window ends where the next begins
                steps[:, 1:] &= self._tree.leaves.take(paths[:, 1:-1]).cumsum(axis=1) == 0
            begins = (self.store.columns["kind"].take(starts) == EPISODE_START).tolist()
            for path, length, first in zip(paths, steps.sum(axis=1).tolist(), begins, strict=True):
                yield path[: length + 1], first
