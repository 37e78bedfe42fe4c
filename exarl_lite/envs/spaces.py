"""Converts Gymnasium spaces to plain descriptions that can be sent and stored, and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from exarl_lite.envs.actions import Actions, ActionSpec
from exarl_lite.envs.observations import LARGEST_EXACT, Part
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

# An action's bound means "no limit" from these sizes on. The first is for round numbers.
_ROUND_NO_LIMIT, _NO_LIMIT = 0.999999e9, 1e12
_INTEGER_LIMITS = (2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64)
_DOUBTFUL = 0.999999e6  # round, symmetric bounds from this size on get a notice
_WIDEST_RATIO = 1e6  # two bounds of one sign within this ratio are real limits, however large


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
        yield _box_part(space, path)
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


def _box_part(space: spaces.Box, path: tuple[str | int, ...]) -> Part:
    dtype, shape = np.dtype(space.dtype), _ints(space.shape)
    if dtype.kind == "f":
        precise = dtype.itemsize > 4
        return Part(path, "box", shape, "float64" if precise else "float32", precise=precise)
    largest = np.abs([space.low, space.high], dtype=float).max(initial=0)
    return Part(path, "box", shape, dtype.name, precise=bool(largest > LARGEST_EXACT))


def action_spec(space: Any, bins: int | None = None) -> ActionSpec:
    """`bins` turns a Box into that many choices per dimension."""
    leaves: dict[str, ActionSpec] = {}
    form = _action_form(space, "action", leaves)
    if not any(math.prod(leaf.shape) for leaf in leaves.values()):
        raise UsageError(f"The action space {space} is empty, so there is nothing to choose.")
    if bins is not None:
        leaves = {name: _binned(leaf, bins, name) for name, leaf in leaves.items()}
    return _joined_leaves(leaves)._replace(form=form) if "items" in form else leaves["action"]


def _action_form(space: Any, name: str, leaves: dict[str, ActionSpec]) -> dict[str, Any]:
    """Return the `ActionSpec.form` of the space, and add its leaves to `leaves`."""
    if isinstance(space, spaces.Dict):
        keys = sorted(space.spaces, key=str)
        items = [[key, _action_form(space[key], f"{name}.{key}", leaves)] for key in keys]
        return {"type": "Dict", "items": items}
    if isinstance(space, spaces.Tuple):
        forms = [_action_form(x, f"{name}.{i}", leaves) for i, x in enumerate(space.spaces)]
        return {"type": "Tuple", "items": forms}
    if name in leaves:
        raise UsageError(f"Two parts of the action space are both called {name}. Rename one.")
    leaf = leaves[name] = _action_leaf(space, name)
    return {"type": leaf.kind, "shape": list(leaf.shape), "dtype": leaf.dtype}


def _action_leaf(space: Any, name: str) -> ActionSpec:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        kind = "discrete" if isinstance(space, spaces.Discrete) else "multi_discrete"
        return ActionSpec(kind, _ints(space.shape), str(space.dtype), *_categories(space))
    if isinstance(space, spaces.MultiBinary):
        count = math.prod(space.shape)
        return ActionSpec("multi_binary", _ints(space.shape), "int8", (2,) * count, (0,) * count)
    if not isinstance(space, spaces.Box):
        subject = "The action space" if name == "action" else name
        raise UsageError(
            f"{subject} is a {type(space).__name__}. Wrap the env (env_wrappers) so that it takes "
            "Discrete, MultiDiscrete, MultiBinary or Box actions, or a Dict or Tuple of them."
        )
    stated = _bounds(space.low), _bounds(space.high)
    low = tuple(map(functools.partial(_limit, -1), *stated, space.bounded_below.ravel()))
    high = tuple(map(functools.partial(_limit, 1), *stated[::-1], space.bounded_above.ravel()))
    spec = ActionSpec("box", _ints(space.shape), str(space.dtype), low=low, high=high)
    return spec if (low, high) == stated else spec._replace(stated=stated)


def _limit(outward: int, bound: float | None, other: float | None, is_given: bool) -> float | None:
    """Return `bound`, or None if it means "no limit". `outward` is -1 for a lower bound, else 1.

    Size alone cannot tell: 2.5e9 W is a limit, and so is either end of 1e19 to 1e20 per m^3.
    """
    if bound is None or not is_given:  # Gymnasium turns an integer Box's infinity into a number
        return None
    is_round = _is_power_of_ten(bound) or abs(bound) in _INTEGER_LIMITS
    if abs(bound) < (_ROUND_NO_LIMIT if is_round else _NO_LIMIT):
        return bound
    is_near = other is not None and other / bound > 1 / _WIDEST_RATIO
    return bound if is_near or bound * outward < 0 else None


def _is_power_of_ten(bound: float) -> bool:
    """The tolerance is float32's, so 999999999 counts."""
    size = abs(bound)
    return size > 0 and math.isclose(size, 10.0 ** round(math.log10(size)), rel_tol=1e-6)


