"""The half of A3C and PPO that actors run: their heads, and sampling from the policy."""

from __future__ import annotations

import numpy as np

from exarl_lite import seeding
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.models import choosing
from exarl_lite.models.numpy_network import Outputs
from exarl_lite.models.planning import Head, plan_model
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
        self.block_length = settings.rollout_length
        self._sequence_length = settings.trajectory_length
        self._actions = Actions(spec.env.actions)
        self._rng = seeding.generator(settings.seed, seeding.Stream.EXPLORATION, actor)

    def begin_block(self, env_steps: int) -> None:
        """The policy's own spread is all the exploration there is."""

    def act(self, outputs: Outputs, action_mask: Array) -> tuple[Array, Array]:
        return choosing.sample(self._actions, outputs, action_mask, self._rng)

    def keeps_state(self, t: int, episode_step: Array) -> Array:
        return np.full(len(episode_step), t % self._sequence_length == 0)
