"""What a workflow needs of an agent: a way to act and a way to learn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy_network import Outputs
from exarl_lite.models.replicas import Replicas
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Stored, Trajectory


class Post(NamedTuple):
    """Where in a run a learner stands."""

    actors: int  # of the whole run; `replicas.share` of them are this learner's
    replicas: Replicas
    stopwatch: Stopwatch


class Behaviour(Protocol):
    """How one actor acts while training. It runs on NumPy alone."""

    block_length: int  # steps per env between sends
    state_interval: int  # the learner may need the state that enters every so many; 0: none

    def begin_block(self, env_steps: int) -> None:
        """`env_steps` counts over all actors; schedules follow it."""

    def act(self, t: int, outputs: Outputs, action_mask: Array) -> Array:
        """The actions for step `t` of the block, (envs, dimensions)."""

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        """Of a whole block's actions, (envs, time). `outputs` has an entry per step."""

    def keeps_state(self, episode_step: Array) -> Array:
        """(envs, time): whether the learner needs the state that entered each step of the block."""


class Learner(Protocol):
    @property
    def updates(self) -> int:
        """Optimizer steps so far."""

    def add(self, actor: int, trajectory: Trajectory) -> None: ...

    def learn(self) -> None:
        """Make whatever updates are due for the blocks so far. All learners call it at once."""

    def snapshot(self) -> Snapshot:
        """The latest weights, for actors to collect with."""

    def policy(self) -> Snapshot:
        """The weights to evaluate and to save."""

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call."""

    def start_from(self, policy: Snapshot) -> None:
        """Begin a new run with the weights of a saved policy."""

    def stored(self) -> dict[str, Array]:
        """All that the learners have in common, for a checkpoint."""

    def restore(self, stored: Mapping[str, Array]) -> None: ...

    def stored_replay(self) -> Stored:
        """The experience that this learner alone holds."""

    def restore_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """Take this learner's share of what any number of learners held."""
