"""A plant with a delay, a shutdown and a Dict of readings, whose best controller is known."""

import numpy as np
from gymnasium import Env, spaces

LENGTH, SET_POINT, LIMIT = 25, 100.0, 2.75


class Pipe(Env):
    """A level that rises by the action of the step before. A step costs the squared error."""

    observation_space = spaces.Dict(level=spaces.Box(0, 200, (1,)), shift=spaces.Discrete(2))
    action_space = spaces.Box(9, 11, (1,))
    steps = 0  # of all instances

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error, self.shift = self.np_random.uniform(-2, 2), int(self.np_random.integers(2))
        self.in_pipe, self.t = 0.0, 0
        return self.readings(), {}

    def step(self, action):
        Pipe.steps += 1
        self.error += self.in_pipe + 0.05 * self.np_random.normal()
        self.in_pipe, self.t = float(action[0]) - 10, self.t + 1
        tripped = abs(self.error) > LIMIT
        return (
            self.readings(),
            -100.0 if tripped else -(self.error**2),
            tripped,
            self.t == LENGTH,
            {},
        )

    def readings(self):
        return {"level": np.float32([SET_POINT + self.error]), "shift": self.shift}


def gentle(observation):
    return 10 - 0.1 * (observation["level"] - SET_POINT)


class Deadbeat:
    """The best controller: it allows for what is still in the pipe."""

    def reset(self):
        self.in_pipe = 0.0

    def act(self, observation, reward=0.0, mask=None):
        self.in_pipe = float(np.clip(SET_POINT - observation["level"][0] - self.in_pipe, -1, 1))
        return np.float32([10 + self.in_pipe])
