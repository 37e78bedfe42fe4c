"""Gymnasium envs as a `BatchedEnv`: each is guarded, and they step one after another."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.batched import Ending, Episode, StartOver
from exarl_lite.envs.guard import GuardedEnv, Outcome, as_timesteps
from exarl_lite.envs.info import numbers_in
from exarl_lite.envs.observations import batch_observations
from exarl_lite.trajectory import Array, Timesteps


class SerialEnvs:
    copies = 1
    playing: Array | None = None  # with `once`, a row leaves when its episode has ended

    def __init__(self, envs: Sequence[GuardedEnv]) -> None:
        self.size, self.actions, self._envs = len(envs), envs[0].actions, envs
        self.meter = envs[0].meter
        self._given: list[Any] | None = None

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        envs, self._once = self._envs[: len(seeds)], once
        outcomes = [env.reset(seed) for env, seed in zip(envs, seeds, strict=True)]
        no_action = np.zeros((len(envs), self.actions.dimensions), self.actions.dtype)
        self.current = as_timesteps(outcomes, no_action)
        self._play(envs)

    @property
    def step_cost(self) -> int:
        return len(self._playing) * self._envs[0].repeat

    def driven_rows(self) -> Sequence[int]:
        return range(len(self.current.episode_start))

    def observations(self) -> list[Any]:
        return [env.observation for env in self._playing]

    def act_as_given(self, actions: list[Any]) -> None:
        self._given = actions

    def episode_steps(self) -> list[int]:
        return [env.episode_steps for env in self._playing]

    def info_of(self, row: int) -> dict[str, float]:
        return dict(numbers_in(self._envs[row].info))

    def _play(self, envs: Sequence[GuardedEnv]) -> None:
        self._playing = envs
        # What most steps have for `episode_start` and `action_mask`. Nothing writes to them.
        self._no_masks = [env.actions.all_legal for env in envs]
        self._usual = np.zeros(len(envs), bool), np.array(self._no_masks)

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        outcomes: list[Outcome] = []
        endings = []
        given, self._given = self._given or self.actions.to_env(actions), None
        for env, action in zip(self._playing, given, strict=True):
            outcome = env.step(action)
            while outcome.episode_start:
                row = np.s_[len(outcomes) : len(outcomes) + 1]
                actions[row] = start_over(row, as_timesteps([outcome], actions[row]))
                outcome = env.step(self.actions.to_env(actions[row])[0])
            if outcome.terminated or outcome.truncated:
                index = len(outcomes)
                final = as_timesteps([outcome], actions[index : index + 1])
                totals = env.episode_return, env.episode_steps
                episode = Episode(*totals, outcome.terminated, env.crash, env.episode_info)
                position = self._envs.index(env) if self._once else index
                endings.append(Ending(index, final, outcome.terminated, episode, position))
                outcome = outcome if self._once else env.reset()
            outcomes.append(outcome)
        observations, masks, rewards, *_ = zip(*outcomes, strict=True)
        if endings or any(map(operator.is_not, masks, self._no_masks)):
            self.current = as_timesteps(outcomes, actions)
        else:
            self.current = Timesteps(
                batch_observations(observations),
                actions,
                np.array(rewards, np.float32),
                *self._usual,
            )
        if endings and self._once:
            going = np.delete(np.arange(len(actions)), [ending.row for ending in endings])
            self.current = self.current.select(going)
            self._play([self._playing[row] for row in going.tolist()])
        return endings
