"""The public records that define an agent. Importing this loads neither NumPy nor Keras."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.sources import SOURCES, Source
from exarl_lite.config.presets import Preset
from exarl_lite.errors import UsageError
from exarl_lite.models.request import Network

# Words of a config file, of `train` and of the command line that are not settings.
_RESERVED = {"config", "config_path", "callbacks", "format_version", "help", "version"}


class ActionSpace(NamedTuple):
    """What `Algorithm.networks` is told of the env's actions."""

    continuous: bool  # a Box, whose bounds the networks see at -1 and 1
    dimensions: int
    width: int  # a Box's dimensions, or else the choices of all dimensions together


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A learning algorithm. Every agent is one; docs/algorithms.md has the recipe.

    `acting` names the way to act. Of several, the first that suits the action space is used.
    `data` is what it learns from: "replay", "rollouts", "minibatches" or "none".
    `networks(settings, actions)` gives a `Network` by name. The first one acts.
    `losses` has, by network and in the order of an update, `loss(settings, networks, batch)`.
    `settings` is a pydantic class of its own keys, each with a default.
    `defaults` changes those of other keys. It may be a function of `model_type`.
    `check(settings)` raises a `ValueError` for settings that it cannot work with.
    """

    acting: str | tuple[str, ...]
    data: str
    networks: Callable[[Any, ActionSpace], Mapping[str, Network]]
    losses: Mapping[str, Callable[[Any, Any, Any], Any] | str]
    settings: type[BaseModel] | None = None
    defaults: Mapping[str, Any] | Callable[[str], Mapping[str, Any]] = field(default_factory=dict)
    check: Callable[[Any], object] | None = None
    presets: Mapping[str, Preset] | None = None  # beneath `defaults`; None takes those of `data`

    def __post_init__(self) -> None:
        if not isinstance(self.data, str) or self.data not in SOURCES:
            raise UsageError(
                f"An Algorithm's data cannot be {self.data!r}. Use {', '.join(SOURCES)}."
            )
        if not callable(self.networks):
            raise UsageError("An Algorithm's networks must be a function of (settings, actions).")
        if not isinstance(self.losses, Mapping) or not all(
            callable(loss) or isinstance(loss, str) for loss in self.losses.values()
        ):
            raise UsageError("An Algorithm's losses must be a dict of functions, by network.")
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


def source_of(algorithm: Algorithm) -> Source:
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
