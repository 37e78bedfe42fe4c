"""Tanks that keep their level in some place outside the instance, and some that only seem to.

A step adds the action to the level, and shows the sum. Keras is not imported here, so that an
env's own process starts quickly.
"""

import ctypes
import functools
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np

STATE = {"level": 0.0}


class Tank(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def start(self):
        return self.np_random.integers(40) / 4 + 0.125

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level = 0, self.start()
        return np.float32([self.level]), {}

    def step(self, action):
        self.t, self.level = self.t + 1, self.level + float(action[0])
        return np.float32([self.level]), 1.0, False, self.t == 5, {"process": os.getpid()}


class InClass(Tank):
    level = property(lambda self: InClass.common, lambda self, x: setattr(InClass, "common", x))


class InModule(Tank):
    """It always starts empty, so only a step shows that the level is common."""

    level = property(lambda self: STATE["level"], lambda self, x: STATE.update(level=x))

    def start(self):
        return 0.0


@functools.cache
def the_plant():
    return SimpleNamespace(levels=np.zeros(3))


class InSingleton(Tank):
    level = property(lambda self: self.plant.levels[1], lambda self, x: self.plant.levels.put(1, x))

    def __init__(self):
        self.plant = the_plant()


class InLibrary(Tank):
    level = property(lambda self: self.c.get(), lambda self, x: self.c.put(ctypes.c_double(x)))

    def __init__(self, library):
        self.c = ctypes.CDLL(library)
        self.c.get.restype = ctypes.c_double


class InFile(Tank):
    level = property(
        lambda self: float(self.file.read_text()), lambda self, x: self.file.write_text(str(x))
    )

    def __init__(self, file):
        self.file = Path(file)


class OpensOnce(Tank):
    is_open = False

    def __init__(self, when="build"):
        self.when = when
        self.open("build")

    def open(self, now):
        if self.when == now:
            if OpensOnce.is_open:
                raise RuntimeError("the model is open already")
            OpensOnce.is_open, self.when = True, None

    def start(self):
        self.open("reset")
        return super().start()


class InCells(Tank):
    """Its level is a whole number, which looks like a counter until a reset takes it back."""

    cells = 0
    level = property(lambda self: self.cells, lambda self, x: setattr(InCells, "cells", round(x)))

    def start(self):
        return 0


class Counted(Tank):
    """Independent, with the usual bookkeeping in its class."""

    steps, lives, stamp, actions, all = 0, 10**6, 0.0, [], []

    def __init__(self):
        Counted.all.append(self)

    def step(self, action):
        Counted.steps, Counted.lives, Counted.stamp = self.steps + 1, self.lives - 1, time.time()
        Counted.actions.append(action)
        return super().step(action)


class Moody(Tank):
    metadata = {"own_process": True}  # noqa: RUF012

    def step(self, action):
        *answer, info = super().step(action)
        match action[0]:
            case 1:
                raise OSError("diverged")
            case 2:
                os.kill(os.getpid(), signal.SIGKILL)
            case 3:
                os.kill(os.getpid(), signal.SIGTERM)
        return *answer, info | {"step_duration": 2.5, "handle": (x for x in ())}


def copies_of(kind):
    return gymnasium.vector.SyncVectorEnv([globals()[kind]] * 2)


class Pair(gymnasium.vector.VectorEnv):
    """Two tanks in one array, which all instances have in common."""

    num_envs, levels = 2, np.zeros((2, 1))
    single_observation_space, single_action_space = Tank.observation_space, Tank.action_space
    observation_space = action_space = None
    metadata = {"autoreset_mode": "NextStep"}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.levels[:] = 0
        return self.levels.copy(), {}

    def step(self, actions):
        self.levels[:] += actions
        return self.levels.copy(), np.ones(2), np.zeros(2, bool), np.zeros(2, bool), {}
