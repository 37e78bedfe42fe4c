"""Small plants whose every step can be worked out by hand, and controllers for them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

NAME = "tests.control.plants"
QUICK = {"agent": "TD3", "env": f"{NAME}:Heater", "dense": [8], "memory_length": 4, "xla": False}
QUICK |= {"envs_per_actor": 2, "min_replay_size": 16, "updates_per_step": 0.125, "update_block": 2}
QUICK |= {"batch_size": 8, "trajectory_length": 4, "total_steps": 64, "eval_episodes": 2}


class Heater(gymnasium.Env):
    """The temperature goes half the way to `gain` times the power, plus `load`, in each step."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(290, 310, (1,))
    metadata = {  # noqa: RUF012
        "observation_names": ["temperature", "wanted"],
        "action_names": ["power"],
        "own_process": False,
    }

    def __init__(self, gain=1.0, load=0.0, steps=8, starts_at=None, log=None, shift=None):
        self.gain, self.load = gain, load + (shift or {}).get("load", 0)
        self.steps, self.starts_at, self.log = steps, starts_at, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.temperature, self.wanted = 0, 300.0, self.np_random.uniform(296, 304)
        self.actions = []
        if self.log is not None:
            self.log(self)
        return self._seen(), {} if self.starts_at is None else {"initial_action": [self.starts_at]}

    def step(self, action):
        self.actions.append(float(action[0]))
        settled = 300 + self.gain * (float(action[0]) - 300) + self.load
        self.t, self.temperature = self.t + 1, (self.temperature + settled) / 2
        info = {"wall": self.temperature + 10, "t": self.t}
        cost = (self.temperature - self.wanted) ** 2
        return self._seen(), -cost, False, self.t == self.steps, info

    def _seen(self):
        return np.array([self.temperature, self.wanted], np.float32)


class Stalling(Heater):
    """It shuts down, at a high cost, if it gets cold."""

    def step(self, action):
        seen, reward, _, truncated, info = super().step(action)
        stalls = self.temperature < 296
        return seen, reward - 1e4 * stalls, stalls, truncated, info


class Apart(Heater):
    metadata = {"own_process": True}  # noqa: RUF012


def heaters(mode="NextStep", **kwargs):
    copies = [lambda n=n: Heater(steps=n, **kwargs) for n in (5, 8)]
    return SyncVectorEnv(copies, autoreset_mode=AutoresetMode(mode))


class Team:
    """Two heaters as PettingZoo agents. The second has a load of 4."""

    possible_agents = ("one", "other")
    metadata = Heater.metadata

    def __init__(self, **kwargs):
        self._own = {"one": Heater(**kwargs), "other": Heater(load=4, **kwargs)}

    def observation_space(self, _):
        return Heater.observation_space

    def action_space(self, _):
        return Heater.action_space

    def reset(self, seed=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([x.reset(seed=seed) for x in self._own.values()])

    def step(self, actions):
        results = self._by_agent([x.step(actions[name]) for name, x in self._own.items()])
        self.agents = [name for name in self.agents if not results[3][name]]
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(self._own, x, strict=True)) for x in zip(*results, strict=True))


def feedforward(observation):
    return [observation[1]]


def full_power(observation):
    return [310.0]


class Switching:
    def reset(self):
        self.count = 0

    def act(self, observation, reward):
        self.count += 1
        return [308.0 if self.count % 2 else 292.0]
