"""Envs of many copies or agents, whose right answers are known by arithmetic."""

import functools
import os
from pathlib import Path

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

from tests import toy_envs


class Walk(toy_envs.Counter):
    """Its episodes end in both ways, its mask changes, and it has an info."""

    action_space = spaces.Discrete(3)

    def __init__(self):
        super().__init__(1, 9)

    def step(self, action):
        assert self.info()["action_mask"][action]
        observation, reward, ended, _, info = super().step(action)
        cut = bool(self.array[0] % 2)
        return observation.copy(), reward + action, ended and not cut, ended and cut, info

    def info(self):
        return {"action_mask": (np.arange(3) != self.t % 3).astype(np.int8), "t": self.t}


def copies(kind=Walk, count=3, mode="NextStep", **kwargs):
    return SyncVectorEnv([functools.partial(kind, **kwargs)] * count, autoreset_mode=mode)


class Billed:
    """Adds to a ledger as `Counted` does, but by the call."""

    def __init__(self, env, ledger, cost):
        self.env, self._cost = env, cost
        self._file = Path(ledger) / f"steps-{os.getpid()}"

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, actions):
        with self._file.open("ab") as file:
            file.write(b"." * self._cost)
        return self.env.step(actions)


class Fragile(toy_envs.AnySpaces):
    def __init__(self, actions="discrete", fails=0.0):
        super().__init__(actions=actions)
        self.fails = fails

    def step(self, action):
        if self.np_random.random() < self.fails:
            raise FloatingPointError("diverged")
        return super().step(action)


def billed_copies(ledger, mode="NextStep", actions="discrete", fails=0.0):
    return Billed(copies(Fragile, 3, mode, actions=actions, fails=fails / 3), ledger, 3)


class Shifts(ParallelEnv):
    """Agent a stays for all 8 steps, b terminates at step 3 and is back at 5, and c comes at 2 and
    leaves without a word at 6. Each sees (its number, the step), and earns its number plus 1."""

    possible_agents = ("a", "b", "c")

    def __init__(self, actions="discrete", fails=0.0):
        self._actions, self._fails = toy_envs.ACTIONS[actions], fails
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.agents = 0, ["a", "b"]
        return self._seen(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents and all(map(self._actions.contains, actions.values()))
        if self.rng.random() < self._fails:
            raise FloatingPointError("diverged")
        self.t = t = self.t + 1
        there = {"a": t < 8, "b": t < 3 or 5 <= t < 8, "c": 2 <= t < 6}
        told = [x for x in there if there[x] or (x in actions and x != "c")]
        self.agents = [x for x in there if there[x]]
        rewards = {x: "abc".index(x) + 1.0 for x in actions}
        terminated = {x: x == "b" and t == 3 for x in told}
        infos = {x: {"number": "abc".index(x)} for x in told}
        return self._seen(told), rewards, terminated, dict.fromkeys(told, t == 8), infos

    def _seen(self, agents):
        return {x: np.float32(["abc".index(x), self.t]) for x in agents}


def billed_agents(ledger, **kwargs):
    return Billed(Shifts(**kwargs), ledger, 1)


class Cues(ParallelEnv):
    """Each agent gets a cue of its own, and must name it three steps later."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return toy_envs.Recall.observation_space

    def action_space(self, agent):
        return toy_envs.Recall.action_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.games = {x: toy_envs.Recall() for x in self.possible_agents}
        self.agents = list(self.possible_agents)
        seeds = {x: seed and seed + index for index, x in enumerate(self.agents)}
        return {x: self.games[x].reset(seed=seeds[x])[0] for x in self.agents}, {}

    def step(self, actions):
        answers = [self.games[x].step(actions[x]) for x in self.agents]
        by_agent = [dict(zip(self.agents, x, strict=True)) for x in zip(*answers, strict=True)]
        self.agents = [] if answers[0][2] else self.agents
        return by_agent
