"""What a workflow needs of an agent: a way to act and a way to learn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.trajectory import Array, Arrays, Trajectory


class Behaviour(Protocol):
    """How one actor acts while training. It runs on NumPy alone."""

    rollout_length: int  # steps per env between sends
    state_interval: int  # the learner may need the state that enters every so many; 0: none

    def begin_rollout(self, env_steps: int) -> None:
        """`env_steps` counts over all actors; schedules follow it."""

    def act(self, t: int, outputs: Outputs, action_mask: Array) -> Array:
        """The actions for step `t` of the rollout, (envs, dimensions)."""

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        """Of a whole rollout's actions, (envs, time). `outputs` has an entry per step."""

    def keeps_state(self, episode_step: Array) -> Array:
        """(envs, time): whether the learner needs the state that entered each step."""


class Learner(Protocol):
    @property
    def updates(self) -> int:
        """Optimizer steps so far."""

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None:
        """Make whatever updates are due for the rollouts so far. All learners call it at once."""

    def snapshot(self) -> Snapshot:
        """The latest weights, for actors to collect with."""

    def policy(self) -> Snapshot:
        """The weights to evaluate and to save."""

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call."""

    def start_from(self, policy: Snapshot) -> None:
        """Begin a new run with the weights of a saved policy."""

    def get_state(self) -> dict[str, Array]:
        """All that the learners have in common, for a checkpoint."""

    def set_state(self, stored: Mapping[str, Array]) -> None: ...

    def get_replay(self) -> Arrays:
        """The experience that this learner alone holds."""

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """Take this learner's share of what any number of learners held."""
