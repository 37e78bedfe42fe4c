"""Merges the defaults, the config and the flags into one checked `Settings`."""

from __future__ import annotations

import contextlib
import difflib
import reprlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from exarl_lite import paths
from exarl_lite.config import consistency, files, foreign, origin
from exarl_lite.config.entries import GIVEN, Entries, Notices, entries_of, tidy_key, word_of
from exarl_lite.config.foreign import exarl_derived, exarl_folders, rllib
from exarl_lite.config.settings import CODE_KEYS, MODEL_KEYS, PATH_KEYS, Settings
from exarl_lite.config.values import as_list, one_or_more
from exarl_lite.errors import UsageError

# These keys are read first, because they decide which agent is loaded and how.
_AGENT_KEYS = {
    "agent",
    "workflow",
    "backend",
    "verbose",
    "log_level",
    "load_env_path",
    "warm_start",
}
_START_KEYS = ("warm_start", "teacher", "demonstrations")

ConfigSource = Path | files.Config | dict[str, Any] | None
Layers = dict[str, Mapping[str, Any]]  # values by the name of their source; a later one wins


class AgentConfig(NamedTuple):
    """What an agent contributes to the settings."""

    kind: type[Settings]  # the class of settings, with the agent's own keys
    defaults: Callable[[str], Layers]  # for a model_type
    own_defaults: Mapping[str, Any]  # an `Agent`'s, which are read as a config is
    rules: Sequence[consistency.Rules]
    discrete_only: bool


class Request(NamedTuple):
    config: Path | None
    overrides: Mapping[str, Any]
    resume: Path | None = None  # a run's folder, in place of a config


class Resolved(NamedTuple):
    settings: Settings
    notices: list[str]
    origins: dict[str, str]  # where each key's value came from
    chosen: set[str]  # the keys that the user set, in any spelling
    unused: set[str]  # the user's spellings of the keys that have no effect


