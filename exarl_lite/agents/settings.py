"""The settings of replay, of rollouts and of exploration."""

from __future__ import annotations

from typing import Annotated

from exarl_lite.config.sections import Section, fixed
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import (
    Count,
    CountOrZero,
    Fraction,
    FractionAboveZero,
    FractionBelowOne,
    NonNegative,
    Positive,
    one_of,
)

LADDER_EPSILON = 0.7  # Horgan et al.'s 0.4 would leave most of a few envs nearly greedy
STEPS_PER_SEQUENCE = 16  # with whole episodes, a batch has batch_size times this many steps
_BUFFERS = ("ReplayBuffer", "PrioritizedReplayBuffer", "TrajectoryBuffer")
_SCHEDULES = ("linear", "exponential", "hyperbolic", "ladder")


class ReplaySettings(Section):
    """Replay"""

    buffer: Annotated[str, *one_of(*_BUFFERS)] = fixed("PrioritizedReplayBuffer")
    """ReplayBuffer samples uniformly, PrioritizedReplayBuffer and TrajectoryBuffer by priority."""
    buffer_capacity: Count = 100_000
    """How many env steps replay keeps."""
    min_replay_size: CountOrZero = 1000
    """How many env steps are collected before learning begins."""
    updates_per_step: Positive = 0.5
    """Updates per env step, for agents with replay. Raise it if the simulator is slow. ModelBased
    raises its default by up to twice in a short run."""
    update_block: Count = 32
    """How many updates run in one compiled call."""
    prefetch: bool | None = None
    """Sample the next batches during an update. If unset, that happens only on a GPU."""
    return_steps: Count = 5
    """The n of n-step returns."""
    target_update_interval: Count = 100
    """The target network moves once in this many updates."""
    weights_interval: Count | None = None
    """Under async, actors get new weights after this many updates. If unset, it is
    `target_update_interval`."""
    tau: FractionAboveZero = 1.0
    """How far the target network moves towards the online network each time. 1 copies it."""
    burn_in: CountOrZero = fixed(8)
    """How many steps before a sequence are run only to refresh the core's state."""
    trajectory_overlap: FractionBelowOne = fixed(0.5)
    """The share of a sequence's steps that the next sequence repeats."""
    priority_exponent: Fraction = 0.6
    """The chance of being sampled is proportional to the priority raised to this power."""
    importance_exponent: Fraction = 0.5
    """The exponent of the importance weights. 1 removes all the bias that priorities cause."""
    priority_max_share: Fraction = 0.9
    """A sequence's priority mixes its largest and mean errors. This is the largest's weight."""


class EpsilonSettings(Section):
    """Exploration by epsilon"""

    epsilon_schedule: Annotated[str, *one_of(*_SCHEDULES)] = "linear"
    """How epsilon decays: linear, exponential or hyperbolic. ladder gives each env a fixed one."""
    epsilon: Fraction = 1.0
    """The chance of a random action at the start. On a ladder, it is the highest env's chance."""
    epsilon_min: Fraction = 0.05
    """The chance of a random action once the decay has ended."""
    epsilon_decay_steps: Count = 10_000
    """How many env steps the decay takes."""


class NoiseSettings(Section):
    """Exploration noise"""

    initial_noise: Positive | None = fixed(None)
    """The standard deviation of the first continuous actions, as a share of half their range. Try
    0.1 if wild actions would harm the plant. If unset, they may cover the whole range."""


class ReplayNoiseSettings(Section):
    """Exploration noise"""

    noise_correlation: FractionBelowOne = 0.0
    """With replay, the correlation of the noise from one step to the next, such as 0.9."""


class AddedNoiseSettings(Section):
    """Exploration noise"""

    action_noise: NonNegative = 0.2
    """The standard deviation of the noise that TD3, DDPG and ModelBased add, as a share of half the
    range."""


class SmoothingSettings(Section):
    """Smoothing of Box actions"""

    action_smoothing: NonNegative = 0.08
    """The weight on changes of the action, as a share of a usual step's cost. Raise it for a calmer
    actuator. 0 lets the policy chatter."""


class RolloutSettings(Section):
    """Rollouts"""

    rollout_length: Count = 16
    """How many steps each env takes before they are sent to the learner."""
    gae_lambda: Fraction = 0.95
    """The lambda of GAE in PPO, and of V-trace in A3C."""


class MinibatchSettings(Section):
    """Minibatches"""

    epochs: Count = 10
    """How many passes the learner makes over each round of rollouts."""


class AgentSettings(
    MinibatchSettings,
    RolloutSettings,
    AddedNoiseSettings,
    ReplayNoiseSettings,
    NoiseSettings,
    EpsilonSettings,
    ReplaySettings,
    Settings,
):
    """Every run's settings are of this class, whichever of its sections the agent uses."""


def agent_settings(settings: Settings) -> AgentSettings:
    assert isinstance(settings, AgentSettings)
    return settings
