"""Defaults, then the config, then the flags, into one checked `Settings`."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from exarl_lite import references
from exarl_lite.config import consistency, foreign
from exarl_lite.config.defaults import defaults_for
from exarl_lite.config.files import read_config
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError

_NAMES_CODE = ("agent", "env", "env_wrappers", "model_type", "custom_model")

# An agent's name -> the built-in agent that it is or varies, and the defaults that it changes.
Lineage = Callable[[str], tuple[str, Mapping[str, Any]]]


class Resolved(NamedTuple):
    settings: Settings
    notices: list[str]  # about settings that were given and have no effect


def resolve(config: Path | None, overrides: Mapping[str, Any], lineage: Lineage) -> Resolved:
    given: dict[str, Any] = {}
    if config is not None:
        folder = config if config.is_dir() else config.parent
        given = _tidy(read_config(config), {}, folder, Path.cwd())
    given |= _tidy(overrides, given, Path.cwd())
    checked = _validate(given)
    given = {key: getattr(checked, key) for key in given}

    family, own_defaults = lineage(checked.agent)
    own_defaults = _tidy(own_defaults, {})
    model_type = _validate(own_defaults | given).model_type
    chosen = "model_type" in own_defaults | given
    defaults = _validate(defaults_for(family, model_type if chosen else None) | own_defaults)

    settings = defaults.model_copy(update=given)
    changed = {key for key, value in given.items() if value != getattr(defaults, key)}
    settings = consistency.fit_defaults(settings, family, set(given))
    consistency.refuse_conflicts(settings, family)
    return Resolved(settings, consistency.notices(settings, family, changed))


def _tidy(source: Mapping[str, Any], earlier: Mapping[str, Any], *folders: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for spelling, value in source.items():
        key = spelling.strip().lower().replace("-", "_")
        if key in values:
            raise UsageError(f"{key} is set twice, once as {spelling!r}. Keep one.")
        values[key] = value
    values = foreign.translate(values, earlier)
    for key, value in values.items():
        if key not in Settings.model_fields:
            raise _unknown(key)
        if Settings.model_fields[key].default is None and str(value).lower() in ("null", "none"):
            values[key] = None
        elif key in _NAMES_CODE:
            values[key] = references.anchored(value, *folders)
    return values


def _unknown(key: str) -> UsageError:
    known = [*Settings.model_fields, *foreign.FOREIGN_KEYS]
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "See --help for the settings."
    return UsageError(f"Unknown setting {reprlib.repr(key)}. {hint}")


def _validate(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        cause = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        cause = cause.replace("expected greater", "must be greater")
        cause = cause.replace("expected less", "must be less")
        raise UsageError(f"{key} cannot be {reprlib.repr(values[key])}: {cause}.") from None
