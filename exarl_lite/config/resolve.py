"""Defaults, then the config, then the flags, into one checked `Settings`."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from exarl_lite import references
from exarl_lite.config import consistency, files, foreign
from exarl_lite.config.defaults import defaults_for
from exarl_lite.config.entries import GIVEN, Entries, Remarks, entries_of
from exarl_lite.config.foreign import exarl_derived, exarl_folders, rllib
from exarl_lite.config.settings import Q_LEARNERS, Settings, may_be_unset
from exarl_lite.errors import UsageError

_NAMES_CODE = ("agent", "env", "env_wrappers", "model_type", "custom_model")
_KEYS_OF_A_RUN = 60  # a config with as many is a run's config.json, or a copy of one
_NAMES_FOLDER = ("warm_start", "load_env_path")

# What was given -> the built-in agent that `agent` is or varies, and the defaults that it changes.
Lineage = Callable[[Settings], tuple[str, Mapping[str, Any]]]


class Request(NamedTuple):
    config: Path | None
    overrides: Mapping[str, Any]
    resume: Path | None = None  # a run's folder, in place of a config


class Resolved(NamedTuple):
    settings: Settings
    notices: list[str]
    origins: dict[str, str]  # by key: where its value came from
    chosen: set[str]  # the keys that the user set, in any spelling
    unused: set[str]  # the spellings of those that have no effect


def resolve(
    config: Path | dict[str, Any] | None,
    overrides: Mapping[str, Any],
    lineage: Lineage,
    ranks: int = 1,
) -> Resolved:
    remarks = Remarks()
    if isinstance(config, dict):
        contents = {Path("the stored settings"): config}
    else:
        contents = {} if config is None else _read_files(config, overrides, remarks)
    given: Entries = {}
    for path, values in contents.items():
        given |= _read(values, str(path), given, remarks, path.parent, Path.cwd())
    given |= _read(overrides, GIVEN, given, remarks, Path.cwd())

    family, own_defaults = lineage(_validate(given))
    own = _read(own_defaults, "the agent's own defaults", {}, remarks)
    model_type = _validate(own | given).model_type if "model_type" in own | given else None
    usual = entries_of(defaults_for(family, model_type), f"default for {family}")
    so_far = _validate(usual | own | given)
    given = own | given
    exarl_derived.derive(
        given,
        so_far,
        q_learning=family in Q_LEARNERS,
        actors=max(1, (ranks - so_far.learner_procs) // so_far.process_per_env),
        folder={str(path) for path in contents if len(contents) > 1},
        sources=[*map(str, contents), GIVEN],
        remarks=remarks,
    )
    chosen = {key: entry for key, entry in given.items() if own.get(key) is not entry}
    unfitted = _validate(usual | given)
    # A run's own config lists every key. There, only a changed one was really chosen.
    complete = {str(path) for path, values in contents.items() if len(values) >= _KEYS_OF_A_RUN}
    defaults = consistency.fit_defaults(_validate(usual | own), family, set())
    spellings = {
        key: entry.spelling
        for key, entry in chosen.items()
        if entry.source not in complete or _differs(unfitted, defaults, key)
    }
    warmed = "warm_start" in spellings and chosen["warm_start"].source not in complete
    fixed = chosen.keys() - ({"epsilon"} - spellings.keys() if warmed else set())
    settings = consistency.fit_defaults(unfitted, family, fixed)
    consistency.refuse_conflicts(settings, family)
    consistency.remark(settings, family, spellings, remarks)
    origins = _origins(settings, unfitted, usual | given)
    return Resolved(settings, remarks.notices(), origins, set(chosen), remarks.unused())


def check_alone(key: str, value: Any, source: Path) -> Any:
    """`value` as the setting takes it, whatever the other settings are."""
    entries = _read({key: value}, str(source), {}, Remarks(), source.parent, Path.cwd())
    settings = _validate(entries)
    return getattr(settings, next(iter(entries), ""), value)


def _differs(one: Settings, other: Settings, key: str) -> bool:
    return files.plain(getattr(one, key)) != files.plain(getattr(other, key))


def _read_files(
    config: Path, overrides: Mapping[str, Any], remarks: Remarks
) -> dict[Path, dict[str, Any]]:
    path = files.find_config(config)
    contents = {path: files.read_config(path)}
    if path.name == files.DEFAULT_FILE and exarl_folders.is_one(path.parent):
        top, flags = entries_of(contents[path], str(path)), entries_of(overrides, GIVEN)
        rllib.translate(flags, top)  # use_lstm picks a model's file too
        chosen = {key: entry.value for key, entry in (top | flags).items()}
        for further in exarl_folders.further_files(path.parent, chosen, remarks):
            contents[further] = files.read_config(further)
    return contents


def _read(
    values: Mapping[str, Any], source: str, earlier: Entries, remarks: Remarks, *folders: Path
) -> Entries:
    entries = entries_of(values, source)
    foreign.translate(entries, earlier, remarks)
    for key, entry in entries.items():
        value = entry.value
        if key not in Settings.model_fields:
            if key not in exarl_derived.KEYS:
                raise _unknown(key, source)
        elif may_be_unset(key) and str(value).lower() in ("null", "none"):
            value = None
        elif key in _NAMES_CODE:
            value = references.anchored(value, *folders)
        elif key in _NAMES_FOLDER:
            value = references.anchored_folder(value, *folders)
        entries[key] = entry._replace(value=value)
    return entries


def _unknown(key: str, source: str) -> UsageError:
    known = [*Settings.model_fields, *foreign.FOREIGN_KEYS]
    nearest = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "See --help for the settings."
    return UsageError(f"Unknown setting {reprlib.repr(key)}{_place(source)}. {hint}")


def _place(source: str) -> str:
    return "" if source == GIVEN else f" in {source}"


def _validate(entries: Entries) -> Settings:
    values = {key: entry.value for key, entry in entries.items() if key in Settings.model_fields}
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        value, spelling, source = entries[str(first["loc"][0])]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        cause = cause.replace("expected greater", "must be greater")
        cause = cause.replace("expected less", "must be less")
        raise UsageError(
            f"{spelling} cannot be {reprlib.repr(value)}{_place(source)}: {cause}."
        ) from None


def _origins(settings: Settings, unfitted: Settings, entries: Entries) -> dict[str, str]:
    origins = dict.fromkeys(Settings.model_fields, "default")
    for key, (_, spelling, source) in entries.items():
        origins[key] = source if spelling == key else f"{source}, from {spelling}"
    moved = [key for key in origins if _differs(settings, unfitted, key)]
    return origins | dict.fromkeys(moved, "default, fitted to other settings")
