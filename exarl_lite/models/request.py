"""What an algorithm asks of the model factory. The user's settings decide all before the heads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from exarl_lite.errors import UsageError

VALUE = "value"  # the head that estimates a state's value
Q_VALUES = "q_values"
Q_BY_DISCOUNT = "q_by_discount"  # what actors see beside the acting discount's Q_VALUES
LOG_STD = "log_std"
EPSILON_ACTING = "greedy_q"  # the way to act that explores by epsilon
ADDED_NOISE_ACTING = "deterministic"  # the one that explores by action_noise
DISCRETE_ACTING = (EPSILON_ACTING, "categorical")
_OWN_KEYS = ("dense", "head_dense", "activation", "layer_norm", "batch_norm", "dropout")


@dataclass(frozen=True)
class Head:
    """A linear output of `shape` per step, after dense layers of its own of the `hidden` widths.

    `gain` scales its initial weights. A `constant` head is learned, but is the same in every state.
    """

    shape: int | tuple[int, ...]
    _: KW_ONLY
    hidden: tuple[int, ...] = ()
    gain: float = 1.0
    constant: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list):
            raise UsageError(f"A Head's hidden must be a tuple of widths, not {self.hidden!r}.")
        if not axes_of(self) or not all(map(_is_count, (*axes_of(self), *self.hidden))):
            raise UsageError(f"A Head's shape and widths must be whole numbers from 1: {self}.")
        if self.constant and self.hidden:
            raise UsageError("A constant Head has no input, so it cannot have hidden layers.")


@dataclass(frozen=True, kw_only=True)
class Network:
    """The user's encoder, core and dense layers, then these `heads`. It has its own optimizer.

    With `target` it has a copy that follows `target_update_interval` and `tau`.
    It sits out the first `delay` updates, and then learns in one of every `period`, at
    `learning_rate` if that is not the setting's.
    With `fades_in`, or a `delay`, its rate rises from 0 as imitation fades.
    `model` has the keys of the model that differ from the user's for this network.
    With `takes_action`, an action joins the features before the heads, as in a critic.
    With `dueling`, the head "q_values" is a state's value plus advantages of zero mean.
    With `value_rescaling`, that head gives h(Q), which a policy undoes when it reports values.
    With `by_discount` and a `gamma` of auto, that head gets a first axis of discounts.
    With `looks_ahead`, a loss can run it on the steps that an n-step return passes through.
    """

    heads: Mapping[str, Head]
    target: bool = False
    period: int = 1
    delay: int = 0
    fades_in: bool = False
    model: Mapping[str, Any] = field(default_factory=dict)
    learning_rate: float | None = None
    takes_action: bool = False
    dueling: bool = False
    value_rescaling: bool = False
    by_discount: bool = False
    looks_ahead: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.heads, Mapping) or not all(
            is_name(name) and isinstance(head, Head) for name, head in self.heads.items()
        ):
            raise UsageError(
                "A Network's heads must be a dict of Head, by names of letters, digits and _."
            )
        if not _is_count(self.period):
            raise UsageError(f"A Network's period must be a whole number from 1: {self.period!r}.")
        if not (self.delay == 0 or _is_count(self.delay)):
            raise UsageError(f"A Network's delay must be a whole number from 0: {self.delay!r}.")
        if not (isinstance(self.model, Mapping) and self.model.keys() <= set(_OWN_KEYS)):
            raise UsageError(f"A Network's model must be a dict of any of {', '.join(_OWN_KEYS)}.")
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise UsageError(f"A Network's learning_rate must be above 0: {self.learning_rate!r}.")
        if (
            self.dueling or self.value_rescaling or self.by_discount
        ) and Q_VALUES not in self.heads:
            raise UsageError(
                f"A Network with dueling, value_rescaling or by_discount needs a head {Q_VALUES}."
            )


def axes_of(head: Head) -> tuple[int, ...]:
    return tuple(head.shape) if isinstance(head.shape, tuple | list) else (head.shape,)


def is_name(name: object) -> bool:
    """It becomes part of the names of layers, files and columns."""
    return isinstance(name, str) and name.isidentifier() and name.isascii() and name[0] != "_"


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1
