"""Small tasks that ask for a memory of what was tried, or for choices that fit together."""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces


class Doors(gymnasium.Env):
    """A prize of 1 lies behind one door, and there are as many turns as doors.

    Nothing shows which doors were opened. A player who never repeats always finds the prize.
    """

    observation_space = spaces.Discrete(1)

    def __init__(self, doors=30):
        self.action_space = spaces.Discrete(doors)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.turns = self.np_random.integers(self.action_space.n), self.action_space.n
        return 0, {}

    def step(self, action):
        self.turns -= 1
        found = bool(action == self.prize)
        return 0, float(found), found or not self.turns, False, {}


class Keys(gymnasium.Env):
    """Each turn shows one of 3 locks. One of 10 keys fits each, drawn anew for every episode.

    The score is the share of 60 turns on which the key fits. Perfect recall gets about 0.79.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fitting, self.turns = self.np_random.integers(10, size=3), 60
        self.lock = self.np_random.integers(3)
        return self.lock, {}

    def step(self, action):
        reward, self.turns = float(action == self.fitting[self.lock]) / 60, self.turns - 1
        self.lock = self.np_random.integers(3)
        return self.lock, reward, not self.turns, False, {}


class Valves(gymnasium.Env):
    """Each of 10 turns shows a setting for each valve. The best score is 1.

    Valves that act `together` earn 1 if all are right, 0.5 if none is, and else nothing. So each
    valve alone is best left wrong. Otherwise each right valve earns its share.
    """

    def __init__(self, sizes, together):
        self.observation_space = self.action_space = spaces.MultiDiscrete(sizes)
        self.together = together

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 10
        return self._shown(), {}

    def step(self, action):
        share, self.turns = np.mean(action == self.wanted), self.turns - 1
        reward = {0: 0.5, 1: 1}.get(share, 0) if self.together else share
        return self._shown(), reward / 10, False, not self.turns, {}

    def _shown(self):
        self.wanted = self.np_random.integers(self.action_space.nvec)
        return self.wanted.copy()


valves_together = functools.partial(Valves, sizes=(4, 4), together=True)
valves_apart = functools.partial(Valves, sizes=(5, 5, 5, 5), together=False)
