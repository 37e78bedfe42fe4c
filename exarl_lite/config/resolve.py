"""Defaults, then the config, then the flags, into one checked `Settings`."""

from __future__ import annotations

import contextlib
import difflib
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from exarl_lite import paths
from exarl_lite.config import consistency, files, foreign, origin
from exarl_lite.config.entries import GIVEN, Entries, Remarks, entries_of, tidy_key
from exarl_lite.config.foreign import exarl_derived, exarl_folders, rllib
from exarl_lite.config.settings import NAMES_CODE, NAMES_PATH, Settings
from exarl_lite.config.values import as_list
from exarl_lite.errors import UsageError

_LOAD_THE_AGENT = (
    "agent",
    "workflow",
    "backend",
    "verbose",
    "log_level",
    "load_env_path",
    "warm_start",
)
_STARTS = ("warm_start", "teacher", "demonstrations")


class AgentConfig(NamedTuple):
    """What an agent adds to the reading of settings."""

    name: str
    kind: type[Settings]  # with its own keys
    defaults: Callable[[str], Mapping[str, Any]]  # by model_type
    own_defaults: Mapping[str, Any]  # of an `Agent`, in any spelling that a config takes
    rules: Sequence[consistency.Rules]
    discrete_only: bool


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
    config: Path | files.Config | dict[str, Any] | None,
    overrides: Mapping[str, Any],
    built_in: type[Settings],
    find_agent: Callable[[Settings], AgentConfig],
    ranks: int,
) -> Resolved:
    """The agent is found first, as it decides which other keys there are."""
    remarks = Remarks()
    configs = _read_configs(config, overrides, remarks)
    contents = {path: x.values for path, x in configs.items()}
    stored = {str(path) for path, x in configs.items() if x.is_stored}

    def read_all(kind: type[Settings], remarks: Remarks, only: Sequence[str] = ()) -> Entries:
        entries: Entries = {}
        sources = [(values, str(path), path.parent) for path, values in contents.items()]
        for values, source, folder in (*sources, (overrides, GIVEN, paths.start_folder())):
            wanted = {key: x for key, x in values.items() if not only or tidy_key(key) in only}
            entries |= _read(kind, wanted, source, entries, remarks, folder, paths.start_folder())
        return entries

    agent = find_agent(_validate(built_in, read_all(built_in, Remarks(), _LOAD_THE_AGENT)))
    kind, rules = (
        agent.kind,
        (*agent.rules, consistency.GeneralRules(), consistency.TeachingRules()),
    )
    given = read_all(kind, remarks)
    own = _read(kind, agent.own_defaults, "the agent's own defaults", {}, remarks)
    given = own | given
    with _own_keys_aside(kind, given):
        rllib.settle(given, remarks)

    def defaults_for(model_type: str) -> Entries:
        return _read(kind, agent.defaults(model_type), f"default for {agent.name}", {}, remarks)

    named = {key: x for key, x in (defaults_for("MLP") | given).items() if key == "model_type"}
    usual = defaults_for(_validate(built_in, named).model_type)
    so_far, unchanged = _validate(kind, usual | given), _validate(kind, usual | own)
    with _own_keys_aside(kind, given):
        exarl_derived.derive(
            given,
            so_far,
            defaults=unchanged,
            discrete_only=agent.discrete_only,
            actors=max(1, (ranks - so_far.learner_procs) // so_far.process_per_env),
            folder={tidy_key(key) for x in contents.values() for key in x if len(contents) > 1},
            sources=[*map(str, contents), GIVEN],
            remarks=remarks,
        )
    chosen = {key: entry for key, entry in given.items() if own.get(key) is not entry}
    unfitted = _validate(kind, usual | given)
    # A run's own config lists every key. There, only a changed one was really chosen.
    defaults = consistency.fit_defaults(unchanged, rules, set())
    spellings = {
        key: entry.spelling
        for key, entry in chosen.items()
        if entry.source not in stored or _differs(unfitted, defaults, key)
    }
    fixed = set(chosen)
    if any(key in spellings and chosen[key].source not in stored for key in _STARTS):
        fixed -= {key for rule in rules for key in rule.follows_the_start} - spellings.keys()
    settings = consistency.fit_defaults(unfitted, rules, fixed)
    files.refuse_placeholders(settings)
    consistency.refuse_conflicts(settings, rules)
    consistency.remark(settings, rules, spellings, remarks)
    origins = _origins(settings, unfitted, usual | given)
    return Resolved(settings, remarks.notices(), origins, set(chosen), remarks.unused())


def check_alone(kind: type[Settings], key: str, value: Any, source: Path) -> Any:
    """`value` as the setting takes it, whatever the other settings are."""
    entries = _read(
        kind, {key: value}, str(source), {}, Remarks(), source.parent, paths.start_folder()
    )
    return getattr(_validate(kind, entries), next(iter(entries), ""), value)


def _differs(one: Settings, other: Settings, key: str) -> bool:
    return files.plain(getattr(one, key)) != files.plain(getattr(other, key))


def _read_configs(
    config: Path | files.Config | dict[str, Any] | None,
    overrides: Mapping[str, Any],
    remarks: Remarks,
) -> dict[Path, files.Config]:
    if isinstance(config, dict):
        config = files.Config(config, is_stored=False)
    if not isinstance(config, Path):
        return {} if config is None else {Path("the stored settings"): config}
    path = files.find_config(config)
    configs = {path: files.load_config(path)}
    if path.name == files.RUN_FILE:
        for changed in origin.changed_files(paths.absolute(path).parent):
            remarks.say(origin.change_notice(changed))
    if path.name == files.DEFAULT_FILE and exarl_folders.is_one(path.parent):
        top, flags = entries_of(configs[path].values, str(path)), entries_of(overrides, GIVEN)
        rllib.translate(flags, top)  # use_lstm picks a model's file too
        chosen = {key: entry.value for key, entry in (top | flags).items()}
        for further in exarl_folders.further_files(path.parent, chosen, remarks):
            configs[further] = files.load_config(further)
    return configs


def _read(
    kind: type[Settings],
    values: Mapping[str, Any],
    source: str,
    earlier: Entries,
    remarks: Remarks,
    *folders: Path,
) -> Entries:
    entries, fields = entries_of(values, source), kind.model_fields
    with _own_keys_aside(kind, entries):
        foreign.translate(entries, earlier, remarks)
    for key, entry in entries.items():
        value = entry.value
        if key not in fields:
            if key not in foreign.SETTLED_LAST:
                raise _unknown(kind, key, source)
        elif type(None) in get_args(fields[key].annotation) and _says_unset(value):
            value = None
        elif key in NAMES_CODE:
            with contextlib.suppress(ValueError):  # which validation reports
                value = as_list(value) if key == "env_wrappers" else value
            value = paths.resolve_reference(value, *map(paths.absolute, folders))
        elif key in NAMES_PATH:
            value = paths.resolve_path(value, *map(paths.absolute, folders))
        entries[key] = entry._replace(value=value)
    return entries


def _says_unset(value: Any) -> bool:
    return str(value).lower() in ("null", "none")


@contextmanager
def _own_keys_aside(kind: type[Settings], entries: Entries) -> Iterator[None]:
    """A user's algorithm may have a key that another framework has too. It is not translated."""
    names = entries.keys() & kind.model_fields.keys() & set(foreign.FOREIGN_KEYS)
    aside = {key: entries.pop(key) for key in names}
    yield
    entries |= aside


def _unknown(kind: type[Settings], key: str, source: str) -> UsageError:
    known = foreign.SUGGESTIONS | {name: name for name in kind.model_fields}
    nearest = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.8)
    nearest += [name for name in kind.model_fields if len(key) > 3 and name.startswith(key)]
    hint = f"Did you mean {known[nearest[0]]}?" if nearest else "See --help for the settings."
    return UsageError(f"Unknown setting {reprlib.repr(key)}{_place(source)}. {hint}")


def _place(source: str) -> str:
    return "" if source == GIVEN else f" in {source}"


def _validate(kind: type[Settings], entries: Entries) -> Settings:
    values = {key: entry.value for key, entry in entries.items() if key in kind.model_fields}
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        cause = cause.replace("expected greater", "must be greater")
        cause = cause.replace("expected less", "must be less")
        if not first["loc"] or first["loc"][0] not in entries:  # from an algorithm's own validator
            raise UsageError(f"The agent refuses its settings: {cause.rstrip('.')}.") from None
        value, spelling, source = entries[str(first["loc"][0])]
        raise UsageError(
            f"{spelling} cannot be {reprlib.repr(value)}{_place(source)}: {cause}."
        ) from None


def _origins(settings: Settings, unfitted: Settings, entries: Entries) -> dict[str, str]:
    origins = dict.fromkeys(type(settings).model_fields, "default")
    for key, (_, spelling, source) in entries.items():
        origins[key] = source if spelling == key else f"{source}, from {spelling}"
    moved = [key for key in origins if _differs(settings, unfitted, key)]
    return origins | dict.fromkeys(moved, "default, fitted to other settings")
