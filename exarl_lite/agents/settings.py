"""The settings of replay, of rollouts and of exploration."""

from __future__ import annotations

from typing import Annotated

from exarl_lite.config.settings import (
    Section,
    Settings,
    fixed_key,
    key,
)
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

# The top of the ladder. Horgan et al.'s 0.4 leaves most of a few envs nearly greedy.
LADDER_EPSILON = 0.7
STEPS_PER_SEQUENCE = 16  # what each of batch_size stands for, with whole episodes


class ReplaySettings(Section):
    buffer: Annotated[
        str, *one_of("ReplayBuffer", "PrioritizedReplayBuffer", "TrajectoryBuffer")
    ] = fixed_key(
        "PrioritizedReplayBuffer",
        "ReplayBuffer samples uniformly; PrioritizedReplayBuffer and TrajectoryBuffer by priority.",
    )
    buffer_capacity: Count = key(100_000, "Env steps kept in replay.")
    min_replay_size: CountOrZero = key(1000, "Random env steps before learning.")
    updates_per_step: Positive = key(0.5, "Updates per env step, at any rank count.")
    update_block: Count = key(32, "Updates fused into one compiled call.")
    prefetch: bool | None = key(None, "Sample the next batches during an update. Unset: on a GPU.")
    return_steps: Count = key(5, "The n of n-step returns.")
    target_update_interval: Count = key(100, "Updates between target updates.")
    weights_interval: Count | None = key(
        None,
        "Under async, updates before an actor is sent new weights. Unset: target_update_interval.",
    )
    tau: FractionAboveZero = key(1.0, "Online share in a target update; 1 copies.")
    burn_in: CountOrZero = fixed_key(8, "Steps before a sequence that only warm the state.")
    trajectory_overlap: FractionBelowOne = fixed_key(
        0.5, "Share of a sequence's steps that the next one repeats."
    )
    priority_exponent: Fraction = key(0.6, "Sampling follows priority to this power.")
    importance_exponent: Fraction = key(0.5, "1 undoes all of priority's bias.")
    priority_max_share: Fraction = key(
        0.9, "A sequence's priority: this much of its largest error, the rest mean."
    )


class EpsilonSettings(Section):
    epsilon_schedule: Annotated[str, *one_of("linear", "exponential", "hyperbolic", "ladder")] = (
        key(
            "linear",
            "linear, exponential or hyperbolic decay, or a ladder of one rate per env.",
        )
    )
    epsilon: Fraction = key(1.0, "Chance of a random action at first, or at the ladder's top.")
    epsilon_min: Fraction = key(0.05, "Where the decay ends.")
    epsilon_decay_steps: Count = key(10_000, "Env steps that the decay takes.")


class NoiseSettings(Section):
    initial_noise: Positive | None = fixed_key(
        None,
        "Standard deviation of the first Box actions, as a share of half their range. Unset: a "
        "warm_start's own; 0.1 with a teacher or demonstrations; else uniform before replay "
        "learns, and then 1.",
    )


class ReplayNoiseSettings(Section):
    noise_correlation: FractionBelowOne = key(
        0.0, "Of the exploration's noise from one step to the next, such as 0.9."
    )


class AddedNoiseSettings(Section):
    action_noise: NonNegative = key(
        0.2, "Standard deviation of the noise on actions after min_replay_size, in half ranges."
    )


class RolloutSettings(Section):
    rollout_length: Count = key(16, "Steps per env between sends.")
    gae_lambda: Fraction = key(0.95, "The lambda of GAE (PPO) or V-trace (A3C).")


class MinibatchSettings(Section):
    epochs: Count = key(10, "Passes over each round of rollouts.")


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


SECTIONS: dict[str, type[Section]] = {
    "Replay": ReplaySettings,
    "Exploration by epsilon": EpsilonSettings,
    "Exploration of Box actions": NoiseSettings,
    "Exploration of Box actions, with replay": ReplayNoiseSettings,
    "Exploration by added noise": AddedNoiseSettings,
    "Rollouts": RolloutSettings,
    "Minibatches": MinibatchSettings,
}


def agent_settings(settings: Settings) -> AgentSettings:
    assert isinstance(settings, AgentSettings)
    return settings
