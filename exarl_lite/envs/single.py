"""Gymnasium's single `Env`: its adapter, and a batch of such envs that step one after another."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.config.settings import EnvLayout
from exarl_lite.envs import interface
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Ending, Episode, StartOver, UnfinishedStep
from exarl_lite.envs.fmu.env import FMU
from exarl_lite.envs.info import DURATION, INITIAL_ACTION, Totals, add, numbers_in
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.envs.observations import LARGEST_FLOAT32, Part, batch_observations, is_short_vector
from exarl_lite.envs.solver.env import Solver
from exarl_lite.trajectory import Array, Timesteps


class Outcome(NamedTuple):
    """What an env gave for a reset or a step."""

    observation: list[Array]
    action_mask: Array
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    episode_start: bool = False


_SEQUENCES = (tuple, list)
_THE_ROW = np.ones(1, bool)
_new_outcome = functools.partial(tuple.__new__, Outcome)  # faster than Outcome(...)


class SingleEnvAdapter(EnvAdapter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.episode_steps = self._episode = 0
        self.observation: Any = None  # the latest, as the env gave it
        self.info: Any = {}  # of the latest step
        self.duration: float | None = None  # of the latest decision, if the env reported one
        self.initial_action: Array | None = None
        self._nests = self.actions.spec.form is not None

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        is_solver = any(isinstance(layer, Solver | FMU) for layer in interface.layers(env))
        layout = EnvLayout(one_per_actor=is_solver, is_solver=is_solver)
        return env.observation_space, env.action_space, layout

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self._short_vector = parts[0].shape if is_short_vector(parts) else None
        self._short_dtype = np.dtype(parts[0].dtype)

    def _where(self) -> str:
        return f"{self._label}, step {self.episode_steps} of episode {self._episode}"

    def reset(self, seed: int | None = None) -> Outcome:
        self._episode += 1
        self._reset_with_restarts(seed)
        return self._latest

    def _reset(self, seed: int | None) -> None:
        self.episode_steps, self._return = 0, 0.0
        self._totals: Totals = {}
        self.observation, info = self._reset_env(seed)
        if not isinstance(info, (dict, Mapping)):
            raise interface.old_interface(interface.OLD_RESET)
        self._learn_precision(self.observation)
        if self.control.rate:
            self.initial_action = self._read_initial_action(info.get(INITIAL_ACTION))
        if self.measures is not None:
            self.measures.clear()
        read = self._read_row(self.observation, info, False, self._mask_method)
        self._latest = _new_outcome((*read, 0.0, False, False, True))

    def episode(self, terminated: bool) -> Episode:
        own, crashed = self.measures, self.crash is not None
        sums = {} if own is None else own.of_episode(slice(1), crashed=crashed)
        return Episode(self._return, self.episode_steps, terminated, self.crash, self._totals, sums)

    def step(self, action: Any) -> Outcome:
        """If the env must be replaced instead, this returns the first outcome of a new episode."""
        decisions = self.episode_steps
        if (watcher := self.watcher) is not None:
            if watcher.must_move(self):
                return self.reset(self._seed)
            watcher.before(self, "step")
        if self.measures is not None:
            self.measures.begin_decision(_THE_ROW, np.asarray(action), _THE_ROW & (decisions > 0))
        try:
            outcome = self._step(action, self.max_steps) if self.repeat == 1 else self._hold(action)
        except (Exception, SystemExit) as error:
            survives, self.info, self.duration = self._survives(error), {}, None
            if survives and self._penalty is not None:
                self._return += self._penalty
                return Outcome(*self._latest[:2], self._penalty, terminated=True)
            if self.episode_steps > decisions:  # otherwise the env was never called
                self.crashed.append(self.episode(terminated=False)._replace(length=decisions))
            if not survives:
                raise
            return self.reset()
        if watcher is not None:
            watcher.after(self, "step")
        self._latest = outcome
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
            if self.gave_mask and not self._still_legal(np.array([action]), mask[None])[0]:
                outcome = outcome._replace(truncated=self.episode_steps >= self.max_steps)
                break
        if any(x is not None for x in durations):
            self.duration = sum(1.0 if x is None else x for x in durations) / self.repeat
        return outcome._replace(reward=self._reward(total))

    def _step(self, action: Any, max_steps: float) -> Outcome:
        """This avoids `_call` and other helpers, since each call slows a fast env noticeably."""
        self.before_step()
        meter = self.meter
        if meter.steps >= meter.limit:
            raise OutOfSteps
        meter.steps += 1
        self.episode_steps += 1
        try:
            output = self.env.step(self.actions.nested(action) if self._nests else action)
        except Exception as error:
            self._explain(error, "step")
            raise
        if not isinstance(output, _SEQUENCES) or len(output) != 5:
            raise interface.old_interface(interface.OLD_STEP)
        observation, reward, terminated, truncated, info = output
        if type(reward) is not float or not abs(reward) <= LARGEST_FLOAT32:
            reward = self._reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = self._flag("terminated", terminated)
            truncated = self._flag("truncated", truncated)
        truncated = not terminated and (truncated or self.episode_steps >= max_steps)
        if (  # the fast path, for a short vector with no action mask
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
            method = None if terminated else self._mask_method
            arrays, mask = self._read_row(observation, info, terminated or truncated, method)
        self.duration = None
        if type(info) is not dict or info:
            if isinstance(info, (dict, Mapping)) and DURATION in info:
                self.duration = self._duration(info[DURATION])
            for key, value in numbers_in(info):
                add(self._totals, key, value, 1, value, value, value)
                add(meter.info, key, value, 1, value, value, value)
        if self.measures is not None:
            rows = [x[None] for x in arrays]
            self.measures.add_step(_THE_ROW, rows, lambda: dict(numbers_in(info, huge_too=True)))
        self._return += reward
        self.observation, self.info = observation, info
        return _new_outcome((arrays, mask, reward, terminated, truncated, False))


def as_timesteps(outcomes: Sequence[Outcome], previous_action: Array) -> Timesteps:
    observations, masks, rewards, _, _, starts = zip(*outcomes, strict=True)
    return Timesteps(
        batch_observations(observations),
        previous_action,
        np.array(rewards, np.float32),
        np.array(starts),
        np.array(masks),
    )


class SerialEnvs(BatchedEnv):
    """After a reset with `once`, a row is removed from `current` when its episode has ended."""

    def __init__(self, envs: Sequence[SingleEnvAdapter]) -> None:
        super().__init__(envs)
        self._envs = envs
        self._under_way: tuple[list[Outcome], list[Ending], Array] | None = None

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        envs, self._once, self._under_way = self._envs[: len(seeds)], once, None
        outcomes = [env.reset(seed) for env, seed in zip(envs, seeds, strict=True)]
        no_action = np.zeros((len(envs), self.actions.dimensions), self.actions.dtype)
        self.current = as_timesteps(outcomes, no_action)
        self._activate(envs)

    @property
    def step_cost(self) -> int:
        return len(self._active) * self._envs[0].repeat

    def driven_rows(self) -> Sequence[int]:
        return range(len(self.current.episode_start))

    def observations(self) -> list[Any]:
        return [env.observation for env in self._active]

    def episode_steps(self) -> list[int]:
        return [env.episode_steps for env in self._active]

    def info_of(self, row: int) -> dict[str, float]:
        return dict(numbers_in(self._envs[row].info))

    def excess_of(self, row: int) -> Array:
        measures = self._envs[row].measures
        return np.zeros(0) if measures is None else measures.excess[0]

    def initial_action(self, row: int) -> Array | None:
        return self._envs[row].initial_action

    def _activate(self, envs: Sequence[SingleEnvAdapter]) -> None:
        self._active = envs
        # Most steps share these `episode_start` and `action_mask` arrays. Nothing writes to them.
        self._no_masks = [env.actions.all_legal for env in envs]
        self._usual = np.zeros(len(envs), bool), np.array(self._no_masks)

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        outcomes: list[Outcome] = []
        endings: list[Ending] = []
        self.duration, self._under_way = None, (outcomes, endings, actions)
        given, self._given = self._given or self.actions.to_env(actions), None
        for env, action in zip(self._active, given, strict=True):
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
        observations, masks, rewards, _, _, _ = zip(*outcomes, strict=True)
        if endings or any(map(operator.is_not, masks, self._no_masks)):
            self.current = as_timesteps(outcomes, actions)
        else:
            self.current = Timesteps(
                batch_observations(observations),
                actions,
                np.array(rewards, np.float32),
                *self._usual,
            )
        self._under_way = None
        if endings and self._once:
            going = np.delete(np.arange(len(actions)), [ending.row for ending in endings])
            self.current = self.current.select(going)
            self._activate([self._active[row] for row in going.tolist()])
        return endings

    def _start_over(self, row: int, first: Outcome, actions: Array, choose: StartOver) -> Outcome:
        """Take the first step of the episode that a row's new env has begun."""
        rows = np.s_[row : row + 1]
        first_step = as_timesteps([first], self.current.previous_action[rows])
        self.current = _with_rows(self.current, rows, first_step)
        actions[rows] = choose(rows, first_step)
        return self._active[row].step(self.actions.to_env(actions[rows])[0])

    def _ending(self, row: int, last: Outcome, actions: Array) -> Ending:
        env = self._active[row]
        position = self._envs.index(env) if self._once else row
        final = as_timesteps([last], actions[row : row + 1])
        return Ending(row, final, last.terminated, env.episode(last.terminated), position)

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
