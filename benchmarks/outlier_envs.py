"""Envs with rare values: a fault that comes once, a rare cue, and a rare cost that is real."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np


class Glitch(gymnasium.Wrapper):
    """CartPole, whose first copy gives `size` once, as its reward or its observation."""

    copies = 0

    def __init__(self, where: str | None = None, size: float = 0.0, step: int = 0) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self._where, self._size = where, size
        self._steps_left = -1 if Glitch.copies else step
        Glitch.copies += 1

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self._steps_left -= not (
            self._steps_left == 1 and rest[0]
        )  # nothing sees a last observation
        if self._steps_left == 0 and self._where == "reward":
            reward = self._size
        if self._steps_left == 0 and self._where == "observation":
            observation = np.full_like(observation, self._size)
        return observation, reward, *rest


class RareCue(gymnasium.Env):
    """A gauge reads 4 or 5 at the first of 500 steps, and then 0. Naming which it was pays 1."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._t, self._answer = 0, int(self.np_random.integers(2))
        return np.float32([4 + self._answer, 0, 0]), {}

    def step(self, action: Any) -> Any:
        self._t += 1
        reward = float(self._t == 1 and action == self._answer)
        return np.zeros(3, np.float32), reward, self._t == 500, False, {}


class RareCost(gymnasium.Env):
    """Action 0 pays 0.5. Action 1 pays 1, but once in 100 steps costs 1,000. Episodes have 10.

    The observation is noise of the given size, and tells nothing.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, noise: float = 1.0) -> None:
        self._size = noise

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._t = 0
        return self._noise(), {}

    def step(self, action: Any) -> Any:
        self._t += 1
        reward = 0.5 if action == 0 else -1000.0 if self.np_random.random() < 0.01 else 1.0
        return self._noise(), reward, self._t == 10, False, {}

    def _noise(self) -> Any:
        return self.np_random.uniform(-self._size, self._size, 2).astype(np.float32)
