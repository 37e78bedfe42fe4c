"""Gymnasium envs as a `BatchedEnv`: each is guarded, and they step one after another."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite import references
from exarl_lite.config.settings import EnvSettings
from exarl_lite.envs import info as info_numbers
from exarl_lite.envs import interface
from exarl_lite.envs.actions import find_mask
from exarl_lite.envs.adapter import EnvAdapter, cause_of
from exarl_lite.envs.batched import Ending, Episode, StartOver, UnfinishedStep
from exarl_lite.envs.info import numbers_in
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.envs.observations import (
    LARGEST_FLOAT32,
    Part,
    batch_observations,
    is_short_vector,
    read_observation,
)
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array, Timesteps


class Outcome(NamedTuple):
    """What an env gave for a reset or a step."""

    observation: list[Array]
    action_mask: Array
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    episode_start: bool = False


_new_outcome = functools.partial(tuple.__new__, Outcome)  # which skips a call in Python


class SingleEnvAdapter(EnvAdapter):
    def __init__(self, env: Any, settings: EnvSettings, label: str, max_steps: int | None) -> None:
        super().__init__(env, settings, label, max_steps)
        self.episode_steps = 0
        self.episode_return = 0.0
        self.episode_info: info_numbers.Totals = {}
        self.observation: Any = None  # the latest, as the env gave it
        self.info: Any = {}  # of the latest step
        self.duration: float | None = None  # of the latest decision, if the env reported any
        self._episode = 0
        self._looked_at: Any = None
        self._mask_method: Callable[[], Any] | None = None
        self._nests = self.actions.spec.form is not None

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self._short_vector = parts[0].shape if is_short_vector(parts) else None
        self._short_dtype = np.dtype(parts[0].dtype)

    def reset(self, seed: int | None = None) -> Outcome:
        self._episode += 1
        return self._watched_reset(self._reset, seed)

    def _reset(self, seed: int | None) -> Outcome:
        self.episode_steps, self.episode_return = 0, 0.0
        self.episode_info, self.crash = {}, None
        if seed is not None and not references.takes_keyword(self.env.reset, "seed"):
            raise interface.old_interface("reset takes no seed")
        if self._looked_at is not self.env:
            self._looked_at = self.env
            self._mask_method = None if self.actions.continuous else interface.mask_method(self.env)
        self.before_reset()
        try:
            answer = self.env.reset() if seed is None else self.env.reset(seed=seed)
        except Exception as error:
            self._explain(error, "reset")
            raise
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            raise interface.old_interface("reset returns no (observation, info) pair")
        self.observation = answer[0]
        self._learn_precision(self.observation)
        return Outcome(*self._read(*answer, False, False), episode_start=True)

    def step(self, action: Any) -> Outcome:
        """An env that has had to move to another process gives a new episode's first outcome."""
        decisions = self.episode_steps
        if (watcher := self.watcher) is not None:
            if watcher.must_move(self):
                return self.reset(self._seed)
            before = watcher.before(self, "step")
        try:
            outcome = self._step(action, self.max_steps) if self.repeat == 1 else self._hold(action)
        except (Exception, SystemExit) as error:
            if self.episode_steps > decisions:  # or else the env was never called
                so_far = self.episode_return, decisions
                self.crashed.append(Episode(*so_far, False, cause_of(error), self.episode_info))
            raise
        if watcher is not None:
            watcher.after(self, "step", before)
        return outcome

    def _hold(self, action: Any) -> Outcome:
        decisions, total = self.episode_steps, 0.0
        durations: list[float | None] = []
        for left in reversed(range(self.repeat)):
            self.episode_steps = decisions
            outcome = self._step(copy.copy(action), math.inf if left else self.max_steps)
            total, mask = total + outcome.reward, outcome.action_mask
            durations.append(self.duration)
            if outcome.terminated or outcome.truncated:
                break
            if self.gave_mask and not self.still_legal(np.array([action]), mask[None])[0]:
                outcome = outcome._replace(truncated=self.episode_steps >= self.max_steps)
                break
        if any(x is not None for x in durations):
            self.duration = sum(1.0 if x is None else x for x in durations) / self.repeat
        return outcome._replace(reward=self._reward(total))

    def _step(self, action: Any, max_steps: float) -> Outcome:
        self.before_step()
        meter = self.meter
        if meter.steps >= meter.limit:
            raise OutOfSteps
        meter.steps += 1
        self.episode_steps += 1
        try:
            answer = self.env.step(self.actions.nested(action) if self._nests else action)
        except Exception as error:
            self._explain(error, "step")
            raise
        if not isinstance(answer, (tuple, list)) or len(answer) != 5:
            raise interface.old_interface("step does not return five values")
        observation, reward, terminated, truncated, info = answer
        if type(reward) is not float or not -LARGEST_FLOAT32 <= reward <= LARGEST_FLOAT32:
            reward = self._reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = (
                self._flag("terminated", terminated),
                self._flag("truncated", truncated),
            )
        truncated = not terminated and (truncated or self.episode_steps >= max_steps)
        if (  # the commonest case, in which a fast env costs less than reading it the long way
            type(observation) is np.ndarray
            and observation.shape == self._short_vector
            and observation.dtype is self._short_dtype
            and type(info) is dict
            and "action_mask" not in info
            and self._mask_method is None
            and math.hypot(*observation.tolist()) <= LARGEST_FLOAT32
        ):
            arrays, mask = [observation.copy()], self.actions.all_legal
        else:
            arrays, mask = self._read(observation, info, terminated, truncated)
        self.duration = None
        if type(info) is not dict or info:
            if isinstance(info, (dict, Mapping)) and info_numbers.DURATION in info:
                self.duration = self._duration(info[info_numbers.DURATION])
            for key, value in info_numbers.numbers_in(info):
                info_numbers.add(self.episode_info, key, value, 1, value)
                info_numbers.add(meter.info, key, value, 1, value)
        self.episode_return += reward
        self.observation, self.info = observation, info
        return _new_outcome((arrays, mask, reward, terminated, truncated, False))

    def _where(self) -> str:
        return f"{self._label}, step {self.episode_steps} of episode {self._episode}"

    def _read(
        self, observation: Any, info: Any, terminated: bool, truncated: bool
    ) -> tuple[list[Array], Array]:
        mask, ended = find_mask(info, observation), terminated or truncated
        if mask is None and self._mask_method is not None and not terminated:
            mask = self._mask_method()
        self.gave_mask |= mask is not None
        try:
            arrays = read_observation(self.parts, observation)
            return arrays, self.actions.read_mask(mask, must_allow=not ended)
        except EnvOutputError as error:
            raise self.fault(str(error), error.kind) from None


def as_timesteps(outcomes: Sequence[Outcome], previous_action: Array) -> Timesteps:
    """The outcomes of several envs as one batch, (envs, ...)."""
    observations, masks, rewards, _, _, starts = zip(*outcomes, strict=True)
    return Timesteps(
        batch_observations(observations),
        previous_action,
        np.array(rewards, np.float32),
        np.array(starts),
        np.array(masks),
    )


class SerialEnvs:
    copies = 1
    playing: Array | None = None  # with `once`, a row leaves when its episode has ended

    def __init__(self, envs: Sequence[SingleEnvAdapter]) -> None:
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

    def _play(self, envs: Sequence[SingleEnvAdapter]) -> None:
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
