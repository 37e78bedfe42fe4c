"""The public records that define an agent. Importing this loads neither NumPy nor Keras."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.sources import SOURCES, DataKind
from exarl_lite.config.presets import Preset
from exarl_lite.errors import UsageError
from exarl_lite.models.request import Network, is_name

# Words of a config file, of `train` and of the command line that are not settings.
_RESERVED = {"config", "config_path", "callbacks", "format_version", "help", "version"}
IMITATION = "imitation"  # the source of the steps that a teacher or demonstrations have advised
_OWN_EXTRAS = (
    "advice",
    "discount_index",
    "evaluated",
)  # `trajectory` would import NumPy


class ActionSpace(NamedTuple):
    """What `Algorithm.networks` is told of the env's actions."""

    continuous: bool  # a Box, whose bounds the networks see at -1 and 1
    dimensions: int
    width: int  # a Box's dimensions, or else how many outputs score the discrete actions


LossFunction = Callable[[Any, Any, Any], Any] | str  # of (settings, networks, batch), or its name


@dataclass(frozen=True)
class Loss:
    """A loss function, with the network that it trains and the source of its batches.

    Losses that have the same network and source are added up.
    """

    function: LossFunction  # called as function(settings, networks, batch)
    _: KW_ONLY
    network: str  # the name of the network that it trains
    source: str | None = None  # None is the algorithm's `data`; "imitation" is the advised steps


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A learning algorithm, as networks and losses. docs/algorithms.md shows how to write one.

    `defaults` holds its defaults for other keys, or is a function from `model_type` to those.
    """

    acting: str | tuple[str, ...]  # the way to act; of several, the first that suits the env
    data: str  # the source that it learns from, such as "replay" or "rollouts"
    networks: Callable[[Any, ActionSpace], Mapping[str, Network]]  # by name; the first one acts
    losses: Mapping[str, LossFunction | Loss]  # a plain function trains the network of its name
    info_keys: tuple[str, ...] = ()  # the numbers in the env's `info` that `batch.extras` holds
    settings: type[BaseModel] | None = None  # its own keys, each with a default
    defaults: Mapping[str, Any] | Callable[[str], Mapping[str, Any]] = field(default_factory=dict)
    check: Callable[[Any], object] | None = None  # raises ValueError for settings that it refuses
    presets: Mapping[str, Preset] | None = None  # beneath `defaults`; None takes those of `data`

    def __post_init__(self) -> None:
        if not isinstance(self.data, str) or self.data not in SOURCES:
            raise UsageError(
                f"An Algorithm's data cannot be {self.data!r}. Use {', '.join(SOURCES)}."
            )
        if not callable(self.networks):
            raise UsageError("An Algorithm's networks must be a function of (settings, actions).")
        if not isinstance(self.losses, Mapping) or not all(
            callable(x.function) or isinstance(x.function, str) for x in _losses(self).values()
        ):
            raise UsageError("An Algorithm's losses must be a dict of functions, or of Loss.")
        for name, loss in _losses(self).items():
            if not is_name(name) or loss.source not in (None, self.data, IMITATION):
                raise UsageError(
                    f"An Algorithm's loss {name!r} needs a name of letters, digits and _, and "
                    f'None, "{self.data}" or "{IMITATION}" as its source.'
                )
        if not isinstance(self.info_keys, tuple | list) or not all(
            isinstance(key, str) and key not in _OWN_EXTRAS for key in self.info_keys
        ):
            raise UsageError(
                f"An Algorithm's info_keys must be a tuple of keys other than {_OWN_EXTRAS}, "
                f"not {self.info_keys!r}."
            )
        if not (isinstance(self.defaults, Mapping) or callable(self.defaults)):
            raise UsageError("An Algorithm's defaults must be a dict, or a function of model_type.")
        if self.settings is not None:
            _check_keys(self.settings)


def _check_keys(own: Any) -> None:
    if not (isinstance(own, type) and issubclass(own, BaseModel)):
        raise UsageError(
            f"An Algorithm's settings must be a pydantic.BaseModel class, not {own!r}."
        )
    for name, definition in own.model_fields.items():
        if name in AgentSettings.model_fields:
            raise UsageError(
                f"{own.__name__} defines {name}, which is a setting already. Use it as it is, and "
                "change its default in the Algorithm's defaults."
            )
        if name in _RESERVED or hasattr(AgentSettings, name):
            raise UsageError(f"{own.__name__} defines {name}, a reserved name. Choose another.")
        if not re.fullmatch("[a-z][a-z0-9_]*", name):
            raise UsageError(f"{own.__name__} defines {name}, but keys are in lower-case ASCII.")
        if definition.is_required():
            raise UsageError(f"{own.__name__} defines {name} without a default. Give it one.")


def _losses(algorithm: Algorithm) -> dict[str, Loss]:
    return {
        x: y if isinstance(y, Loss) else Loss(y, network=x) for x, y in algorithm.losses.items()
    }


def losses_by_network(algorithm: Algorithm, source: str) -> dict[str, dict[str, LossFunction]]:
    """The losses of one source, by their network and then by their own name, in their order."""
    found: dict[str, dict[str, LossFunction]] = {}
    for name, loss in _losses(algorithm).items():
        if (loss.source or algorithm.data) == source:
            found.setdefault(loss.network, {})[name] = loss.function
    return found


def source_of(algorithm: Algorithm) -> DataKind:
    return SOURCES[algorithm.data]


def ways_to_act(algorithm: Algorithm) -> tuple[str, ...]:
    acting = algorithm.acting
    return tuple(acting) if isinstance(acting, tuple | list) else (acting,)


@dataclass(frozen=True, kw_only=True)
class Agent:
    """A variant of the built-in agent `based_on`, with another `loss`, other `defaults`, or both.

    `loss(terms)` returns each step's loss, shaped (batch, time). docs/agents.md lists the terms.
    """

    based_on: str
    loss: Callable[[Any], Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
