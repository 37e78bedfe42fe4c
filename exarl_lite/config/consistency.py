"""Rules between settings: defaults that follow others, conflicts, and keys without effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from exarl_lite.config.cores import CORES
from exarl_lite.config.entries import Remarks
from exarl_lite.config.settings import LONGEST_FADE, STOP_RULES, Settings
from exarl_lite.config.values import THE_TEACHER
from exarl_lite.errors import UsageError

Fit = tuple[str, Callable[[Any], Any]]  # a key, and its default as a function of the settings


class Rules:
    """Of some sections of the settings. An agent brings those of the sections that it uses."""

    # Keys that are fitted anew when a run's config gets a warm_start, teacher or demonstrations.
    follows_the_start: Sequence[str] = ()

    def fitted(self) -> Iterable[Fit]:
        """Defaults that follow other settings. Each function sees the results of those before it.

        It sees only values, so it cannot matter to it which of them were typed.
        """
        return ()

    def overruled(self, s: Any) -> Iterable[tuple[str, Any]]:
        """Values that hold whatever the user has set."""
        return ()

    def conflicts(self, s: Any) -> Iterable[str]:
        return ()

    def without_effect(self, s: Any) -> Iterable[tuple[str, Iterable[str]]]:
        """A reason, and the keys that it holds for."""
        return ()

    def notices(self, s: Any, given: Mapping[str, str]) -> Iterable[str]:
        """`given` maps the keys that the user set to their spellings."""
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
        has_rule = any(getattr(s, rule) is not None for rule in STOP_RULES)
        if s.learning_rate_schedule != "constant" and has_rule and not s.training_steps:
            yield (
                f"learning_rate_schedule is {s.learning_rate_schedule}, which must know the run's "
                "length. Set total_steps or step_budget."
            )
        if s.has_memory and not s.lstm_layers:
            yield f"model_type is {s.model_type}, but lstm_layers is empty. Add a width or use MLP."
        if "attention_heads" in _core_keys(s) and any(x % s.attention_heads for x in s.lstm_layers):
            yield (
                f"lstm_layers is {list(s.lstm_layers)}, but each width must be a multiple of "
                f"attention_heads ({s.attention_heads})."
            )
        if s.custom_model is not None and (s.window_layers or s.conv_layers):
            other = "window_layers" if s.window_layers else "conv_layers"
            yield f"custom_model and {other} are both encoders for the observation. Keep one."

    def without_effect(self, s: Settings) -> Iterator[tuple[str, Iterable[str]]]:
        if not s.has_memory:
            yield NO_MEMORY, ["lstm_layers", "trajectory_length"]
        for name, core in CORES.items():  # a key gets the first core that has it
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
            yield (
                "eval_episodes is 0",
                ["eval_interval", "eval_max_steps", "eval_share", "baseline"],
            )
        if s.step_budget is None:
            yield "there is no step_budget", ["eval_share"]
        if not (s.dense or s.head_dense):
            yield "dense and head_dense are empty", ["activation", "layer_norm"]

    def notices(self, s: Settings, given: Mapping[str, str]) -> Iterator[str]:
        if s.learns and s.has_memory and s.trajectory_length == 1:
            yield "A trajectory_length of 1 cannot learn what to remember. Try 16."
        if "crash_penalty" in given and (s.crash_penalty or 0) > 0:
            yield "crash_penalty is the reward for a crash, so one above 0 pays the agent to crash."


class TeachingRules(Rules):
    follows_the_start = ("baseline", "teacher_steps")

    def fitted(self) -> Iterator[Fit]:
        yield "baseline", self._baseline
        yield "teacher_steps", self._teacher_steps

    def _baseline(self, s: Settings) -> Any:
        return THE_TEACHER if s.teacher is not None and s.baseline is None else s.baseline

    def _teacher_steps(self, s: Settings) -> int:
        if s.is_taught and s.training_steps:
            return min(s.teacher_steps, s.training_steps // 4)
        return s.teacher_steps

    def overruled(self, s: Settings) -> Iterator[tuple[str, Any]]:
        if s.teacher is None and s.has_teacher_as_baseline:  # as in a taught run's config
            yield "baseline", None

    def conflicts(self, s: Settings) -> Iterator[str]:
        if isinstance(s.teacher, str) and s.teacher == THE_TEACHER:
            yield "teacher must be path/file.py:name."
        if s.teacher is not None and not s.imitation_ends:
            yield "With teacher_steps and imitation_steps at 0, the teacher has no part. Raise one."

    def without_effect(self, s: Settings) -> Iterator[tuple[str, Iterable[str]]]:
        if not s.is_taught:
            is_set = s.imitation_steps != LONGEST_FADE  # which every run of format 2 has stored
            keys = ["teacher_steps", *["imitation_steps"] * is_set]
            yield "there is no teacher and no demonstrations", keys

    def notices(self, s: Settings, given: Mapping[str, str]) -> Iterator[str]:
        if s.warm_start and s.is_taught:
            yield (
                "The warm_start's policy will be trained to imitate, which may undo what it has "
                "learned. To go on from it as it is, give --teacher null --demonstrations null."
            )


NO_MEMORY = "model_type is MLP, which has no memory"


def _core_keys(s: Settings) -> set[str]:
    return set(s.core.options.values() if s.core else ())


def fit_defaults(settings: Settings, rules: Sequence[Rules], given: Set[str]) -> Settings:
    """The keys that are `given` keep their values, unless a rule overrules them."""
    for rule in rules:
        for key, default_of in rule.fitted():
            if key not in given:
                settings = settings.model_copy(update={key: default_of(settings)})
        settings = settings.model_copy(update=dict(rule.overruled(settings)))
    return settings


def refuse_conflicts(settings: Settings, rules: Sequence[Rules]) -> None:
    for rule in rules:
        for message in rule.conflicts(settings):
            raise UsageError(message)


def remark(
    settings: Settings, rules: Sequence[Rules], given: Mapping[str, str], remarks: Remarks
) -> None:
    """A key without effect gets the first reason that holds."""
    left = dict(given)
    for rule in rules:
        for reason, keys in rule.without_effect(settings):
            for key in left.keys() & set(keys):
                remarks.no_effect(left.pop(key), reason)
    for rule in rules:
        for notice in rule.notices(settings, left):
            remarks.say(notice)
