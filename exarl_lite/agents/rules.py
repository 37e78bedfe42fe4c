"""The rules between the settings of replay, of rollouts and of exploration."""

from __future__ import annotations

import math
from collections.abc import Iterator

from exarl_lite.agents.settings import LADDER_EPSILON, AgentSettings
from exarl_lite.config.consistency import NO_MEMORY, KeyValue, NoEffect, Rules, Spellings
from exarl_lite.config.sections import LearningSettings, ModelSettings
from exarl_lite.config.settings import DEFAULT_TOTAL_STEPS, Settings
from exarl_lite.config.values import AUTO

_TAUGHT_LADDER, _TAUGHT_NOISE = 0.2, 0.1  # epsilon and initial_noise beside a teacher or a log
_FEW_STEPS, _MOST_EXTRA_UPDATES = 1600, 2  # docs/model_based.md has the figures behind them
_PRIORITY_KEYS = ("priority_exponent", "importance_exponent", "priority_max_share")


def _memory_length(s: AgentSettings) -> Iterator[KeyValue]:
    """Attention can span a whole episode only if the agent learns from whole episodes."""
    if s.memory_length == AUTO and s.sequence_length:
        yield "memory_length", ModelSettings.model_fields["memory_length"].default


class ReplayRules(Rules):
    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        yield "min_replay_size", min(s.min_replay_size, s.buffer_capacity)
        yield from _memory_length(s)

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.min_replay_size > s.buffer_capacity:
            yield (
                f"min_replay_size ({s.min_replay_size}) is more than buffer_capacity "
                f"({s.buffer_capacity}) can hold. Lower the one or raise the other."
            )
        if s.batch_size < s.learner_procs:
            yield f"batch_size ({s.batch_size}) is shared by {s.learner_procs} learners. Raise it."

    def without_effect(self, s: AgentSettings) -> Iterator[NoEffect]:
        if s.core is None:
            yield NO_MEMORY, ["burn_in", "trajectory_overlap", "priority_max_share"]
        elif s.core.reach:
            reason = f"{s.core.kind} rebuilds its state from {s.core.reach} steps per layer"
            yield reason, ["burn_in"]
        if s.sequence_length is None:
            reason = "trajectory_length is auto, which draws whole episodes uniformly"
            advice = "For sequences drawn by priority, set it to a number"
            yield f"{reason}. {advice}", ["trajectory_overlap", *_PRIORITY_KEYS]
        if s.workflow != "async":
            yield "workflow is not async", ["weights_interval"]
        if s.buffer == "ReplayBuffer":
            yield "ReplayBuffer samples uniformly", _PRIORITY_KEYS

    def notices(self, s: AgentSettings, given: Spellings) -> Iterator[str]:
        if "buffer" in given and s.buffer == "TrajectoryBuffer" and not s.has_memory:
            yield "An MLP learns from single steps, so TrajectoryBuffer keeps those."
        if s.target_update_interval == 1 and s.tau == 1:
            name = given.get("target_update_interval", "target_update_interval")
            yield f"With this {name} the target is copied at every update, so it steadies nothing."
        if s.training_steps or not s.has_stop_rule:
            steps = s.training_steps or DEFAULT_TOTAL_STEPS
            updates = int((steps - s.min_replay_size) * s.updates_per_step)
            if steps < s.min_replay_size and not s.demonstrations:
                yield (
                    f"Learning begins after min_replay_size ({s.min_replay_size:,}) steps, but the "
                    f"run has only {steps:,}."
                )
            elif given.keys() & {"target_update_interval", "updates_per_step"}:
                yield from target_notices(s, updates)


class ModelReplayRules(ReplayRules):
    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        """A short run with nothing to start from would otherwise end before it has learned."""
        yield from super().derived(s)
        if s.training_steps and not s.starts_trained:
            steps = s.training_steps * s.env_layout.copies / s.env_layout.rows
            if (factor := min(_FEW_STEPS / steps, _MOST_EXTRA_UPDATES)) > 1:
                yield "updates_per_step", float(math.ceil(s.updates_per_step * factor))

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        yield from super().conflicts(s)
        if s.return_steps != 1:
            yield f"{s.agent} models one step at a time, so return_steps must be 1."
        if s.buffer != "ReplayBuffer":
            yield f"{s.agent} models all steps alike, so buffer must be ReplayBuffer."
        if s.sequence_length is None:
            yield f"{s.agent} learns from short sequences, so trajectory_length cannot be auto."


def target_notices(s: AgentSettings, updates: int) -> Iterator[str]:
    if 0 < updates < s.target_update_interval:
        yield (
            f"target_update_interval is {s.target_update_interval:,} updates, but the run has "
            f"only {updates:,}. So the target network never changes, and values cannot look "
            "further ahead than return_steps. Lower it: it counts updates, and not env steps."
        )


