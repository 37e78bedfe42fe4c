"""The settings of replay, of rollouts and of exploration, and the rules between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Annotated, Any

from exarl_lite.config.consistency import NO_MEMORY, Rules
from exarl_lite.config.settings import (
    DEFAULT_TOTAL_STEPS,
    STOP_RULES,
    LearningSettings,
    ModelSettings,
    Section,
    Settings,
    fixed_key,
    key,
)
from exarl_lite.config.values import (
    AUTO,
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
_TAUGHT_LADDER, _TAUGHT_NOISE = 0.2, 0.1
STEPS_PER_SEQUENCE = 16  # what each of batch_size stands for, with whole episodes
_OF_WINDOWS = (
    "trajectory_overlap",
    "priority_exponent",
    "importance_exponent",
    "priority_max_share",
)
_USUAL_SPAN = ModelSettings().memory_length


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


class ReplayRules(Rules):
    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        if "min_replay_size" not in given:
            yield "min_replay_size", min(s.min_replay_size, s.buffer_capacity)
        chose_windows = given & {"burn_in", *_OF_WINDOWS}
        if s.trajectory_length == AUTO and "trajectory_length" not in given and chose_windows:
            yield "trajectory_length", STEPS_PER_SEQUENCE
        if "memory_length" not in given and (chose_windows or s.sequence_length):
            yield "memory_length", _USUAL_SPAN if s.memory_length == AUTO else s.memory_length

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.min_replay_size > s.buffer_capacity:
            yield (
                f"min_replay_size ({s.min_replay_size}) is more than buffer_capacity "
                f"({s.buffer_capacity}) can hold. Lower the one or raise the other."
            )
        if s.batch_size < s.learner_procs:
            yield f"batch_size ({s.batch_size}) is shared by {s.learner_procs} learners. Raise it."

    def without_effect(self, s: AgentSettings) -> Iterator[tuple[str, Iterable[str]]]:
        if s.core is None:
            yield NO_MEMORY, ["burn_in", "trajectory_overlap", "priority_max_share"]
        elif s.core.reach:
            reason = f"{s.core.kind} rebuilds its state from {s.core.reach} steps per layer"
            yield reason, ["burn_in"]
        if s.sequence_length is None:
            yield "trajectory_length is auto, which draws whole episodes uniformly", _OF_WINDOWS
        if s.workflow != "async":
            yield "workflow is not async", ["weights_interval"]
        if s.buffer == "ReplayBuffer":
            keys = ["priority_exponent", "importance_exponent", "priority_max_share"]
            yield "ReplayBuffer samples uniformly", keys

    def notices(self, s: AgentSettings, given: Mapping[str, str]) -> Iterator[str]:
        if "buffer" in given and s.buffer == "TrajectoryBuffer" and not s.has_memory:
            yield "An MLP learns from single steps, so TrajectoryBuffer keeps those."
        if s.target_update_interval == 1 and s.tau == 1:
            name = given.get("target_update_interval", "target_update_interval")
            yield f"With this {name} the target is copied at every update, so it steadies nothing."
        if s.training_steps or all(getattr(s, rule) is None for rule in STOP_RULES):
            steps = s.training_steps or DEFAULT_TOTAL_STEPS
            updates = int((steps - s.min_replay_size) * s.updates_per_step)
            if "min_replay_size" in given and steps < s.min_replay_size:
                yield (
                    f"Learning begins after min_replay_size ({s.min_replay_size:,}) steps, but the "
                    f"run has only {steps:,}."
                )
            elif given.keys() & {"target_update_interval", "updates_per_step"}:
                yield from target_notices(s, updates)


def target_notices(s: AgentSettings, updates: int) -> Iterator[str]:
    if 0 < updates < s.target_update_interval:
        yield (
            f"target_update_interval is {s.target_update_interval:,} updates, but the run has "
            f"only {updates:,}. So the target network never changes, and values cannot look "
            "further ahead than return_steps. Lower it: it counts updates, and not env steps."
        )


class EpsilonRules(Rules):
    follows_the_start = ("epsilon",)

    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        if "epsilon" not in given and s.epsilon_schedule == "ladder":
            yield "epsilon", min(s.epsilon, _TAUGHT_LADDER if s.is_taught else LADDER_EPSILON)
        elif "epsilon" not in given and s.starts_trained:
            yield "epsilon", s.epsilon_min
        if "epsilon_min" not in given:
            yield "epsilon_min", min(s.epsilon_min, s.epsilon)

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.epsilon_schedule != "ladder" and s.epsilon_min > s.epsilon:
            yield f"epsilon_min ({s.epsilon_min}) is above epsilon ({s.epsilon}). Lower it."
        if s.epsilon_schedule == "ladder" and s.epsilon == 1:
            yield "On a ladder from an epsilon of 1, every env acts at random for good. Lower it."
        if s.epsilon_schedule in ("exponential", "hyperbolic") and s.epsilon_min == 0:
            yield "This epsilon_schedule never reaches an epsilon_min of 0. Raise it."

    def without_effect(self, s: AgentSettings) -> Iterator[tuple[str, Iterable[str]]]:
        if s.epsilon_schedule == "ladder":
            keys = ["epsilon_min", "epsilon_decay_steps"]
            yield "epsilon_schedule is ladder, which is fixed", keys

    def notices(self, s: AgentSettings, given: Mapping[str, str]) -> Iterator[str]:
        if s.is_taught and s.epsilon >= LADDER_EPSILON:
            yield (
                f"With an epsilon of {s.epsilon:g}, most of the first actions are random, and not "
                "those that were taught. Remove epsilon from the settings, or lower it."
            )
        steps = s.training_steps or math.inf
        if (
            given.get("epsilon_decay_steps") == "epsilon_decay_steps"
            and s.epsilon_decay_steps > 10 * steps
        ):
            yield (
                f"epsilon_decay_steps is {s.epsilon_decay_steps:,}, but the run has only "
                f"{steps:,} steps, so epsilon will hardly fall."
            )


class NoiseRules(Rules):
    follows_the_start = ("initial_noise", "action_noise")

    def __init__(self, *, adds_noise: bool) -> None:
        self._adds_noise = adds_noise

    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        if "min_replay_size" not in given and s.noise_correlation:  # fewer steps are independent
            tenth = (s.training_steps or DEFAULT_TOTAL_STEPS) // 10
            steps = min(s.min_replay_size / (1 - s.noise_correlation), tenth, s.buffer_capacity)
            yield "min_replay_size", max(s.min_replay_size, round(steps))
        noise = s.initial_noise if "initial_noise" in given else None
        if "initial_noise" not in given and s.starts_trained:
            yield "initial_noise", (noise := _TAUGHT_NOISE if s.is_taught else None)
        if noise and self._adds_noise and "action_noise" not in given:
            yield "action_noise", min(s.action_noise, noise)

    def notices(self, s: AgentSettings, given: Mapping[str, str]) -> Iterator[str]:
        if s.is_taught and s.initial_noise is None:
            yield (
                "initial_noise is null, so the first actions stray far from those that were "
                f"taught. Remove it from the settings, or set it to about {_TAUGHT_NOISE}."
            )
        if "initial_noise" in given and (s.initial_noise or 0) > 1:
            yield (
                f"initial_noise is a share of half the action's range, and not in the env's units. "
                f"With {s.initial_noise:g}, many actions will be at their bounds."
            )


class _RolloutRules(Rules):
    def notices(self, s: AgentSettings, given: Mapping[str, str]) -> Iterator[str]:
        if given.get("n_steps") == "n_steps" and "rollout_length" not in given:
            yield (
                f"n_steps cuts every episode off at {s.n_steps} steps. For the steps per rollout, "
                "as in Stable-Baselines3, use rollout_length."
            )


class WholeRolloutRules(_RolloutRules):
    """A rollout is one sequence."""

    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        if s.has_memory and "trajectory_length" not in given:
            yield "trajectory_length", s.rollout_length
        elif s.has_memory and s.sequence_length and "rollout_length" not in given:
            yield "rollout_length", s.sequence_length

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.sequence_length is None:
            yield (
                f"{s.agent} learns from each rollout as it comes, so trajectory_length cannot be "
                "auto. Raise rollout_length, or use PPO."
            )
        if s.has_memory and s.trajectory_length != s.rollout_length:
            yield (
                f"{s.agent} learns from whole rollouts, but trajectory_length is "
                f"{s.trajectory_length} and rollout_length is {s.rollout_length}. Give just one "
                "of them."
            )

    def without_effect(self, s: AgentSettings) -> Iterator[tuple[str, Iterable[str]]]:
        yield f"not used by {s.agent}", ["batch_size"]


class MinibatchRules(_RolloutRules):
    """A rollout is cut into equal sequences."""

    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        length, rollout = s.sequence_length, s.rollout_length
        if length is None:
            return
        if "memory_length" not in given and s.memory_length == AUTO:
            yield "memory_length", _USUAL_SPAN
        if s.has_memory and "trajectory_length" not in given:
            lengths = range(min(length, rollout), rollout + 1)
            yield "trajectory_length", next(n for n in lengths if rollout % n == 0)
        elif s.has_memory and "rollout_length" not in given:
            yield "rollout_length", -(-rollout // length) * length

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.sequence_length and s.rollout_length % s.sequence_length:
            yield (
                f"rollout_length ({s.rollout_length}) must be a multiple of trajectory_length "
                f"({s.trajectory_length}), so that sequences stay whole."
            )


class NoLearningRules(Rules):
    def fitted(self, s: AgentSettings, given: Set[str]) -> Iterator[tuple[str, Any]]:
        yield "eval_episodes", 0

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        for name in ("warm_start", "teacher", "demonstrations", "target_return"):
            if getattr(s, name) is not None:
                yield f"A random agent has no policy, so it cannot take {name}. Remove it."
        if s.learner_procs > 1:
            yield f"A random agent learns nothing, but learner_procs is {s.learner_procs}. Use 1."

    def without_effect(self, s: AgentSettings) -> Iterator[tuple[str, Iterable[str]]]:
        keys = type(s).model_fields.keys() - Settings.model_fields.keys()
        keys |= {*ModelSettings.model_fields, *LearningSettings.model_fields}
        keys |= {"backend", "num_gpus", "mixed_precision", "xla", "verbose"}
        keys |= {"eval_episodes", "eval_interval", "eval_max_steps", "eval_actions", "baseline"}
        yield (
            "a random agent learns nothing",
            keys | ({"agent"} if s.workflow == "random" else set()),
        )
