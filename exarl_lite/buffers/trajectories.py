"""Replay of sequences, for models with memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exarl_lite.buffers.replay import Prioritization, ReplayBuffer
from exarl_lite.buffers.steps import StepStore
from exarl_lite.trajectory import Array, Timesteps, Trajectory


class Windows(NamedTuple):
    """Where an episode is cut into sequences. Actors and replay must agree on it.

    A sequence learns from `length` steps, starting at episode step 0, `stride`, 2 `stride`, ...
    Up to `burn_in` steps before them warm its state, which is zero if they reach back to the
    episode's start. So every step is learned from, and no sequence joins two episodes.
    """

    length: int
    stride: int
    burn_in: int
    stores_state: bool  # false: the burn-in alone rebuilds the state from zero

    def needs_state(self, episode_step: Array) -> Array:
        """Whether a burn-in begins here, mid-episode."""
        begins = (episode_step + self.burn_in) % self.stride == 0
        return begins & (episode_step > 0) & self.stores_state


class TrajectoryBuffer(ReplayBuffer):
    """A sequence can be drawn once its first step has arrived, and grows as the rest does."""

    def __init__(
        self,
        store: StepStore,
        rng: np.random.Generator,
        gamma: float,
        return_steps: int,
        prioritization: Prioritization,
        windows: Windows,
        state_size: int,
    ) -> None:
        super().__init__(store, rng, gamma, return_steps, prioritization)
        self._windows = windows
        # A second ring, of the stored states. Each knows the serial of its step.
        rows = store.capacity // windows.stride + 1 if windows.stores_state else 1
        self._states = np.zeros((rows, state_size), np.float32)
        self._state_serial = np.full(rows, -1, np.int64)
        self._state_row = np.zeros(store.capacity, np.int32)  # by slot
        self._states_written = 0

    @property
    def nbytes(self) -> int:
        own = (self._states, self._state_serial, self._state_row)
        return super().nbytes + sum(array.nbytes for array in own)

    def _starts(self, trajectory: Trajectory, serials: Array) -> Array:
        owners = serials[trajectory.has_state]
        rows = (self._states_written + np.arange(len(owners))) % len(self._states)
        self._states[rows], self._state_serial[rows] = trajectory.state, owners
        self._state_row[owners % self.store.capacity] = rows
        self._states_written += len(owners)
        return serials[trajectory.episode_step % self._windows.stride == 0]

    def _whole(self, slots: Array) -> Array:
        first = self.store.walk_back(self.store.serials(slots), self._windows.burn_in)[:, 0]
        slot = first % self.store.capacity
        has_state = self._state_serial[self._state_row[slot]] == first
        from_zero = self.store.steps.episode_start[slot] | (not self._windows.stores_state)
        return (first >= self.store.oldest) & (has_state | from_zero)

    def _gather(self, slots: Array) -> tuple[Timesteps, Array, Array, Array, Array, Array, Array]:
        length, _, burn_in, _ = self._windows
        before = self.store.walk_back(self.store.serials(slots), burn_in) % self.store.capacity
        path = self.store.walk_forward(slots, length + self._return_steps - 1)
        action, reward, discount, count, valid = self._transitions(path)
        steps = self.store.gather(np.concatenate([before[:, :-1], path], axis=1))
        state = self._states.take(self._state_row[before[:, 0]], axis=0)
        state[steps.episode_start[:, 0]] = 0
        bootstrap = np.maximum(np.arange(length, dtype=np.int32) + count - 1, 0)
        return steps, state, action, reward, discount, bootstrap, valid
