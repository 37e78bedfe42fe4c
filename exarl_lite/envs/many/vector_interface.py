"""What differs among vector envs: the form of `info`, where masks come from, and known defects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from exarl_lite.envs import interface
from exarl_lite.envs.info import DURATION
from exarl_lite.errors import UsageError


def batched_info(info: Any) -> Mapping[Any, Any]:
    """Convert a list with a dict for each copy, as `DictInfoToList` gives, to Gymnasium's form.

    That form has an array for each key, and an array `_key` that marks the copies with a value.
    """
    if isinstance(info, Mapping):
        return info
    if not isinstance(info, list | tuple):
        return {}
    copies = [own if isinstance(own, Mapping) else {} for own in info]
    batch: dict[Any, Any] = {}
    for key in dict.fromkeys(key for own in copies for key in own):
        has = np.array([key in own for own in copies])
        values = [own[key] for own in copies if key in own]
        if key != "final_obs" and all(isinstance(value, Mapping) for value in values):
            batch[key] = batched_info([own.get(key) for own in copies])
        elif key != "final_obs" and None not in (numbers := [_number(x) for x in values]):
            batch[key] = np.zeros(len(copies))
            batch[key][has] = numbers
        else:
            batch[key] = np.fromiter((own.get(key) for own in copies), object)
        batch[f"_{key}"] = has
    return batch


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, bool | np.bool_) else interface.read_number(value)


def mask_method(env: Any) -> interface.MaskMethod | None:
    """Find the `action_masks()` of the copies, or else of the whole vector env."""
    inner = interface.unwrapped(env)
    if getattr(inner, "single_action_space", None) == env.single_action_space:
        if isinstance(inner, AsyncVectorEnv) and _workers_have_masks(inner):
            return lambda: list(inner.call("action_masks"))
        if any(methods := [interface.mask_method(x) for x in interface.copies_in(env)]):
            return lambda: [method and method() for method in methods]
    return interface.mask_method(env)


def _workers_have_masks(env: AsyncVectorEnv) -> bool:
    """Asking a worker for an attribute that it lacks would end it."""
    have = env.call("has_wrapper_attr", "action_masks")
    if any(have) and not all(have):
        raise UsageError(
            f"Copy {have.index(False)} of the AsyncVectorEnv has no action_masks(), and others do. "
            "Give it one that allows every action."
        )
    return all(have)


def refuse_unusable(env: Any) -> None:
    inner = interface.unwrapped(env)
    if (
        isinstance(inner, AsyncVectorEnv)
        and not inner.shared_memory
        and interface.autoreset_mode(env) == AutoresetMode.NEXT_STEP
    ):
        raise UsageError(
            "With shared_memory=False, Gymnasium's AsyncVectorEnv resets a copy whose episode has "
            "ended in the next step, even if reset() has come in between. That step would be "
            "learned as a real one. Build it with shared_memory=True, or with "
            "autoreset_mode=AutoresetMode.SAME_STEP."
        )


def keep_fractional_durations(env: Any) -> None:
    """Gymnasium casts each copy's `step_duration` to the type of the first, which may be int."""
    inner = interface.unwrapped(env)
    if not isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or "_add_info" in vars(inner):
        return
    add_info = inner._add_info

    def as_float(batch: Any, own: Any, copy: int) -> Any:
        if type(duration := own.get(DURATION)) is int or isinstance(duration, np.integer):
            own = {**own, DURATION: float(duration)}
        return add_info(batch, own, copy)

    vars(inner)["_add_info"] = as_float


def surely_resets_later(env: Any) -> bool:
    """Whether the env says that it resets a copy in the next step, and no env inside denies it."""
    inside = (getattr(layer, "autoreset_mode", None) for layer in interface.layers(env))
    return (
        interface.autoreset_mode(env) == AutoresetMode.NEXT_STEP
        and AutoresetMode.SAME_STEP not in inside
    )


def cancel_autoreset(env: Any) -> None:
    """After a reset, Gymnasium's JAX envs would reset the ended copies again in the next step."""
    inner = interface.unwrapped(env)
    if hasattr(inner, "func_env") and hasattr(inner, "prev_done"):
        inner.prev_done = inner.prev_done & False
