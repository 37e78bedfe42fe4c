"""What a workflow needs of an agent: a way to act and a way to learn."""

from __future__ import annotations

from typing import Protocol

from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy_network import Outputs
from exarl_lite.trajectory import Array, Trajectory


class Behaviour(Protocol):
    """How one actor acts while training. It runs on NumPy alone."""

    block_length: int  # steps per env between sends

    def begin_block(self, env_steps: int) -> None:
        """`env_steps` counts over all actors; schedules follow it."""

    def act(self, outputs: Outputs, action_mask: Array) -> tuple[Array, Array]:
        """The actions, (envs, dimensions), and their log-probabilities, (envs,)."""

    def keeps_state(self, t: int, episode_step: Array) -> Array:
        """For each env, whether the learner needs the state that enters step `t` of the block."""


class Learner(Protocol):
    @property
    def updates(self) -> int:
        """Optimizer steps so far."""

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None:
        """Make whatever updates are due for the blocks added so far."""

    def snapshot(self) -> Snapshot:
        """The latest weights, for actors to collect with."""

    def policy(self) -> Snapshot:
        """The weights to evaluate and to save."""

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call."""
