"""Several envs stepped together, each starting over as its episode ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.config.settings import Settings
from exarl_lite.envs import spaces
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.guard import GuardedEnv, as_timesteps
from exarl_lite.envs.loading import make_env
from exarl_lite.trajectory import Array, Timesteps


class Ending(NamedTuple):
    env: int
    final_step: Timesteps  # (1, ...)
    terminated: bool
    episode_return: float
    length: int


def open_env(settings: Settings, label: str, max_steps: int | None, **kwargs: Any) -> GuardedEnv:
    env = make_env(settings.env, settings.env_kwargs | kwargs, settings.env_wrappers)
    bins = settings.action_bins if settings.convert_action_type == "Discrete" else None
    parts = spaces.observation_parts(env.observation_space)
    actions = Actions(spaces.action_spec(env.action_space, bins))
    return GuardedEnv(env, label, parts, actions, max_steps)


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


class EnvGroup:
    def __init__(self, envs: Sequence[GuardedEnv], seeds: Sequence[int]) -> None:
        self.envs = envs
        self.actions = envs[0].actions
        outcomes = [env.reset(seed) for env, seed in zip(envs, seeds, strict=True)]
        no_action = np.zeros((len(envs), self.actions.dimensions), self.actions.dtype)
        self.current = as_timesteps(envs, outcomes, no_action)

    def step(self, actions: Array) -> list[Ending]:
        """Move `current` on by one step, and return the episodes that this ended."""
        outcomes, endings = [], []
        env_actions = self.actions.to_env(actions)
        for index, env in enumerate(self.envs):
            outcome = env.step(env_actions[index])
            if outcome.terminated or outcome.truncated:
                final = as_timesteps([env], [outcome], actions[index : index + 1])
                endings.append(
                    Ending(index, final, outcome.terminated, env.episode_return, env.episode_steps)
                )
                outcome = env.reset()
            outcomes.append(outcome)
        self.current = as_timesteps(self.envs, outcomes, actions)
        return endings
