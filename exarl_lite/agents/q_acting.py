"""The half of Q-learning that actors run: its heads, its exploration, and what it sends."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exarl_lite import seeding
from exarl_lite.buffers.trajectories import Windows
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.models.factory import Head, plan_model
from exarl_lite.models.numpy import distributions
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array

_LADDER_STEEPNESS = 7
_LONGEST_ROLLOUT = 256


def plan_q_model(settings: Settings, env: EnvDescription) -> ModelSpec:
    actions = Actions(env.actions)
    if actions.continuous:
        raise UsageError(
            f"{settings.agent} chooses among a finite set of actions, but the action space is a "
            "Box. Use A3C or PPO, or set convert_action_type to Discrete to bin it."
        )
    if settings.dueling:
        heads = {"advantage": Head(actions.width, gain=0.1), "state_value": Head(1, gain=0.1)}
    else:
        heads = {"q_values": Head(actions.width, gain=0.1)}
    return plan_model(settings, env, heads, value_rescaling=settings.value_rescaling)


def windows_of(settings: Settings) -> Windows:
    length = settings.trajectory_length
    stride = max(1, round(length * (1 - settings.trajectory_overlap)))
    if settings.model_type == "Attention":  # each layer reaches one memory further back
        return Windows(length, stride, settings.memory_length * len(settings.lstm_layers), False)
    return Windows(length, stride, settings.burn_in, settings.has_memory)


def rollout_length(settings: Settings) -> int:
    """Enough steps per env for one rollout to earn one fused call of updates."""
    steps = settings.update_block / settings.updates_per_step / settings.envs_per_actor
    return max(1, math.ceil(min(steps, _LONGEST_ROLLOUT) - 1e-9))


def exploration_rates(settings: Settings, env_steps: int, total_envs: int) -> Array:
    """The epsilon of every env of the run, after `env_steps` over all of them."""
    first, last = settings.epsilon, settings.epsilon_min
    progress = min(1.0, env_steps / settings.epsilon_decay_steps)
    if env_steps < settings.min_replay_size and not settings.warm_start:
        return np.ones(total_envs)
    if settings.epsilon_schedule == "ladder":  # Horgan et al. (2018)
        rungs = np.linspace(0, 1, total_envs) if total_envs > 1 else np.array([0.25])
        return first ** (1 + _LADDER_STEEPNESS * rungs)
    if settings.epsilon_schedule == "exponential":
        return np.full(total_envs, first * (last / first) ** progress)
    if settings.epsilon_schedule == "hyperbolic":
        return np.full(total_envs, 1 / (1 / first + (1 / last - 1 / first) * progress))
    return np.full(total_envs, first + (last - first) * progress)


class EpsilonGreedy:
    def __init__(self, settings: Settings, spec: ModelSpec, actor: int, actors: int) -> None:
        self.rollout_length = rollout_length(settings)
        self._settings, self._actor, self._actors = settings, actor, actors
        self._actions = Actions(spec.env.actions)
        self._windows = windows_of(settings)
        self._rng = seeding.generator(settings.seed, seeding.Stream.EXPLORATION, actor)
        self.state_interval = int(self._windows.stores_state)

    def begin_rollout(self, env_steps: int) -> None:
        """Each dimension of an action explores on its own."""
        envs = self._settings.envs_per_actor
        rates = exploration_rates(self._settings, env_steps, self._actors * envs)
        # Interleaved, so that a slow actor does not hold all of one end of the ladder.
        epsilon = rates[self._actor :: self._actors, None]
        shape = self.rollout_length, envs, self._actions.dimensions
        self._explores = self._rng.random(shape) < epsilon
        self._exploring_steps = set(self._explores.nonzero()[0].tolist())

    def act(self, t: int, outputs: Outputs, action_mask: Array) -> Array:
        action = distributions.greedy(self._actions, outputs, action_mask)
        if t in self._exploring_steps:
            at_random = distributions.at_random(self._actions, action_mask, self._rng)
            return np.where(self._explores[t], at_random, action)
        return action

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        return np.zeros(action.shape[:2], np.float32)

    def keeps_state(self, episode_step: Array) -> Array:
        return self._windows.needs_state(episode_step)