def resolve(
    config: ConfigSource,
    overrides: Mapping[str, Any],
    built_in: type[Settings],
    find_agent: Callable[[Settings], AgentConfig],
    ranks: int,
) -> Resolved:
    notices = Notices()
    configs = _read_configs(config, overrides, notices)
    sources = [(x.values, str(path), path.parent) for path, x in configs.items()]
    sources.append((dict(overrides), GIVEN, paths.start_folder()))

    def read_sources(kind: type[Settings], notices: Notices, only: Container[str] = ()) -> Entries:
        entries: Entries = {}
        for values, source, folder in sources:
            wanted = {key: x for key, x in values.items() if not only or tidy_key(key) in only}
            entries |= _read(kind, wanted, source, entries, notices, folder, paths.start_folder())
        return entries

    def read_defaults(model_type: str) -> Entries:
        entries: Entries = {}
        for source, values in agent.defaults(model_type).items():
            entries |= _read(kind, values, source, {}, notices)
        return entries

    agent = find_agent(_validate(built_in, read_sources(built_in, Notices(), _AGENT_KEYS)))
    kind = agent.kind
    general = consistency.GeneralRules(), consistency.TeachingRules(), consistency.ControlRules()
    rules = *agent.rules, *general
    given = read_sources(kind, notices)
    own = _read(kind, agent.own_defaults, "the agent's own defaults", {}, notices)
    given = own | given
    with _own_keys_aside(kind, given):
        rllib.settle(given, notices)

    # The defaults depend on model_type, which an agent may itself have a default for.
    model = {key: x for key, x in (read_defaults("MLP") | given).items() if key == "model_type"}
    defaults = read_defaults(_validate(built_in, model).model_type)
    so_far, unchanged = _validate(kind, defaults | given), _validate(kind, defaults | own)
    folder_keys = {tidy_key(key) for x in configs.values() for key in x.values}
    with _own_keys_aside(kind, given):
        exarl_derived.derive(
            given,
            so_far,
            defaults=unchanged,
            discrete_only=agent.discrete_only,
            actors=max(1, (ranks - so_far.learner_procs) // so_far.process_per_env),
            folder_keys=folder_keys if len(configs) > 1 else set(),
            sources=[source for _, source, _ in sources],
            notices=notices,
        )
    chosen = {key: entry for key, entry in given.items() if own.get(key) is not entry}
    merged = _validate(kind, defaults | given)

    # A run's own config lists every key, so only its values that differ from the defaults count.
    stored = {str(path): x.values for path, x in configs.items() if x.is_stored}
    unchanged = consistency.derive_defaults(unchanged, rules, set())
    spellings = {
        key: entry.spelling
        for key, entry in chosen.items()
        if entry.source not in stored or _differs(merged, unchanged, key)
    }
    kept = set(chosen)
    if any(_gains_start(values, merged) for values in stored.values()):
        kept -= {key for rule in rules for key in rule.derived_from_start} - spellings.keys()
    settings = consistency.derive_defaults(merged, rules, kept)
    files.refuse_placeholders(settings)
    consistency.refuse_conflicts(settings, rules)
    consistency.add_notices(settings, rules, spellings, notices)
    origins = _origins(settings, merged, defaults | given)
    return Resolved(settings, notices.lines(), origins, set(chosen), notices.unused())


def _gains_start(stored: Mapping[str, Any], s: Settings) -> bool:
    return any(stored.get(key) is None and getattr(s, key) is not None for key in _START_KEYS)


def check_alone(kind: type[Settings], key: str, value: Any, source: Path) -> Any:
    """Validates and converts one key's value, without regard to the other settings."""
    entries = _read(
        kind, {key: value}, str(source), {}, Notices(), source.parent, paths.start_folder()
    )
    return getattr(_validate(kind, entries), next(iter(entries), ""), value)


def _differs(one: Settings, other: Settings, key: str) -> bool:
    return files.plain(getattr(one, key)) != files.plain(getattr(other, key))


def _read_configs(
    config: ConfigSource, overrides: Mapping[str, Any], notices: Notices
) -> dict[Path, files.Config]:
    if isinstance(config, dict):
        config = files.Config(config, is_stored=False)
    if not isinstance(config, Path):
        return {} if config is None else {Path("the stored settings"): config}
    path = files.find_config(config)
    configs = {path: files.load_config(path)}
    if path.name == files.RUN_FILE:
        for changed in origin.changed_files(paths.absolute(path).parent):
            notices.add(origin.change_notice(changed))
    if path.name == files.DEFAULT_FILE and exarl_folders.is_exarl_folder(path.parent):
        top, flags = entries_of(configs[path].values, str(path)), entries_of(overrides, GIVEN)
        rllib.translate(flags, top)  # use_lstm picks a model's file too
        chosen = {key: entry.value for key, entry in (top | flags).items()}
        for further in exarl_folders.further_files(path.parent, chosen, notices):
            configs[further] = files.load_config(further)
    return configs


def _read(
    kind: type[Settings],
    values: Mapping[str, Any],
    source: str,
    earlier: Entries,
    notices: Notices,
    *folders: Path,
) -> Entries:
    entries, fields = entries_of(values, source), kind.model_fields
    with _own_keys_aside(kind, entries):
        foreign.translate(entries, earlier, notices)
    for key, entry in entries.items():
        value = entry.value
        if key not in fields:
            if key not in foreign.SETTLED_LAST:
                raise _unknown(kind, key, source)
        elif type(None) in get_args(fields[key].annotation) and word_of(entry) in ("null", "none"):
            value = None
        elif key in CODE_KEYS:
            with contextlib.suppress(ValueError):  # validation reports it later
                value = as_list(value) if key == "env_wrappers" else value
            value = paths.resolve_reference(value, *map(paths.absolute, folders))
        elif key in PATH_KEYS:
            value = one_or_more(value) if key == "demonstrations" else value
            value = paths.resolve_path(value, *map(paths.absolute, folders))
        elif key in MODEL_KEYS:
            value = paths.map_models(
                value, lambda file: paths.resolve_path(file, *map(paths.absolute, folders))
            )
        entries[key] = entry._replace(value=value)
    return entries


@contextmanager
def _own_keys_aside(kind: type[Settings], entries: Entries) -> Iterator[None]:
    """Hides a user's algorithm's own keys from the translation of other frameworks' keys."""
    names = entries.keys() & kind.model_fields.keys() & set(foreign.FOREIGN_KEYS)
    aside = {key: entries.pop(key) for key in names}
    yield
    entries |= aside


def _unknown(kind: type[Settings], key: str, source: str) -> UsageError:
    known = foreign.SUGGESTIONS | {name: name for name in kind.model_fields}
    nearest = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.8)
    nearest += [name for name in kind.model_fields if len(key) > 3 and name.startswith(key)]
    hint = f"Did you mean {known[nearest[0]]}?" if nearest else "See --help all for the settings."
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


def _origins(settings: Settings, merged: Settings, entries: Entries) -> dict[str, str]:
    origins = dict.fromkeys(type(settings).model_fields, "default")
    for key, (_, spelling, source) in entries.items():
        origins[key] = source if spelling == key else f"{source}, from {spelling}"
    derived = [key for key in origins if _differs(settings, merged, key)]
    return origins | dict.fromkeys(derived, "default, derived from other settings")
