"""How an algorithm describes its networks. The user's settings give the other layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from exarl_lite.errors import UsageError

VALUE = "value"  # the head that estimates a state's value
Q_VALUES = "q_values"
Q_BY_DISCOUNT = "q_by_discount"  # the Q-values of every discount, as actors get them
LOG_STD = "log_std"
CAUTION = "caution"  # a head of ModelBased's policy: the logit of being near a limit
OBSERVATION = "observation"  # as the shape of a head
EPSILON_ACTING = "greedy_q"  # the way to act that explores by epsilon
ADDED_NOISE_ACTING = "deterministic"  # the one that explores by action_noise
DISCRETE_ACTING = (EPSILON_ACTING, "categorical")
_OWN_KEYS = ("dense", "head_dense", "activation", "layer_norm", "batch_norm", "dropout")


@dataclass(frozen=True)
class Head:
    """One output of a `Network`, such as its Q-values. Its last layer is linear."""

    shape: int | tuple[int, ...] | str  # for one step; "observation" is `batch.observation`'s width
    _: KW_ONLY
    hidden: tuple[int, ...] = ()  # the widths of dense layers that only this head has
    gain: float = 1.0  # a factor on the initial weights
    constant: bool = False  # the output is learned, but does not depend on the observation
    members: int | None = None  # makes it an ensemble, with this many outputs on a first axis

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list):
            raise UsageError(f"A Head's hidden must be a tuple of widths, not {self.hidden!r}.")
        axes = (1,) if self.shape == OBSERVATION else axes_of(self)
        if not axes or not all(
            map(_is_count, (*axes, *self.hidden, *[self.members] * (self.members is not None)))
        ):
            raise UsageError(f"A Head's shape and widths must be whole numbers from 1: {self}.")
        if self.constant and (self.hidden or self.members):
            raise UsageError("A constant Head has no input, so no hidden layers and no members.")


@dataclass(frozen=True, kw_only=True)
class Network:
    """One neural network of an `Algorithm`. The user's model settings give its other layers."""

    heads: Mapping[str, Head]  # the outputs, by name
    target: bool = False  # keep a target copy, updated by `tau` and `target_update_interval`
    period: int = 1  # train this network in one of every `period` updates
    delay: int = 0  # leave this network out of the first `delay` updates
    fades_in: bool = False  # its learning rate rises from 0 as imitation fades, as with a `delay`
    model: Mapping[str, Any] = field(default_factory=dict)  # model settings for this network only
    learning_rate: float | None = None  # for its own optimizer; None uses the run's setting
    takes_action: bool = False  # the heads get an action as a further input, as in a critic
    dueling: bool = False  # the head "q_values" is a state's value plus advantages of zero mean
    value_rescaling: bool = False  # "q_values" is h(Q), a signed square root; `Policy` undoes it
    by_discount: bool = False  # with `gamma` auto, "q_values" gets a first axis of discounts
    looks_ahead: bool = False  # a loss may apply it to the steps within an n-step return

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


def axes_of(head: Head) -> tuple[Any, ...]:
    return tuple(head.shape) if isinstance(head.shape, tuple | list) else (head.shape,)


def scoring_head(acting: str | None, dueling: bool) -> str | None:
    """The head whose highest output is the best discrete action, if the network has one."""
    if acting == EPSILON_ACTING:
        return "advantage" if dueling else Q_VALUES
    return "logits" if acting in DISCRETE_ACTING else None


def is_name(name: object) -> bool:
    """Whether `name` can be part of the name of a layer, a file and a column."""
    return isinstance(name, str) and name.isidentifier() and name.isascii() and name[0] != "_"


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1
