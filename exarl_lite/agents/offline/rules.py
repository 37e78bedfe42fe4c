"""The rules between the settings of a run that has no env."""

from __future__ import annotations

from collections.abc import Iterator

from exarl_lite.config.consistency import KeyValue, NoEffect, Rules
from exarl_lite.config.cores import CORES
from exarl_lite.config.sections import EnvSettings, StopSettings
from exarl_lite.config.settings import Settings

_ROOM_FOR_ANY_LOG = 100_000_000  # replay grows only as far as the logs need
_IMAGINED_STEPS = 40  # the log never shows where the policy settles, so the model must get there
_STILL_USED = ("env", "reward_function", "action_bounds", "action_repeat", "n_steps", "time_limit")
_OF_STEPS = ("envs_per_actor", "env_restarts", "crash_penalty", "teacher_steps", "imitation_steps")


class OfflineRules(Rules):
    def __init__(self, *, learns_model: bool) -> None:
        self._learns_model = learns_model

    def derived(self, s: Settings) -> Iterator[KeyValue]:
        if s.env is None:
            yield "buffer_capacity", _ROOM_FOR_ANY_LOG
            yield "imagined_steps", _IMAGINED_STEPS

    def conflicts(self, s: Settings) -> Iterator[str]:
        if s.env is not None:
            return
        if s.demonstrations is None:
            yield "env is null, so there is nothing to learn from. Give the logs as demonstrations."
        if not self._learns_model:
            yield f"{s.agent} needs an env. To learn from logs alone, use --agent ModelBased."
        if s.action_bounds is None:
            yield (
                "With an env of null, give the range of each action as action_bounds, such as "
                "[[0, 100]] for one valve in percent."
            )
        for key in ("teacher", "warm_start", "env_wrappers"):
            if getattr(s, key):
                yield f"{key} needs an env, but env is null. Remove it."
        if s.process_per_env > 1:
            yield "process_per_env needs an env, but env is null. Remove it."
        if s.has_memory and s.model_type not in CORES:
            yield "With an env of null, model_type must be a built-in one, such as History."

    def without_effect(self, s: Settings) -> Iterator[NoEffect]:
        if s.env is None:
            keys = {*EnvSettings.model_fields, *StopSettings.model_fields, *_OF_STEPS}
            yield "env is null", keys.difference(_STILL_USED, ["load_env_path"])
        elif s.demonstrations is None:
            yield "there are no demonstrations", ["log_columns"]
            yield "the env has bounds of its own", ["action_bounds"]
