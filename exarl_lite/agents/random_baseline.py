"""The `random` workflow: uniformly random legal actions, and nothing learned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite import seeding
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.models.factory import plan_model
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy import distributions
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array, Arrays, Trajectory


def plan_no_model(settings: Settings, env: EnvDescription) -> ModelSpec:
    bare = Settings(dense=(), conv_layers=(), normalize_observations=False)
    return plan_model(bare, env, {}, value_rescaling=False)


class AtRandom:
    rollout_length = 32
    state_interval = 0

    def __init__(self, settings: Settings, spec: ModelSpec, actor: int, actors: int) -> None:
        self._actions = Actions(spec.env.actions)
        self._rng = seeding.generator(settings.seed, seeding.Stream.EXPLORATION, actor)

    def begin_rollout(self, env_steps: int) -> None:
        """It has no schedule."""

    def act(self, t: int, outputs: Outputs, action_mask: Array) -> Array:
        return distributions.at_random(self._actions, action_mask, self._rng)

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        return np.zeros(action.shape[:2], np.float32)

    def keeps_state(self, episode_step: Array) -> Array:
        return np.zeros(episode_step.shape, bool)


class NoLearner:
    """A `Learner` with no weights, no replay and nothing to store."""

    updates = 0

    def __init__(self, statistics_size: int) -> None:
        self._snapshot = Snapshot(0, np.zeros(0, np.float32), np.ones(statistics_size, np.float32))

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None: ...

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def policy(self) -> Snapshot:
        return self._snapshot

    def take_metrics(self) -> dict[str, float]:
        return {}

    def start_from(self, policy: Snapshot) -> None: ...

    def get_state(self) -> dict[str, Array]:
        return {}

    def set_state(self, stored: Mapping[str, Array]) -> None: ...

    def get_replay(self) -> Arrays:
        return {}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None: ...
