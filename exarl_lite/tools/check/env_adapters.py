"""Envs that `check` uses in place of the user's: one row of many, and a replay of its steps."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import Ending
from exarl_lite.envs.many.joined import JoinedEnvs
from exarl_lite.envs.many.rows import MultiRowAdapter
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.single import Outcome, SingleEnvAdapter
from exarl_lite.models.numpy.distributions import at_random
from exarl_lite.tools.check.probing import RandomPlay
from exarl_lite.trajectory import Array, Timesteps


def _nested(env: EnvAdapter, arrays: Any) -> Any:
    """Builds an observation from its parts. A Tuple becomes a dict by position."""
    root: dict[Any, Any] = {}
    for part, array in zip(env.parts, arrays, strict=True):
        *outer, last = (None, *part.path)
        level = root
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = array
    return root[None]


class FirstRow:
    """The first copy or agent that plays, as a single env. The others act at random.

    The adapter around it counts one simulator step per step, and this class counts the rest.
    """

    def __init__(self, env: MultiRowAdapter, meter: Meter) -> None:
        self.env, self._envs, self._meter = env.env, JoinedEnvs([env]), meter
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.spec = getattr(env.env, "spec", None)
        self._adapter, self._rng = env, np.random.default_rng(0)

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Array]]:
        self._rng = self._rng if seed is None else np.random.default_rng(0)
        self._envs.reset([seed], once=True)
        self._row = int(self._adapter.playing.argmax())
        return self._shown(self._envs.current, self._row)

    def step(self, action: Any) -> tuple[Any, ...]:
        envs, row, before = self._envs, self._row, self._envs.meter.steps
        actions = at_random(envs.actions, envs.current.action_mask, self._rng)
        given = envs.actions.in_env_units(actions)
        given[row] = envs.actions.flat(action)
        envs.meter.allow(None if np.isinf(self._meter.left) else int(self._meter.left) + 1)
        try:
            endings = self._adapter.step(actions, given) or []
        finally:
            self._meter.steps += envs.meter.steps - before - 1
        envs.current = self._adapter.current
        ending: Ending | None = next((x for x in endings if x.row == row), None)
        steps, row = (ending.final_step, 0) if ending else (envs.current, row)
        reward = float(steps.previous_reward[row])
        if ending and envs.copies == 1 and self._adapter.playing.any():  # other agents play on
            self._row = row = int(self._adapter.playing.argmax())
            steps, ending = envs.current, None
        observation, info = self._shown(steps, row)
        flags = (ending.terminated, not ending.terminated) if ending else (False, False)
        return observation, reward, *flags, info

    def _shown(self, steps: Timesteps, row: int) -> tuple[Any, dict[str, Array]]:
        info = {"action_mask": steps.action_mask[row]} if self._adapter.gave_mask else {}
        return _nested(self._adapter, [x[row].copy() for x in steps.observation]), info


class ReplayedEnv:
    """Repeats the steps of a random play at no cost. With several `rows` it is a vector env."""

    def __init__(self, env: SingleEnvAdapter, play: RandomPlay, rows: int) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._env, self._rows = env, rows
        if rows > 1:
            self.num_envs, self.single_observation_space = rows, env.observation_space
            self.single_action_space = env.action_space
        starts = [self._answer(x) for x in play.outcomes if x.episode_start]
        steps = [self._answer(x) for x in play.outcomes if not x.episode_start]
        self._starts, self._steps = itertools.cycle(starts), itertools.cycle(steps or starts)

    def _spread(self, value: Any) -> Any:
        return value if self._rows == 1 else np.broadcast_to(value, (self._rows, *np.shape(value)))

    def _answer(self, outcome: Outcome) -> tuple[Any, ...]:
        info = {"action_mask": self._spread(outcome.action_mask)} if self._env.gave_mask else {}
        observation = _nested(self._env, map(self._spread, outcome.observation))
        numbers = outcome.reward, outcome.terminated, outcome.truncated
        return observation, *map(self._spread, numbers), info

    def reset(self, seed: int | None = None) -> Any:
        observation, *_, info = next(self._starts)
        return observation, info

    def step(self, action: Any) -> Any:
        return next(self._steps)
