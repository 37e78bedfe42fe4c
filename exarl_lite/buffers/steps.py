"""Every step once, in its own dtype, in a ring that is allocated up front."""

from __future__ import annotations

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.trajectory import Array, Timesteps, Trajectory


class StepStore:
    """Blocks from any number of actors share one ring, and links join the steps of an episode.

    A slot holds what was seen on arriving at a step, including the action and reward that led
    there. So an episode's last observation is a slot like any other, one that nothing follows.
    A step's successor is always the newer slot: while a step is in the ring, so is all that
    followed it.

    A serial counts slots ever written; its slot is `serial % capacity`.
    """

    def __init__(self, env: EnvDescription, capacity: int) -> None:
        actions = Actions(env.actions)
        self.capacity = capacity
        self.written = 0
        self.steps = Timesteps(
            tuple(np.zeros((capacity, *part.shape), part.dtype) for part in env.parts),
            np.zeros((capacity, actions.dimensions), actions.dtype),
            np.zeros(capacity, np.float32),
            np.zeros(capacity, bool),
            np.zeros((capacity, actions.choices), bool),
        )
        self.terminal = np.zeros(capacity, bool)
        self._following = np.zeros(capacity, np.int32)  # a slot; its own if nothing follows yet
        self._behind = np.zeros(capacity, np.int32)  # in serials; 0 at an episode's start
        self._tails: dict[int, Array] = {}  # by actor: the serial of each env's latest step

    @property
    def nbytes(self) -> int:
        arrays = (*self.steps.arrays(), self.terminal, self._following, self._behind)
        return sum(array.nbytes for array in arrays)

    @property
    def oldest(self) -> int:
        return self.written - self.capacity

    def serials(self, slots: Array) -> Array:
        return self.written - 1 - (self.written - 1 - slots) % self.capacity

    def add(self, actor: int, trajectory: Trajectory) -> Array:
        """Store a block. Returns the serial of the step that each transition leaves."""
        envs, time = trajectory.reward.shape
        ended = trajectory.ended
        tails = self._tails.get(actor)
        if tails is None or tails[0] < self.oldest + envs * time + ended.sum():
            # New, or so slow that the ring has come round: what went before is out of reach.
            first = trajectory.steps.select(np.s_[:, 0])
            tails = self._append(first)
            self._behind[tails[~first.episode_start] % self.capacity] = self.capacity
        arrivals = trajectory.steps.map(lambda x: x[:, 1:].reshape(envs * time, *x.shape[2:]))
        successors = self._append(arrivals).reshape(envs, time)
        origins = np.concatenate([tails[:, None], successors[:, :-1]], axis=1)
        self._tails[actor] = successors[:, -1].copy()
        if ended.any():
            successors[ended] = finals = self._append(trajectory.final_steps)
            self.terminal[finals % self.capacity] = trajectory.terminated[ended]
        self._following[origins % self.capacity] = successors % self.capacity
        self._behind[successors % self.capacity] = successors - origins
        return origins

    def _append(self, rows: Timesteps) -> Array:
        serials = self.written + np.arange(len(rows.episode_start))
        slots = serials % self.capacity
        for stored, new in zip(self.steps.arrays(), rows.arrays(), strict=True):
            stored[slots] = new
        self.terminal[slots], self._following[slots], self._behind[slots] = False, slots, 0
        self.written += len(serials)
        return serials

    def walk_forward(self, slots: Array, count: int) -> Array:
        """(n,) -> (n, count + 1) slots. Past the last step so far, that step repeats."""
        path = [slots]
        for _ in range(count):
            path.append(self._following.take(path[-1]))
        return np.stack(path, axis=1)

    def walk_back(self, serials: Array, count: int) -> Array:
        """(n,) -> (n, count + 1) serials, oldest first. Before its episode, the first step repeats.

        A row is whole only if its first serial is not below `oldest`.
        """
        path = [serials]
        for _ in range(count):
            path.append(path[-1] - self._behind.take(path[-1] % self.capacity))
        return np.stack(path[::-1], axis=1)

    def gather(self, slots: Array) -> Timesteps:
        return self.steps.map(lambda stored: stored.take(slots, axis=0))
