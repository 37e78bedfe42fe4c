"""A sound env, and the same with one fault each."""

import itertools

import numpy as np
from gymnasium import spaces

from tests.toy_envs import Toy


class Sound(Toy):
    def begin(self):
        self.length = self.np_random.geometric(0.1)

    def observe(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)


class OutsideSpace(Sound):
    observation_space = spaces.Dict(x=spaces.Box(-1, 1, (1,)))

    def observe(self):
        return {"x": super().observe() * 1.1}


class WrongShape(Sound):
    def observe(self):
        return np.zeros(2)


class LateNaN(Sound):
    def observe(self):
        return super().observe() * (np.nan if self.t == 30 else 1)


class NaNReward(Sound):
    def reward(self, action):
        return np.nan


class ReusedArray(Sound):
    def __init__(self):
        self.array = np.zeros(2, np.float32)

    def observe(self):
        self.array[:1] = super().observe()
        return self.array[:1]  # a new view each time


class IgnoresSeed(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if seed is None else 7)


class Unrepeatable(Sound):
    resets = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.resets))


class GlobalChance(Sound):
    def reward(self, action):
        return np.random.random()  # noqa: NPY002


class Endless(Sound):
    def begin(self):
        self.length = np.inf


class TimeLimitAsTermination(Sound):
    def begin(self):
        self.length = min(self.np_random.geometric(0.1), 12)


class HugeObservations(Sound):
    observation_space = spaces.Box(-1e9, 1e9, (1,))

    def observe(self):
        return super().observe() * 1e7


class TinyRewards(Sound):
    def reward(self, action):
        return 1e-7


class Masks(Sound):
    def __init__(self, mask, from_step=0):
        self.mask, self.from_step = mask, from_step

    def info(self):
        return {"action_mask": self.mask} if self.t >= self.from_step else {}


class Raises(Sound):
    def reward(self, action):
        return 1 / (self.t < 20)


class OldGym(Sound):
    def step(self, action):
        return super().step(action)[:4]


class WrongFlag(Sound):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation, reward, int(terminated), *rest
