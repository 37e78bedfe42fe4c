"""A heater with a delay, controllers for it, and its logs as CSV files."""

import csv
import itertools

import numpy as np
from gymnasium import Env, spaces

from examples.logs.record import dithered_steps

LENGTH, SET_POINT = 40, 60.0
COLUMNS = {"observation": ["TI1"], "action": ["HV1"], "reward": "r", "episode": "batch"}


class Heater(Env):
    """It reports its wall's temperature as TI9. A step costs the squared error."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(0, 100, (1,))
    steps = 0  # of all instances

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error, self.in_pipe, self.t = self.np_random.uniform(-4, 4), 0.0, 0
        return np.float32([SET_POINT + self.error]), {}

    def step(self, action):
        Heater.steps += 1
        self.error += 0.1 * self.in_pipe + 0.1 * self.np_random.normal()
        self.in_pipe, self.t = float(action[0]) - 50, self.t + 1
        reading, info = np.float32([SET_POINT + self.error]), {"TI9": 200 + self.in_pipe}
        return reading, -(self.error**2), False, self.t == LENGTH, info


def reward(observation, action, next_observation):
    return -((next_observation[0] - SET_POINT) ** 2)


def sluggish(observation):
    return 50 - 0.6 * (observation - SET_POINT)


def write_log(path, controller=sluggish, dither=0.05, steps=1200, seed=0, digits=5):
    """Returns the settings of a run that learns from it alone."""
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["batch", "TI1", "HV1", "r", "TI9"])
        wall, logged = 200.0, dithered_steps(Heater(), controller, dither, seed)
        for batch, reading, action, r, _, info in itertools.islice(logged, steps):
            writer.writerow([batch, round(float(reading[0]), digits), f"{action[0]:.5f}", r, wall])
            wall = info["TI9"]
    given = {"agent": "ModelBased", "env": None, "action_bounds": [[0, 100]]}
    return given | {"demonstrations": str(path), "log_columns": COLUMNS}
