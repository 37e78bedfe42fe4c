"""A passive T-maze, which asks for memory and for nothing else."""

import functools

import gymnasium
import numpy as np


class TMaze(gymnasium.Env):
    """The first step shows on which side the goal is. The agent is then carried along a corridor.

    It sees the cue or 0, whether it is at the junction, and a random bit that means nothing. Only
    the turn at the junction, `length` steps after the cue, counts: 1 for the goal's side, else 0.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=50):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.place = self.np_random.integers(2), 0
        return self._seen(), {}

    def step(self, action):
        turned = self.place == self.length
        self.place += 1
        return self._seen(), float(turned and action == self.goal), turned, False, {}

    def _seen(self):
        cue, noise = (2 * self.goal - 1) * (self.place == 0), self.np_random.integers(2)
        return np.float32([cue, self.place == self.length, noise])


maze_50, maze_100, maze_250 = (functools.partial(TMaze, length) for length in (50, 100, 250))
