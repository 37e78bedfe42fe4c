"""Reads envs that depart from Gymnasium's interface, and explains those that cannot be used."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from exarl_lite import references
from exarl_lite.errors import OldInterfaceError, UsageError

MaskMethod = Callable[[], Any]
OLD_RESET = "reset returns no (observation, info) pair"
OLD_STEP = "step does not return five values"
_MOST_WRAPPERS = 100
_KEEP_STATISTICS = {
    "NormalizeObservation": (
        "Its statistics differ between copies of the env and are not saved with the policy, which "
        "will do worse elsewhere than its score says. Drop it: normalize_observations does its job."
    ),
    "NormalizeReward": (
        "Returns are then logged in a unit that drifts, so the best policy cannot be told. "
        "Drop it: normalize_rewards does its job."
    ),
}


def layers(env: Any) -> Iterator[Any]:
    """Yield the env's wrappers from the outside in, and then the env itself."""
    for _ in range(_MOST_WRAPPERS):
        yield env
        if not hasattr(env := getattr(env, "env", None), "step"):
            return


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def copies_in(env: Any) -> list[Any]:
    """Return the single envs inside a vector env, if they are in this process."""
    copies = getattr(unwrapped(env), "envs", None)
    return copies if isinstance(copies, list) else []


def pitfalls(env: Any) -> Iterator[str]:
    for name, why in _KEEP_STATISTICS.items():
        kind = getattr(gymnasium.wrappers, name), getattr(gymnasium.wrappers.vector, name)
        for layer in layers(env):
            if isinstance(layer, kind) and getattr(layer, "update_running_mean", True):
                yield f"The env is wrapped in {name}. {why}"
    if hasattr(env, "single_action_space") and autoreset_mode(env) is None:
        yield (
            "The vector env has no metadata['autoreset_mode']. Unless it gives final_obs, a copy "
            "is taken to reset in the step after its episode's end, as is Gymnasium's default."
        )


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """The attribute wins over the metadata, because Gymnasium's vector envs share one dict."""
    metadata = getattr(env, "metadata", None) or {}
    own = getattr(unwrapped(env), "autoreset_mode", None)
    if (mode := own or metadata.get("autoreset_mode")) is None:
        return None
    spelt = str(getattr(mode, "value", mode)).replace("_", "").replace("-", "").lower()
    for known in AutoresetMode:
        if known.value.lower() == spelt:
            return known
    raise UsageError(f"The vector env's autoreset_mode is {mode!r}, and no AutoresetMode.")


def mask_method(env: Any) -> MaskMethod | None:
    """Find sb3-contrib's `action_masks()`, unless a wrapper has changed the action space."""
    for layer in layers(env):
        method = getattr(layer, "action_masks", None)
        if callable(method) and getattr(layer, "action_space", None) == env.action_space:
            return method
    return None


def read_flag(value: Any) -> bool | None:
    """Read `terminated` or `truncated`, or return None. `bool` would take `[False]` for true."""
    if isinstance(value, Mapping):  # RLlib's form, for several agents
        return read_flag(value["__all__"]) if "__all__" in value else None if value else False
    try:
        array = np.asarray(False if value is None else value)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "biuf" or array.size > 1 or not np.isin(array, (0, 1)).all():
        return None
    return bool(array.any())


def read_number(value: Any) -> float | None:
    """Return None unless the value is one real number, alone or in an array, and not a bool."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return float(array.item()) if array.dtype.kind in "iuf" and array.size == 1 else None


def old_interface(sign: str) -> OldInterfaceError:
    return OldInterfaceError(
        f"The env's {sign}, as in the old Gym interface. Follow Gymnasium's: "
        "reset(seed=None, options=None) returns (observation, info), and step returns "
        "(observation, reward, terminated, truncated, info). Or wrap it with shimmy."
    )


def refuse_if_old(error: Exception, env: Any, method: str) -> None:
    """Explain an error from the env's `method` if the old Gym interface has caused it."""
    if isinstance(error, TypeError) and method == "reset":
        for keyword in ("seed", "options"):
            takes = (references.takes_keyword(layer.reset, keyword) for layer in layers(env))
            if repr(keyword) in str(error) and not all(takes):
                raise old_interface(f"reset takes no {keyword}") from None
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gymnasium.Wrapper)
    if in_wrapper and frame.f_code.co_name == method and "unpack" in str(error):
        if method == "reset" and "expected 2" in str(error):
            raise old_interface(OLD_RESET) from None
        if "expected 5, got 4" in str(error):
            raise old_interface(OLD_STEP) from None
