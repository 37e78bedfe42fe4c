"""Gymnasium spaces to plain descriptions that can be sent and stored, and back."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from exarl_lite.envs.actions import ActionSpec
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array


def observation_parts(space: Any) -> tuple[Part, ...]:
    parts = tuple(part for part in _leaves(space, ()) if part.size)
    if not parts:
        raise UsageError(f"The observation space {space} is empty, so there is nothing to act on.")
    return parts


def _leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, item in enumerate(space.spaces):
            yield from _leaves(item, (*path, position))
    elif isinstance(space, spaces.Box):
        dtype = np.dtype(space.dtype)
        yield Part(path, "box", _ints(space.shape), "float32" if dtype.kind == "f" else dtype.name)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield Part(path, "categorical", _ints(space.shape), "int32", *_categories(space))
    elif isinstance(space, spaces.MultiBinary):
        yield Part(path, "binary", _ints(space.shape), "int8")
    else:
        raise UsageError(
            f"{Part(path, '', (), '').name} is a {type(space).__name__} space, which has no fixed "
            "array form. Wrap the env (env_wrappers) so that this part becomes a Box, Discrete, "
            "MultiDiscrete or MultiBinary, or is left out."
        )


def action_spec(space: Any, bins: int | None = None) -> ActionSpec:
    """`bins` turns a Box into that many choices per dimension."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        kind = "discrete" if isinstance(space, spaces.Discrete) else "multi_discrete"
        return ActionSpec(kind, _ints(space.shape), str(space.dtype), *_categories(space))
    if isinstance(space, spaces.MultiBinary):
        count = math.prod(space.shape)
        return ActionSpec("multi_binary", _ints(space.shape), "int8", (2,) * count, (0,) * count)
    if not isinstance(space, spaces.Box):
        raise UsageError(
            f"The action space is a {type(space).__name__}. Wrap the env (env_wrappers) so that "
            "it takes Discrete, MultiDiscrete, MultiBinary or Box actions."
        )
    low, high = _bounds(space.low), _bounds(space.high)
    spec = ActionSpec("box", _ints(space.shape), str(space.dtype), low=low, high=high)
    if bins is None:
        return spec
    if None in low + high:
        raise UsageError(
            f"convert_action_type cannot bin the unbounded {space}. Use an agent that takes a Box."
        )
    return spec._replace(kind="binned_box", sizes=(bins,) * len(low))


def _categories(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return _ints(sizes), _ints(space.start)


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def _bounds(values: Array) -> tuple[float | None, ...]:
    # Envs write "no bound" as the largest float32 about as often as they write infinity.
    return tuple(float(value) if abs(float(value)) < 1e30 else None for value in values.ravel())


def describe(space: Any) -> dict[str, Any]:
    """An observation space as JSON, from which `rebuild` makes an equal one."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, describe(item)] for key, item in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [describe(item) for item in space.spaces]}
    if isinstance(space, spaces.Box):
        low, high = (_compact(bound) for bound in (space.low, space.high))
        shape = list(_ints(space.shape))
        return {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def _compact(bound: Array) -> list[str]:
    """As text, since JSON has no infinity; one entry where all are the same."""
    flat = bound.ravel()
    return [str(value + 0) for value in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]


def rebuild(description: dict[str, Any]) -> spaces.Space[Any]:
    match description:
        case {"type": "Dict", "items": items}:
            return spaces.Dict([(key, rebuild(item)) for key, item in items])
        case {"type": "Tuple", "items": items}:
            return spaces.Tuple([rebuild(item) for item in items])
        case {"type": "Box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            number = float if np.dtype(dtype).kind == "f" else int
            low, high = (
                np.resize(np.array([number(text) for text in bound], dtype), shape)
                for bound in (low, high)
            )
            return spaces.Box(low, high, tuple(shape), dtype)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, start=start)
    return spaces.MultiBinary(description["n"])
