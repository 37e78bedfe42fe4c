"""Chooses the adapter for a user's env, and joins several adapters into a `BatchedEnv`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from exarl_lite.config.settings import Settings
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.envs.many.joined import JoinedEnvs
from exarl_lite.envs.many.parallel import ParallelEnvAdapter
from exarl_lite.envs.many.rows import MultiRowAdapter
from exarl_lite.envs.many.vector import VectorEnvAdapter
from exarl_lite.envs.restarts import Restarts
from exarl_lite.envs.sharing.factory import EnvFactory
from exarl_lite.envs.single import SerialEnvs, SingleEnvAdapter
from exarl_lite.errors import UsageError


def adapt(
    env: Any,
    settings: Settings,
    label: str,
    max_steps: int | None,
    restarts: Restarts | None = None,
) -> EnvAdapter:
    """Attributes identify the kind of env, because a wrapper of any class may surround it."""
    arguments = env, settings, label, max_steps, restarts
    if callable(env.observation_space):
        return ParallelEnvAdapter(*arguments)
    if hasattr(env, "num_envs") and hasattr(env, "single_action_space"):
        return VectorEnvAdapter(*arguments)
    if hasattr(env, "num_envs") and hasattr(env, "step_wait"):
        raise UsageError(
            "The env is a VecEnv of Stable-Baselines3's kind. Name the single env and set "
            "envs_per_actor, or give a gymnasium.vector.VectorEnv."
        )
    return SingleEnvAdapter(*arguments)


def open_env(settings: Settings, label: str, max_steps: int | None, **kwargs: Any) -> EnvAdapter:
    """Open an env of which no other instance is expected."""
    instances = EnvFactory(settings, lambda _: None, several=False, kwargs=kwargs)
    return adapt(instances.build(), settings, label, max_steps)


def batch_envs(envs: Sequence[EnvAdapter]) -> BatchedEnv:
    if any(env.layout != envs[0].layout for env in envs):
        raise UsageError("env must build the same kind of env each time, and of the same size.")
    if single := [env for env in envs if isinstance(env, SingleEnvAdapter)]:
        return SerialEnvs(single)
    return JoinedEnvs([env for env in envs if isinstance(env, MultiRowAdapter)])
