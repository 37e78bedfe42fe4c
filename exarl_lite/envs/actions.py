"""Converts actions and their masks between the env's form and the models' form."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.observations import LARGEST_EXACT, value_at
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array

COARSEST_ROUNDING = 1e-3  # the largest that is harmless, as a share of a value's spread


class ActionSpec(NamedTuple):
    kind: str  # "discrete", "multi_discrete", "multi_binary", "box" or "binned_box"
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()  # choices in each dimension; none for a box
    starts: tuple[int, ...] = ()
    low: tuple[float | None, ...] = ()  # of a box; None where it is unbounded
    high: tuple[float | None, ...] = ()
    # The space's own `low` and `high`, if a number among them was taken to mean "no limit".
    stated: tuple[tuple[float | None, ...], ...] = ()
    # The structure of a Dict or Tuple. The other fields describe its leaves, joined in one vector.
    # A node is {"type": "Dict", "items": [[key, form], ...]} or {"type": "Tuple", "items": [...]}.
    # A leaf is {"type": its kind, "shape": [...], "dtype": ...}.
    form: dict[str, Any] | None = None

    def as_stated(self) -> ActionSpec:
        """Return the spec with the space's own bounds, even those that mean "no limit"."""
        if not self.stated:
            return self
        return self._replace(low=self.stated[0], high=self.stated[1], stated=())

    def in_single_precision(self) -> ActionSpec:
        """For comparing a plain Box of floats with one of another precision."""
        if self.form is not None or np.dtype(self.dtype).kind != "f":
            return self
        with np.errstate(over="ignore"):
            low, high = (
                tuple(x and float(np.float32(x)) for x in y) for y in (self.low, self.high)
            )
        return self._replace(dtype="float32", low=low, high=high)


class Leaf(NamedTuple):
    """A leaf of a Dict or Tuple action space, or the whole of any other."""

    path: tuple[str | int, ...]
    kind: str
    shape: tuple[int, ...]
    dtype: str
    entries: slice  # of the flat vector

    @property
    def name(self) -> str:
        return ".".join(map(str, ("action", *self.path)))

    def taken_from(self, flat: Array) -> Array:
        """(..., dimensions) -> (..., *shape)."""
        values = flat[..., self.entries].astype(self.dtype)
        return values.reshape((*flat.shape[:-1], *self.shape))


def _leaves(spec: ActionSpec) -> Iterator[Leaf]:
    def walk(form: dict[str, Any], path: tuple[str | int, ...]) -> Iterator[tuple[Any, ...]]:
        if "items" not in form:
            yield path, form["type"], tuple(form["shape"]), form["dtype"]
            return
        for key, item in form["items"] if form["type"] == "Dict" else enumerate(form["items"]):
            yield from walk(item, (*path, key))

    start, whole = 0, {"type": spec.kind, "shape": spec.shape, "dtype": spec.dtype}
    for path, kind, shape, dtype in walk(spec.form or whole, ()):
        yield Leaf(path, kind, shape, dtype, slice(start, start := start + math.prod(shape)))


def _filled(form: dict[str, Any], values: Iterator[Array]) -> Any:
    if form["type"] == "Dict":
        return {key: _filled(item, values) for key, item in form["items"]}
    if form["type"] == "Tuple":
        return tuple(_filled(item, values) for item in form["items"])
    value = next(values)
    return int(value) if form["type"] == "discrete" and not value.ndim else value


