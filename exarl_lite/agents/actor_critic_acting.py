"""The half of A3C and PPO that actors run: their heads, and sampling from the policy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exarl_lite import seeding
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.models.factory import Head, plan_model
from exarl_lite.models.numpy import distributions
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array


def plan_actor_critic(settings: Settings, env: EnvDescription) -> ModelSpec:
    actions = Actions(env.actions)
    undecided = Head(actions.width, gain=0.01)  # so that every action starts about as likely
    if actions.continuous:
        heads = {"mean": undecided, "log_std": Head(actions.width, constant=True)}
    else:
        heads = {"logits": undecided}
    return plan_model(settings, env, heads | {"value": Head(1)}, value_rescaling=False)


class Sampling:
    def __init__(self, settings: Settings, spec: ModelSpec, actor: int, actors: int) -> None:
        self.rollout_length = settings.rollout_length
        self.state_interval = settings.trajectory_length
        self._envs = settings.envs_per_actor
        self._actions = Actions(spec.env.actions)
        self._rng = seeding.generator(settings.seed, seeding.Stream.EXPLORATION, actor)

    def begin_rollout(self, env_steps: int) -> None:
        """The policy's own spread is all the exploration there is."""
        self._noise = distributions.noise(
            self._actions, (self.rollout_length, self._envs), self._rng
        )

    def act(self, t: int, outputs: Outputs, action_mask: Array) -> Array:
        return distributions.sample(self._actions, outputs, action_mask, self._noise[t])

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        heads = outputs[0].keys() - {"value"}
        stacked = {name: np.array([x[name] for x in outputs]).swapaxes(0, 1) for name in heads}
        return distributions.log_prob(self._actions, stacked, action_mask, action)

    def keeps_state(self, episode_step: Array) -> Array:
        keeps = np.zeros(episode_step.shape, bool)
        keeps[:, :: self.state_interval] = True
        return keeps
