"""A ring of coupled unstable cells. Each cell has an actuator, and all actuators share one policy.

    python -m driver --config examples/ring.json

Left alone, each cell runs off to +1 or -1, and pulls its neighbours along. An agent reads its own
cell and the two beside it, with noise, and its cost grows with its own cell's distance from 0.
"""

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

GROWTH, COUPLING, TIME_STEP, STEPS, SENSOR_NOISE = 1.0, 0.3, 0.2, 50, 0.01
SEEN, PUSH = gymnasium.spaces.Box(-np.inf, np.inf, (3,)), gymnasium.spaces.Box(-1, 1, (1,))


class Ring(ParallelEnv):
    def __init__(self, cells=8):
        self.possible_agents = [f"cell_{index}" for index in range(cells)]
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return PUSH

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.x = self.rng.uniform(-0.6, 0.6, len(self.agents))
        return self._readings(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, x = self.agents, self.x
        push = np.array([actions[agent][0] for agent in agents])
        pull = COUPLING * (np.roll(x, 1) + np.roll(x, -1) - 2 * x)
        self.x = x = x + TIME_STEP * (GROWTH * (x - x**3) + pull + push)
        self.steps += 1
        rewards = dict(zip(agents, -(x**2 + 0.01 * push**2), strict=True))
        infos = {agent: {"distance": abs(value)} for agent, value in zip(agents, x, strict=True)}
        readings, over = self._readings(), self.steps == STEPS
        self.agents = [] if over else agents
        return readings, rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, over), infos

    def _readings(self):
        read = self.rng.normal(self.x, SENSOR_NOISE)
        rows = np.stack([np.roll(read, 1), read, np.roll(read, -1)], axis=1).astype(np.float32)
        return dict(zip(self.agents, rows, strict=True))


class P:
    """A P loop for one cell. The gain is the best one in a grid search."""

    def __init__(self, gain=4):
        self.gain = gain

    def act(self, observation, reward):
        return -self.gain * observation[1]
