"""Envs that count their own steps, crash, never end, or need a policy that samples."""

import os
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from tests.toy_envs import Toy


class Counted(Toy):
    """Adds a byte to a file of its process in `ledger` at each step, even one that then fails."""

    def __init__(self, ledger, longest=9, fails=0.0, pause=0.0, shortest=2):
        self.file = os.open(
            Path(ledger) / f"steps-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND
        )
        self.lengths, self.fails, self.pause = (shortest, longest + 1), fails, pause

    def begin(self):
        self.length = self.np_random.integers(*self.lengths)

    def observe(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)

    def reward(self, action):
        os.write(self.file, b".")
        if self.pause:
            time.sleep(self.pause)
        if self.np_random.random() < self.fails:
            raise OSError("the solver has diverged")
        return float(action)

    def close(self):
        os.close(self.file)


class CountedBox(Counted):
    action_space = spaces.Box(-1, 1, ())


def counted(ledger):
    return sum(path.stat().st_size for path in Path(ledger).glob("steps-*"))


class Diverging(Toy):
    """Action 1 pays 1 and action 0 nothing, but a third 1 in an episode crashes the solver."""

    observation_space = spaces.Box(0, 3, (1,))

    def begin(self):
        self.pushes = 0

    def observe(self):
        return np.float32([self.pushes])

    def reward(self, action):
        self.pushes += action
        if self.pushes == 3:
            raise RuntimeError("solver diverged")
        return float(action)


class Lock(Toy):
    """It shows nothing, and opens once it has had both actions. Each step until then costs 1."""

    length = 20

    def begin(self):
        self.tried = set()

    def step(self, action):
        self.tried.add(action)
        self.t += 1
        return self.observe(), -1.0, len(self.tried) == 2, self.t >= self.length, {}


class Tank(Toy):
    """A level that starts at random and drifts up. It reports its error, and at times an alarm."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(10, 20, (1,))
    length = 10

    def begin(self):
        self.level = self.np_random.normal() + np.random.normal()  # noqa: NPY002

    def observe(self):
        return np.float32([self.level])

    def reward(self, action):
        self.level += 15 - float(action[0])
        return -abs(self.level)

    def info(self):
        alarm = {"pump": {"alarm": True}} if self.t == 3 else {}
        others = {"name": "x", "nan": np.nan, "huge": 10**400, "dt": np.timedelta64(15, "m")}
        return {"time": self.t, "error": abs(self.level), **others, **alarm}


def perfect(observation):
    return 15 + observation[0]


class Idle:
    """It asserts that it is reset before each episode, and is told each reward."""

    def reset(self):
        self.steps = 0

    def act(self, observation, reward):
        self.steps += 1
        assert self.steps <= Tank.length and (reward < 0) == (self.steps > 1)
        return [15]
