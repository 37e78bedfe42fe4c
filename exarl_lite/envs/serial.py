"""Gymnasium envs as a `BatchedEnv`: each is guarded, and they step one after another."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.batched import Ending, Episode, StartOver, UnfinishedStep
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
        self.duration: Array | None = None
        self.crashed: list[Episode] = []
        self._under_way: tuple[list[Outcome], list[Ending], Array] | None = None

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        envs, self._once, self._under_way = self._envs[: len(seeds)], once, None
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
        endings: list[Ending] = []
        self.duration, self._under_way = None, (outcomes, endings, actions)
        try:
            given, self._given = self._given or self.actions.to_env(actions), None
            for env, action in zip(self._playing, given, strict=True):
                outcome = env.step(action)
                while outcome.episode_start:
                    outcome = self._start_over(len(outcomes), outcome, actions, start_over)
                if env.duration is not None:
                    if self.duration is None:
                        self.duration = np.ones(len(actions), np.float32)
                    self.duration[len(outcomes)] = env.duration
                if outcome.terminated or outcome.truncated:
                    endings.append(self._ending(len(outcomes), outcome, actions))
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
        except BaseException:
            self._take_crashed()
            raise
        self._under_way = None
        if endings and self._once:
            going = np.delete(np.arange(len(actions)), [ending.row for ending in endings])
            self.current = self.current.select(going)
            self._play([self._playing[row] for row in going.tolist()])
        return endings

    def _start_over(self, row: int, first: Outcome, actions: Array, choose: StartOver) -> Outcome:
        """The row's env has crashed, and has begun a new episode. Takes the first step of that."""
        self._take_crashed()
        rows = np.s_[row : row + 1]
        first_step = as_timesteps([first], self.current.previous_action[rows])
        self.current = _with_rows(self.current, rows, first_step)
        actions[rows] = choose(rows, first_step)
        return self._playing[row].step(self.actions.to_env(actions[rows])[0])

    def _ending(self, row: int, last: Outcome, actions: Array) -> Ending:
        env = self._playing[row]
        totals = env.episode_return, env.episode_steps
        episode = Episode(*totals, last.terminated, env.crash, env.episode_info)
        position = self._envs.index(env) if self._once else row
        final = as_timesteps([last], actions[row : row + 1])
        return Ending(row, final, last.terminated, episode, position)

    def _take_crashed(self) -> None:
        for env in self._playing:
            self.crashed += env.crashed
            env.crashed.clear()

    def unfinished_step(self) -> UnfinishedStep | None:
        if self._under_way is None:
            return None
        outcomes, endings, actions = self._under_way
        if endings and (row := endings[-1].row) == len(outcomes):  # its reset has not returned
            before = self.current.select(row)
            start = Outcome(list(before.observation), before.action_mask, episode_start=True)
            outcomes = [*outcomes, start]
        if not outcomes:
            return None
        rows = np.s_[: len(outcomes)]
        steps = _with_rows(self.current, rows, as_timesteps(outcomes, actions[rows]))
        return UnfinishedStep(np.arange(len(actions)) < len(outcomes), steps, list(endings))


def _with_rows(steps: Timesteps, rows: slice, new: Timesteps) -> Timesteps:
    steps = steps.map(np.copy)
    for array, values in zip(steps.arrays(), new.arrays(), strict=True):
        array[rows] = values
    return steps
