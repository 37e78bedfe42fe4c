"""Gymnasium envs as a `BatchedEnv`: each is guarded, and they step one after another."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exarl_lite.config.settings import EnvSettings
from exarl_lite.envs import spaces
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.batched import Ending, Episode, StartOver
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.guard import GuardedEnv, Outcome, as_timesteps
from exarl_lite.envs.loading import build_env, wrap_env
from exarl_lite.envs.observations import batch_observations
from exarl_lite.trajectory import Array, Timesteps


def guard(
    env: Any,
    settings: EnvSettings,
    label: str,
    max_steps: int | None,
    kind: Callable[..., GuardedEnv] = GuardedEnv,
) -> GuardedEnv:
    bins = settings.action_bins if settings.convert_action_type == "Discrete" else None
    parts = spaces.observation_parts(env.observation_space)
    actions = Actions(spaces.action_spec(env.action_space, bins))
    return kind(env, label, parts, actions, max_steps)


def open_env(settings: EnvSettings, label: str, max_steps: int | None, **kwargs: Any) -> GuardedEnv:
    return guard(wrap_env(build_env(settings, **kwargs), settings), settings, label, max_steps)


def time_limit(guarded: GuardedEnv) -> int | None:
    """The most steps of an episode, if the env or `n_steps` says."""
    own = getattr(getattr(guarded.env, "spec", None), "max_episode_steps", None)
    limit = min(own or math.inf, guarded.max_steps)
    return None if math.isinf(limit) else int(limit)


def describe(guarded: GuardedEnv) -> EnvDescription:
    """Call after a reset, which shows whether the env masks its actions."""
    threshold = getattr(getattr(guarded.env, "spec", None), "reward_threshold", None)
    return EnvDescription(
        tuple(guarded.parts),
        guarded.actions.spec,
        spaces.describe(guarded.env.observation_space),
        guarded.gave_mask and not guarded.actions.continuous,
        None if threshold is None else float(threshold),
    )


class SerialEnvs:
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

    def observations(self) -> list[Any]:
        return [env.observation for env in self._playing]

    def act_as_given(self, actions: list[Any]) -> None:
        self._given = actions

    def episode_steps(self) -> list[int]:
        return [env.episode_steps for env in self._playing]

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
                actions[row] = start_over(row.start, as_timesteps([outcome], actions[row]))
                outcome = env.step(self.actions.to_env(actions[row])[0])
            if outcome.terminated or outcome.truncated:
                index = len(outcomes)
                final = as_timesteps([outcome], actions[index : index + 1])
                totals = env.episode_return, env.episode_steps
                episode = Episode(*totals, outcome.terminated, env.crash, env.episode_info)
                endings.append(Ending(index, final, episode))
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