class EpsilonRules(Rules):
    derived_from_start = ("epsilon",)

    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        if s.epsilon_schedule == "ladder":
            yield "epsilon", min(s.epsilon, _TAUGHT_LADDER if s.is_taught else LADDER_EPSILON)
        elif s.starts_trained:
            yield "epsilon", s.epsilon_min
        yield "epsilon_min", min(s.epsilon_min, s.epsilon)

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.epsilon_schedule != "ladder" and s.epsilon_min > s.epsilon:
            yield f"epsilon_min ({s.epsilon_min}) is above epsilon ({s.epsilon}). Lower it."
        if s.epsilon_schedule == "ladder" and s.epsilon == 1:
            yield "On a ladder from an epsilon of 1, every env acts at random for good. Lower it."
        if s.epsilon_schedule in ("exponential", "hyperbolic") and s.epsilon_min == 0:
            yield "This epsilon_schedule never reaches an epsilon_min of 0. Raise it."

    def without_effect(self, s: AgentSettings) -> Iterator[NoEffect]:
        if s.epsilon_schedule == "ladder":
            keys = ["epsilon_min", "epsilon_decay_steps"]
            yield "epsilon_schedule is ladder, which is fixed", keys
        elif s.epsilon == s.epsilon_min:
            yield "epsilon equals epsilon_min, so it does not decay", ["epsilon_decay_steps"]

    def notices(self, s: AgentSettings, given: Spellings) -> Iterator[str]:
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
    derived_from_start = ("initial_noise", "action_noise")

    def __init__(self, *, adds_noise: bool) -> None:
        self._adds_noise = adds_noise

    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        # Correlated noise makes fewer steps independent, so the warm-up needs more of them.
        tenth = (s.training_steps or DEFAULT_TOTAL_STEPS) // 10
        steps = min(s.min_replay_size / (1 - s.noise_correlation), tenth, s.buffer_capacity)
        yield "min_replay_size", max(s.min_replay_size, round(steps))
        if s.is_taught:
            yield "initial_noise", _TAUGHT_NOISE
        elif s.warm_start:
            yield "initial_noise", None
        if self._adds_noise and s.initial_noise:
            yield "action_noise", min(s.action_noise, s.initial_noise)

    def notices(self, s: AgentSettings, given: Spellings) -> Iterator[str]:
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


class WholeRolloutRules(Rules):
    """A rollout is one sequence, so rollout_length and trajectory_length must be equal."""

    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        if s.has_memory:
            yield "trajectory_length", s.rollout_length
            yield "rollout_length", s.sequence_length or s.rollout_length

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

    def without_effect(self, s: AgentSettings) -> Iterator[NoEffect]:
        yield f"not used by {s.agent}", ["batch_size"]


class MinibatchRules(Rules):
    """A rollout is cut into equal sequences."""

    def derived(self, s: AgentSettings) -> Iterator[KeyValue]:
        yield from _memory_length(s)
        if s.has_memory and s.sequence_length:
            rollout = s.rollout_length
            lengths = range(min(s.sequence_length, rollout), rollout + 1)
            yield "trajectory_length", next(n for n in lengths if rollout % n == 0)
            yield "rollout_length", -(-rollout // s.sequence_length) * s.sequence_length

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        if s.sequence_length and s.rollout_length % s.sequence_length:
            yield (
                f"rollout_length ({s.rollout_length}) must be a multiple of trajectory_length "
                f"({s.trajectory_length}), so that sequences stay whole."
            )


class NoLearningRules(Rules):
    def forced(self, s: AgentSettings) -> Iterator[KeyValue]:
        yield "eval_episodes", 0

    def conflicts(self, s: AgentSettings) -> Iterator[str]:
        for name in ("warm_start", "teacher", "demonstrations", "target_return"):
            if getattr(s, name) is not None:
                yield f"A random agent has no policy, so it cannot take {name}. Remove it."
        if s.learner_procs > 1:
            yield f"A random agent learns nothing, but learner_procs is {s.learner_procs}. Use 1."

    def without_effect(self, s: AgentSettings) -> Iterator[NoEffect]:
        keys = type(s).model_fields.keys() - Settings.model_fields.keys()
        keys |= {*ModelSettings.model_fields, *LearningSettings.model_fields}
        keys |= {"backend", "num_gpus", "mixed_precision", "xla", "verbose"}
        keys |= {"eval_episodes", "eval_interval", "eval_max_steps", "eval_actions", "baseline"}
        if s.workflow == "random":
            keys.add("agent")
        yield "a random agent learns nothing", keys
