"""Rules between settings: defaults that follow others, conflicts, and keys without effect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

from exarl_lite.config.defaults import defaults_for
from exarl_lite.config.entries import Remarks
from exarl_lite.config.settings import (
    ACTOR_CRITIC,
    LEARNING,
    MODEL,
    Q_LEARNERS,
    Q_LEARNING,
    Settings,
    group_of,
)
from exarl_lite.errors import UsageError


def fit_defaults(settings: Settings, family: str, given: Set[str]) -> Settings:
    """Move defaults out of the way of what the user chose, so that one key is enough."""
    length, rollout = settings.trajectory_length, settings.rollout_length
    fitted: dict[str, float] = {}
    if family in Q_LEARNERS:
        if "min_replay_size" not in given:
            fitted["min_replay_size"] = min(settings.min_replay_size, settings.buffer_capacity)
        if "epsilon" not in given and settings.epsilon_schedule == "ladder":
            fitted["epsilon"] = min(settings.epsilon, defaults_for("R2D2", None)["epsilon"])
        elif "epsilon" not in given and settings.warm_start:  # it has been taught already
            fitted["epsilon"] = settings.epsilon_min
        if "epsilon_min" not in given:
            fitted["epsilon_min"] = min(settings.epsilon_min, settings.epsilon)
    elif settings.has_memory and "trajectory_length" not in given:
        # A3C learns through its whole rollout; PPO cuts it into equal sequences.
        least = rollout if family == "A3C" else min(length, rollout)
        fitted["trajectory_length"] = next(n for n in range(least, rollout + 1) if rollout % n == 0)
    elif settings.has_memory and "rollout_length" not in given:
        fitted["rollout_length"] = length if family == "A3C" else -(-rollout // length) * length
    if settings.workflow == "random":
        fitted["eval_episodes"] = 0
    return settings.model_copy(update=fitted)


def refuse_conflicts(settings: Settings, family: str) -> None:
    for message in _conflicts(settings, family):
        raise UsageError(message)


def _conflicts(s: Settings, family: str) -> Iterator[str]:
    if family == "R2D2" and not s.has_memory:
        yield "R2D2 needs a model with memory, but model_type is MLP. Use LSTM, GRU or Attention."
    if s.workflow == "random" and (s.target_return is not None or s.warm_start):
        key = "warm_start" if s.warm_start else "target_return"
        yield f"The random workflow has no policy, so it cannot take {key}. Remove it."
    if s.workflow == "random" and s.learner_procs > 1:
        yield f"The random workflow learns nothing, but learner_procs is {s.learner_procs}. Use 1."
    if s.process_per_env > 1 and "comm" in s.env_kwargs:
        yield "With process_per_env above 1 the env is given comm. Remove it from env_kwargs."
    if s.target_return is not None and s.eval_episodes == 0:
        yield "target_return is judged by evaluation, but eval_episodes is 0. Change one of them."
    if s.has_memory and not s.lstm_layers:
        yield f"model_type is {s.model_type}, but lstm_layers is empty. Give a width, or use MLP."
    if s.model_type == "Attention" and any(width % s.attention_heads for width in s.lstm_layers):
        yield (
            f"lstm_layers is {list(s.lstm_layers)}, but each width must be a multiple of "
            f"attention_heads ({s.attention_heads})."
        )
    if s.custom_model is not None and (s.window_layers or s.conv_layers):
        other = "window_layers" if s.window_layers else "conv_layers"
        yield f"custom_model and {other} are both encoders for the observation. Keep one."
    if family in Q_LEARNERS:
        if s.min_replay_size > s.buffer_capacity:
            yield (
                f"min_replay_size ({s.min_replay_size}) is more than buffer_capacity "
                f"({s.buffer_capacity}) can hold. Lower the one or raise the other."
            )
        if s.epsilon_schedule != "ladder" and s.epsilon_min > s.epsilon:
            yield f"epsilon_min ({s.epsilon_min}) is above epsilon ({s.epsilon}). Lower it."
        if s.epsilon_schedule == "ladder" and s.epsilon == 1:
            yield "On a ladder from an epsilon of 1, every env acts at random for good. Lower it."
        if s.epsilon_schedule in ("exponential", "hyperbolic") and s.epsilon_min == 0:
            yield "This epsilon_schedule never reaches an epsilon_min of 0. Raise it."
        if s.batch_size < s.learner_procs:
            yield f"batch_size ({s.batch_size}) is shared by {s.learner_procs} learners. Raise it."
    elif s.has_memory and family == "A3C" and s.trajectory_length != s.rollout_length:
        yield (
            f"A3C learns from whole rollouts, but trajectory_length is {s.trajectory_length} and "
            f"rollout_length is {s.rollout_length}. Give just one of them."
        )
    elif s.has_memory and s.rollout_length % s.trajectory_length:
        yield (
            f"rollout_length ({s.rollout_length}) must be a multiple of trajectory_length "
            f"({s.trajectory_length}), so that sequences stay whole."
        )


def remark(settings: Settings, family: str, given: Mapping[str, str], remarks: Remarks) -> None:
    """`given` maps the keys that the user set to their spellings."""
    s, left = settings, dict(given)
    for reason, keys in _without_effect(s, family):
        for key in keys:
            if key in left:
                remarks.no_effect(left.pop(key), reason)
    if s.workflow == "random":
        return
    if s.has_memory and s.trajectory_length == 1:
        remarks.say("A trajectory_length of 1 cannot learn what to remember. Try 16.")
    if "buffer" in left and s.buffer == "TrajectoryBuffer" and not s.has_memory:
        remarks.say("An MLP learns from single steps, so TrajectoryBuffer keeps those.")
    if family in Q_LEARNERS and s.target_update_interval == 1 and s.tau == 1:
        key = given.get("target_update_interval", "target_update_interval")
        remarks.say(
            f"With this {key} the target is copied after every update, so it steadies nothing."
        )


def _without_effect(s: Settings, family: str) -> Iterator[tuple[str, list[str]]]:
    if s.workflow == "random":
        groups = (MODEL, LEARNING, Q_LEARNING, ACTOR_CRITIC)
        unused = [key for key in Settings.model_fields if group_of(key) in groups]
        unused += ["agent", "backend", "num_gpus", "mixed_precision", "xla", "verbose"]
        unused += ["eval_episodes", "eval_interval", "eval_max_steps"]
        yield "the random workflow learns nothing", unused
    other_group = ACTOR_CRITIC if family in Q_LEARNERS else Q_LEARNING
    not_for_agent = [key for key in Settings.model_fields if group_of(key) == other_group]
    if family == "A3C":
        not_for_agent += ["epochs", "clip_range", "batch_size"]
    yield f"not used by {family}", not_for_agent
    if not s.has_memory:
        sequence_keys = ["trajectory_length", "burn_in", "trajectory_overlap", "priority_max_share"]
        yield "model_type is MLP, which has no memory", ["lstm_layers", *sequence_keys]
    if s.model_type == "Attention":
        yield "attention rebuilds its state from memory_length steps per layer", ["burn_in"]
    else:
        yield "model_type is not Attention", ["memory_length", "attention_heads"]
    if s.buffer == "ReplayBuffer":
        priority_keys = ["priority_exponent", "importance_exponent", "priority_max_share"]
        yield "ReplayBuffer samples uniformly", priority_keys
    if s.epsilon_schedule == "ladder":
        yield "epsilon_schedule is ladder, which is fixed", ["epsilon_min", "epsilon_decay_steps"]
    if s.backend == "jax" and not s.xla:
        yield "the jax backend always compiles with XLA", ["xla"]
    if s.custom_model is None:
        yield "there is no custom_model", ["custom_model_config"]
    if s.convert_action_type == "False":
        yield "convert_action_type is not Discrete", ["action_bins"]
    if not s.normalize_rewards:
        yield "normalize_rewards is false", ["reward_size"]
    if s.eval_episodes == 0:
        yield "eval_episodes is 0", ["eval_interval", "eval_max_steps"]
    if not (s.dense or s.head_dense):
        yield "dense and head_dense are empty", ["activation", "layer_norm"]