def no_limit(spec: ActionSpec) -> str:
    """Return a notice about the first bound that was taken to mean "no limit", if any was."""
    for entry, (low, high) in enumerate(zip(*spec.stated, strict=True)):
        for outward, bound, other in ((-1, low, high), (1, high, low)):
            if _limit(outward, bound, other, is_given=True) != bound:
                return (
                    f"The bound {bound:g}, in {Actions(spec).entry_name(entry)}"
                    f'{"" if spec.form else " of the action"}, is taken to mean "no limit". If '
                    "the actions are really that large, wrap the env (env_wrappers) in "
                    "gymnasium.wrappers.RescaleAction, or use a larger unit."
                )
    return ""


def about_bounds(spec: ActionSpec) -> Iterator[str]:
    """Yield notices about bounds that could be read in two ways."""
    if taken := no_limit(spec):
        yield taken
    for low, high in zip(spec.low, spec.high, strict=True):
        if high is not None and high >= _DOUBTFUL and low == -high and _is_power_of_ten(high):
            yield (
                f"An action goes from {-high:g} to {high:g}, and the policy explores all of that. "
                'If those bounds mean "no limit", give the Box real ones, or infinity.'
            )
            return


def _binned(leaf: ActionSpec, bins: int, name: str) -> ActionSpec:
    if leaf.kind != "box":
        return leaf
    # A stored policy's bins may span bounds that mean "no limit". A new run is refused later.
    leaf = leaf.as_stated()._replace(stated=leaf.stated)
    if None in leaf.low + leaf.high:
        raise UsageError(
            f"convert_action_type cannot bin {name}, which is unbounded. Give its Box the "
            "actuators' real limits, or use an agent that takes a Box."
        )
    return leaf._replace(kind="binned_box", sizes=(bins,) * len(leaf.low))


def _joined_leaves(named: dict[str, ActionSpec]) -> ActionSpec:
    leaves, kinds = list(named.values()), {leaf.kind: name for name, leaf in named.items()}
    if "box" in kinds and len(kinds) > 1:
        raise UsageError(
            f"The action space mixes a Box, {kinds.pop('box')}, with discrete choices, "
            f"{next(iter(kinds.values()))}, and no agent takes both. Set convert_action_type to "
            "Discrete, which bins each Box. Or make each choice a Box of integers, such as "
            "Box(0, 2, (), np.int64), which gets the nearest whole number."
        )
    if "binned_box" in kinds:
        leaves = [leaf if leaf.low else _as_bins(leaf) for leaf in leaves]

    def joined(field: str, specs: Iterable[ActionSpec]) -> tuple[Any, ...]:
        return tuple(value for spec in specs for value in getattr(spec, field))

    stated = tuple(joined(side, map(ActionSpec.as_stated, leaves)) for side in ("low", "high"))
    return ActionSpec(
        leaves[0].kind if leaves[0].kind in ("box", "binned_box") else "multi_discrete",
        (sum(math.prod(leaf.shape) for leaf in leaves),),
        np.result_type(*(leaf.dtype for leaf in leaves)).name,
        sizes=joined("sizes", leaves),
        starts=joined("starts", leaves),
        low=joined("low", leaves),
        high=joined("high", leaves),
        stated=stated if any(leaf.stated for leaf in leaves) else (),
    )


def _as_bins(leaf: ActionSpec) -> ActionSpec:
    high = tuple(start + size - 1.0 for start, size in zip(leaf.starts, leaf.sizes, strict=True))
    low = tuple(map(float, leaf.starts))
    return leaf._replace(kind="binned_box", starts=(), low=low, high=high)


def _categories(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return _ints(sizes), _ints(space.start)


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def _bounds(values: Array) -> tuple[float | None, ...]:
    # Envs write "no bound" as the largest float32 about as often as they write infinity.
    return tuple(float(value) if abs(float(value)) < 1e30 else None for value in values.ravel())


def describe(space: Any) -> dict[str, Any]:
    """Convert an observation space to JSON. `rebuild` converts it back."""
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
    """Bounds are text, because JSON has no infinity. If all are equal, only one is kept."""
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
