"""EXARL's keys whose meaning depends on other settings. They are translated last."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from exarl_lite.config.entries import Entries, Entry, Notices, read_as, word_of
from exarl_lite.config.settings import Settings
from exarl_lite.config.values import Count, FractionAboveZero, Number, as_list

KEYS = (
    *("epsilon_decay", "update_target_frequency", "mem_length", "nactions"),
    *("buffer_trajectory_length", "episode_block", "clip_rewards"),
)
_Range = Annotated[list[Number], Field(min_length=2, max_length=2), BeforeValidator(as_list)]
_DECAY_KEYS = {"epsilon_decay_steps", "epsilon_schedule"}
_A_COUNT = "a whole number from 1"


def derive(
    entries: Entries,
    so_far: Any,  # the settings, with the keys of replay and of epsilon
    *,
    defaults: Any,  # the settings as they are if the user sets none
    discrete_only: bool,
    actors: int,
    folder_keys: set[str],  # the keys of an EXARL folder's files, if one was read
    sources: list[str],  # in the order in which they were read
    notices: Notices,
) -> None:
    order = defaultdict(lambda: -1, {source: index for index, source in enumerate(sources)})

    def suggest(key: str, value: object, cause: Entry) -> None:
        """A later source wins. Within one source, our own key wins."""
        if key not in entries or order[cause.source] > order[entries[key].source]:
            entries[key] = cause._replace(value=value)
        elif entries[key].value != value:
            notices.no_effect(cause.spelling, f"{entries[key].spelling} is set as well")

    def imply(key: str, value: object, cause: Entry) -> None:
        entries.setdefault(key, cause._replace(value=value))

    if entry := entries.pop("update_target_frequency", None):  # in env steps
        updates = read_as(Count, entry, _A_COUNT) * so_far.updates_per_step
        suggest("target_update_interval", max(1, round(min(updates, 2**62))), entry)
    if "tau" in folder_keys:  # EXARL applies it after every update
        imply("target_update_interval", 1, entries["tau"])
    if entry := entries.pop("mem_length", None):  # per actor; learning begins with one batch
        suggest("buffer_capacity", read_as(Count, entry, _A_COUNT) * actors, entry)
        imply("min_replay_size", so_far.batch_size, entry)
    if entry := entries.pop("nactions", None):
        suggest("action_bins", entry.value, entry)
        if discrete_only:
            imply("convert_action_type", "Discrete", entry)
    if entry := entries.pop("buffer_trajectory_length", None):
        if so_far.buffer == "TrajectoryBuffer":
            suggest("trajectory_length", read_as(Count, entry, _A_COUNT), entry)
        else:
            notices.no_effect(entry.spelling, "buffer is not TrajectoryBuffer")
    if entry := entries.pop("episode_block", None):
        lockstep = read_as(bool, entry, "true or false")
        if lockstep and so_far.workflow == "async":
            entries["workflow"] = entry._replace(value="sync")
            notices.add("episode_block makes async wait for every actor, so the workflow is sync.")
        elif not lockstep and so_far.workflow == "sync":
            notices.no_effect(entry.spelling, "sync always waits for every actor")

    first, last = so_far.epsilon, so_far.epsilon_min
    if entry := entries.pop("epsilon_decay", None):
        # EXARL applies the factor at each random action, so 1 / epsilon grows linearly.
        factor = read_as(FractionAboveZero, entry, "above 0 and at most 1")
        if factor < 1 and first > last:
            last = max(last, 1e-6)
            entries["epsilon_min"] = entries.get("epsilon_min", entry)._replace(value=last)
            suggest("epsilon_schedule", "hyperbolic", entry)
            steps = (1 / last - 1 / max(first, last)) / -math.log(factor)
            suggest("epsilon_decay_steps", max(1, round(min(steps, 2**62))), entry)
        else:
            suggest("epsilon_min", first, entry)
    elif "epsilon" in folder_keys and all(
        getattr(so_far, x) == getattr(defaults, x) for x in _DECAY_KEYS
    ):
        imply("epsilon_min", first, entries["epsilon"])  # EXARL then keeps epsilon constant
    _clip_rewards(entries, so_far)


def _clip_rewards(entries: Entries, so_far: Settings) -> None:
    entry = entries.pop("clip_rewards", None)
    if entry is None or (word := word_of(entry)) in ("false", "none", "null"):
        return
    low, high = (-1, 1) if word == "true" else sorted(read_as(_Range, entry, "true or [low, high]"))
    clip = {
        "wrapper": "gymnasium.wrappers:ClipReward",
        "kwargs": {"min_reward": low, "max_reward": high},
    }
    entries["env_wrappers"] = entry._replace(value=[*so_far.env_wrappers, clip])