class Actions:
    """Converts actions. Inside the package, an action is a vector with one entry per dimension.

    A discrete entry is an index from zero. A box's entry is scaled so that its bounds are -1 and 1.
    As a model's input it has `width` entries: one for each choice of each dimension, or one per
    dimension of a box. A Dict or Tuple stays flat, even in the env's units, until `nested`.
    """

    def __init__(self, spec: ActionSpec) -> None:
        self.leaves = tuple(_leaves(spec))
        self.continuous = spec.kind == "box"
        self.dimensions = math.prod(spec.shape)
        self.choices = sum(spec.sizes)
        self.width = self.dimensions if self.continuous else self.choices
        self.dtype = np.dtype(np.float32 if self.continuous else np.int32)
        self.all_legal = np.ones(self.choices, bool)
        sizes = np.array(spec.sizes, int)
        self.offsets = np.cumsum(sizes) - sizes
        # (dimensions, most choices): where each choice sits in the flat vector, and if it exists
        columns = np.arange(max(spec.sizes, default=0))
        self.exists = columns < sizes[:, None]
        self.columns = np.where(self.exists, self.offsets[:, None] + columns, 0)
        self.even = bool(self.exists.all())
        # (dimensions,): where the env takes a whole number
        self.whole = np.concatenate(
            [np.full(math.prod(x.shape), np.dtype(x.dtype).kind != "f") for x in self.leaves]
        )
        self._rounds = bool(self.whole.any())
        self.scale_as(spec)

    def scale_as(self, spec: ActionSpec) -> None:
        """Use the bounds of `spec`, such as those that a stored policy was trained with."""
        self.spec = spec
        low = [-np.inf if bound is None else bound for bound in spec.low]
        high = [np.inf if bound is None else bound for bound in spec.high]
        self.bounds = np.array(low, np.float64), np.array(high, np.float64)
        self.affine = self._affine()

    @property
    def need_float64(self) -> bool:
        """Whether the env's own dtype can tell actions apart that float32 cannot."""
        origin, step = self.affine
        span = np.abs(step) * (1 if self.continuous else np.subtract(self.spec.sizes, 1))
        largest = np.abs(origin) + span
        is_coarse = (float32_step(largest) > COARSEST_ROUNDING * span) & (span > 0)
        lost = np.where(self.whole, largest > LARGEST_EXACT, is_coarse)
        wide = (x for x in self.leaves if not np.can_cast(x.dtype, np.float32))
        return any(lost[leaf.entries].any() for leaf in wide)

    def read(self, action: Any) -> Array:
        """One action in the env's form -> (dimensions,). A `ValueError` says what it should be."""
        flat = self.flat(action)
        try:
            values = np.asarray(flat, np.float64).reshape(self.dimensions)
        except (TypeError, ValueError):
            values = np.full(self.dimensions, np.nan)
        if self.spec.low:
            fits, wanted = np.isfinite(values).all(), f"finite numbers of shape {self.spec.shape}"
        else:
            low = np.array(self.spec.starts)
            high = low + self.spec.sizes - 1
            fits = (values == values.round().clip(low, high)).all()
            wanted = (
                f"whole numbers of shape {self.spec.shape}, from {low.tolist()} to {high.tolist()}"
            )
        if not fits:
            raise ValueError(wanted)
        return values

    def entry_name(self, entry: int) -> str:
        leaf = next(leaf for leaf in self.leaves if entry < leaf.entries.stop)
        return f"entry {entry - leaf.entries.start}" + f" of {leaf.name}" * bool(leaf.path)

    def by_dimension(self, flat: Array, fill: Any) -> Array:
        """(..., width) -> (..., dimensions, most choices), with `fill` where there is no choice."""
        if self.even:
            return flat.reshape(*flat.shape[:-1], *self.exists.shape)
        return np.where(self.exists, flat[..., self.columns], fill)

    def _affine(self) -> tuple[Array, Array]:
        """`origin` and `step` such that the env's action is `origin + step * action`."""
        if not self.spec.low:
            return np.array(self.spec.starts), np.ones(self.dimensions, int)
        low, high = self.bounds
        if not self.continuous:
            return low, (high - low) / np.maximum(np.array(self.spec.sizes) - 1, 1)
        # For scaling only, a range with one bound is 2 wide, and one with none is -1 to 1.
        near_low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        near_high = np.where(np.isfinite(high), high, near_low + 2)
        return (near_low + near_high) / 2, (near_high - near_low) / 2

    def to_env(self, actions: Array) -> list[Any]:
        """(batch, dimensions) -> a list of actions in the env's units, not yet `nested`."""
        if self.spec.kind == "discrete":
            return [index + self.spec.starts[0] for (index,) in actions.tolist()]
        values = self.in_env_units(actions)
        return [values[row, ...] for row in range(len(values))]

    def in_env_units(self, actions: Array) -> Array:
        """(batch, dimensions) -> (batch, *the action space's shape)."""
        origin, step = self.affine
        values = origin + step * actions
        if self.spec.low:
            values = np.minimum(np.maximum(values, self.bounds[0]), self.bounds[1])  # fast clip
            if self._rounds:
                values = np.where(self.whole, np.rint(values), values)
        return values.astype(self.spec.dtype).reshape(len(values), *self.spec.shape)

    def nested(self, action: Any) -> Any:
        """Give an action in the env's units, or a batch, the structure of the action space."""
        if self.spec.form is None:
            return action
        flat = np.where(self.whole, np.rint(action), action) if self._rounds else np.asarray(action)
        return _filled(self.spec.form, (leaf.taken_from(flat) for leaf in self.leaves))

    def flat(self, action: Any) -> Any:
        """The reverse of `nested`, for one action. A `ValueError` says what a leaf should be."""
        if self.spec.form is None:
            return action
        values = np.empty(self.dimensions)
        for leaf in self.leaves:
            try:
                given = np.asarray(value_at(action, leaf.path), np.float64)
                values[leaf.entries] = given.reshape(math.prod(leaf.shape))
            except (LookupError, TypeError, ValueError):
                wanted = f"a {self.spec.form['type']} with {leaf.name} of shape {leaf.shape}"
                raise ValueError(wanted) from None
        return values

    def by_name(self, action: Any) -> dict[str, Array]:
        """Split an action by the names that files use: "action", or "action.feed" and so on."""
        if self.spec.form is None:
            return {"action": np.asarray(action)}
        nest = self.nested(action)
        return {leaf.name: np.asarray(value_at(nest, leaf.path)) for leaf in self.leaves}

    def from_env(self, given: Array) -> Array:
        """The env's actions -> (batch, dimensions). A binned action goes to the nearest bin."""
        origin, step = self.affine
        values = (given.reshape(len(given), -1) - origin) / np.where(step == 0, 1, step)
        return (values if self.continuous else np.rint(values)).astype(self.dtype)

    def are_legal(self, actions: Array, mask: Array) -> Array:
        """(batch, dimensions) and (batch, choices) -> (batch,)."""
        if self.continuous:
            return np.ones(len(actions), bool)
        return np.asarray(np.take_along_axis(mask, actions + self.offsets, axis=1).all(axis=1))

    def read_mask(self, mask: Any, *, must_allow: bool = True) -> Array:
        """Return a flat boolean vector. Only `must_allow` makes an all-false mask an error."""
        if mask is None or self.continuous:
            return self.all_legal
        try:
            flat = flatten_mask(mask) if self.spec.form is None else self._joined_masks(mask)
        except (TypeError, ValueError):
            raise _bad_mask(f"should hold 0 or 1, but is {mask!r}") from None
        except LookupError:
            names, given = ", ".join(leaf.name for leaf in self.leaves), reprlib.repr(mask)
            raise _bad_mask(f"should have a mask for each of {names}, but is {given}") from None
        if self.spec.kind == "multi_binary":
            flat = _by_choice(flat, self.dimensions)
        if flat.size != self.choices:
            raise _bad_mask(f"should have {self.choices} entries, but has {flat.size}")
        legal = flat > 0
        if not np.logical_or.reduceat(legal, self.offsets).all():
            if must_allow:
                raise _bad_mask("leaves no legal action. Allow one, or end the episode")
            return self.all_legal
        return legal

    def _joined_masks(self, mask: Any) -> Array:
        """A Dict's or Tuple's mask has the same form as its actions, or is flat already."""
        if not isinstance(mask, Mapping) and all(map(np.isscalar, mask)):
            return flatten_mask(mask)
        pieces = []
        for leaf in self.leaves:
            own, sizes = value_at(mask, leaf.path), self.spec.sizes[leaf.entries]
            own = np.ones(sum(sizes)) if own is None else flatten_mask(own)
            pieces.append(_by_choice(own, len(sizes)) if leaf.kind == "multi_binary" else own)
        return np.concatenate(pieces)


def float32_step(values: Array) -> Array:
    return np.asarray(np.spacing(np.abs(values).astype(np.float32)), np.float64)


def _bad_mask(problem: str) -> EnvOutputError:
    return EnvOutputError(f"action_mask {problem}", "bad_mask")


def _by_choice(mask: Array, bits: int) -> Array:
    """Gymnasium's mask of a MultiBinary has an entry per bit: its value, or 2 if it is free."""
    return np.stack([mask != 1, mask != 0], axis=-1).ravel() if mask.size == bits else mask


def find_mask(*sources: Any) -> Any:
    """Each source is an info or an observation. The first that has a mask wins."""
    for source in sources:
        if isinstance(source, dict) and source.get("action_mask") is not None:
            return source["action_mask"]
    return None


def flatten_mask(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and any(not np.isscalar(item) for item in mask):
        return np.concatenate([flatten_mask(item) for item in mask])
    return np.asarray(mask, np.float32).ravel()
