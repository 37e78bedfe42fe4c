"""Rules between settings: defaults that follow others, conflicts, and keys without effect."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from exarl_lite.config.cores import CORES
from exarl_lite.config.entries import Notices
from exarl_lite.config.sections import LONGEST_FADE
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import THE_TEACHER
from exarl_lite.errors import UsageError

KeyValue = tuple[str, Any]
NoEffect = tuple[str, Iterable[str]]  # a reason, and the keys that have no effect because of it
Spellings = Mapping[str, str]  # the keys that the user set, each with the name that they used
NO_MEMORY = "model_type is MLP, which has no memory"


class Rules:
    """The rules of some sections. Only `notices` is told which keys the user has set."""

    # These are derived again when a run's config gains a warm_start, teacher or demonstrations.
    derived_from_start: Sequence[str] = ()

    def derived(self, s: Any) -> Iterable[KeyValue]:
        """Yields the defaults that follow other settings. `s` is updated after each one."""
        return ()

    def forced(self, s: Any) -> Iterable[KeyValue]:
        """Values that replace whatever the user has set."""
        return ()

    def conflicts(self, s: Any) -> Iterable[str]:
        return ()

    def without_effect(self, s: Any) -> Iterable[NoEffect]:
        return ()

    def notices(self, s: Any, given: Spellings) -> Iterable[str]:
        return ()


def budget_conflicts(s: Settings) -> Iterator[str]:
    if s.step_budget is not None and s.step_budget < (least := s.envs_per_actor * s.step_cost):
        yield (
            f"step_budget is {s.step_budget}, too few for one step of each env, which takes "
            f"{least}. Raise it, or lower envs_per_actor ({s.envs_per_actor})."
        )


class GeneralRules(Rules):
    def conflicts(self, s: Settings) -> Iterator[str]:
        yield from budget_conflicts(s)
        if s.process_per_env > 1 and "comm" in s.env_kwargs:
            yield "With process_per_env above 1 the env is given comm. Remove it from env_kwargs."
        if s.target_return is not None and s.eval_episodes == 0:
            yield "target_return is judged by evaluation, but eval_episodes is 0. Change either."
        if s.crash_penalty is not None and not s.env_restarts:
            yield "crash_penalty needs env_restarts, as a crash otherwise ends the run. Set both."
        if s.learning_rate_schedule != "constant" and s.has_stop_rule and not s.training_steps:
            yield (
                f"learning_rate_schedule is {s.learning_rate_schedule}, which must know the run's "
                "length. Set total_steps or step_budget."
            )
        if s.has_core_weights and not s.lstm_layers:
            yield f"model_type is {s.model_type}, but lstm_layers is empty. Add a width or use MLP."
        if "attention_heads" in _core_keys(s) and any(x % s.attention_heads for x in s.lstm_layers):
            yield (
                f"lstm_layers is {list(s.lstm_layers)}, but each width must be a multiple of "
                f"attention_heads ({s.attention_heads})."
            )
        if s.custom_model is not None and (s.window_layers or s.conv_layers):
            other = "window_layers" if s.window_layers else "conv_layers"
            yield f"custom_model and {other} are both encoders for the observation. Keep one."

    def without_effect(self, s: Settings) -> Iterator[NoEffect]:
        if not s.has_memory:
            yield NO_MEMORY, ["lstm_layers", "trajectory_length"]
        elif not s.has_core_weights:
            yield f"{s.model_type} has no weights", ["lstm_layers"]
        for name, core in CORES.items():  # the notice names the first core that uses a key
            yield f"model_type is not {name}", set(core.options.values()) - _core_keys(s)
        if s.backend == "jax" and not s.xla:
            yield "the jax backend always compiles with XLA", ["xla"]
        if s.custom_model is None:
            yield "there is no custom_model", ["custom_model_config"]
        if s.convert_action_type == "False":
            yield "convert_action_type is not Discrete", ["action_bins"]
        if not (s.normalize_rewards or s.teacher or s.demonstrations):  # imitation uses it too
            yield "normalize_rewards is false", ["reward_size"]
        if s.eval_episodes == 0:
            unused = ["eval_interval", "eval_max_steps", "eval_share", "baseline"]
            yield "eval_episodes is 0", unused
        if s.step_budget is None:
            yield "there is no step_budget", ["eval_share"]
        if not (s.dense or s.head_dense):
            yield "dense and head_dense are empty", ["activation", "layer_norm"]

    def notices(self, s: Settings, given: Spellings) -> Iterator[str]:
        if s.learns and s.has_core_weights and s.trajectory_length == 1:
            yield "A trajectory_length of 1 cannot learn what to remember. Try 16."
        if "crash_penalty" in given and (s.crash_penalty or 0) > 0:
            yield "crash_penalty is the reward for a crash, so one above 0 pays the agent to crash."


class TeachingRules(Rules):
    derived_from_start = ("baseline", "teacher_steps")

    def derived(self, s: Settings) -> Iterator[KeyValue]:
        if s.teacher is not None and s.baseline is None:
            yield "baseline", THE_TEACHER
        if s.is_taught and s.training_steps:
            yield "teacher_steps", min(s.teacher_steps, s.training_steps // 4)

    def forced(self, s: Settings) -> Iterator[KeyValue]:
        if s.teacher is None and s.has_teacher_as_baseline:  # left over from a run with a teacher
            yield "baseline", None

    def conflicts(self, s: Settings) -> Iterator[str]:
        if isinstance(s.teacher, str) and s.teacher == THE_TEACHER:
            yield "teacher must be path/file.py:name."
        if s.teacher is not None and not s.imitation_ends:
            yield "With teacher_steps and imitation_steps at 0, the teacher has no part. Raise one."

    def without_effect(self, s: Settings) -> Iterator[NoEffect]:
        if not s.is_taught:
            is_set = s.imitation_steps != LONGEST_FADE  # which means the same as auto
            keys = ["teacher_steps", *["imitation_steps"] * is_set]
            yield "there is no teacher and no demonstrations", keys

    def notices(self, s: Settings, given: Spellings) -> Iterator[str]:
        if s.warm_start and s.is_taught:
            yield (
                "The warm_start's policy will be trained to imitate, which may undo what it has "
                "learned. To go on from it as it is, give --teacher null --demonstrations null."
            )


class ControlRules(Rules):
    def conflicts(self, s: Settings) -> Iterator[str]:
        if s.residual and s.teacher is None:
            yield "residual corrects the teacher's action. Give your controller as teacher."
        if s.residual and s.demonstrations:
            yield "With residual the policy starts as the teacher, so it takes no demonstrations."
        for key in ("action_rate_limit", "set_points", "residual"):
            if getattr(s, key) and s.custom_model is not None:
                yield f"{key} adds inputs to the policy, which a custom_model cannot take yet."

    def without_effect(self, s: Settings) -> Iterator[NoEffect]:
        if not s.limits:
            yield "there are no limits", ["limit_share"]


def _core_keys(s: Settings) -> set[str]:
    return set(s.core.options.values() if s.core else ())


def derive_defaults(settings: Settings, rules: Sequence[Rules], given: Set[str]) -> Settings:
    """The keys that are `given` keep their values, unless a rule forces another."""
    settings = settings.model_copy()
    values = vars(settings)  # the copy is frozen, so it is changed through its dict
    for rule in rules:
        for key, value in rule.derived(settings):
            if key not in given:
                values[key] = value
        values.update(rule.forced(settings))
    return settings


def refuse_conflicts(settings: Settings, rules: Sequence[Rules]) -> None:
    for rule in rules:
        for message in rule.conflicts(settings):
            raise UsageError(message)


def add_notices(
    settings: Settings, rules: Sequence[Rules], given: Spellings, notices: Notices
) -> None:
    """A key that has no effect is reported once, with the first reason that applies."""
    left = dict(given)
    for rule in rules:
        for reason, keys in rule.without_effect(settings):
            for key in left.keys() & set(keys):
                notices.no_effect(left.pop(key), reason)
    for rule in rules:
        for notice in rule.notices(settings, left):
            notices.add(notice)
