"""The built-in keys and their defaults in words, for the help, the schema and the manual."""

from __future__ import annotations

import json
from typing import Any

from exarl_lite.agents import settings as shared
from exarl_lite.agents.configure import defaults_of, settings_class
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.config.cores import CORES
from exarl_lite.config.files import plain
from exarl_lite.config.settings import SECTIONS, Settings

_ANY_CORE = "file.py:core"  # a user's own, which has no defaults beyond those of memory


def keys_by_section() -> dict[str, list[str]]:
    """The built-in keys. An agent's own are listed under all the agents that have them."""
    sections = {title: list(x.model_fields) for title, x in (SECTIONS | shared.SECTIONS).items()}
    for key in settings_class().model_fields:
        owners = [
            name for name, x in BUILT_IN.items() if x.settings and key in x.settings.model_fields
        ]
        if owners:
            sections.setdefault(", ".join(owners), []).append(key)
    return sections


def describe_key(key: str, kind: type[Settings] | None = None) -> str:
    """What a key means, and its defaults."""
    definition = (kind or settings_class()).model_fields[key]
    built_in = settings_class().model_fields.get(key)
    if built_in is not None and built_in.description == definition.description:
        default = describe_default(key)
    else:
        default = _shown(plain(definition.get_default(call_default_factory=True)))
    return f"{definition.description or ''} Default: {default}.".lstrip()


def describe_default(key: str) -> str:
    """A built-in key's usual default, then each that differs: `4; R2D2: 8`.

    The exceptions go from the widest to the narrowest, so the last one that applies holds.
    """
    usual = settings_class().model_fields[key].default
    groups: list[dict[str, list[str]]] = [{}, {}, {}]  # by value: those who have it
    of_agents, with_memory, with_cores = groups
    for name, algorithm in BUILT_IN.items():
        default = {x: defaults_of(algorithm, x).get(key, usual) for x in ("MLP", _ANY_CORE, *CORES)}
        always_has_memory = defaults_of(algorithm, "MLP").get("model_type", "MLP") != "MLP"
        own = default[_ANY_CORE if always_has_memory else "MLP"]
        if own != usual:
            of_agents.setdefault(_shown(own), []).append(name)
        if default[_ANY_CORE] != own:
            with_memory.setdefault(_shown(default[_ANY_CORE]), []).append(f"{name} with memory")
        others = (default[x] for x in CORES if default[x] != default[_ANY_CORE])
        for shown in dict.fromkeys(map(_shown, others)):
            cores = " or ".join(x for x in CORES if _shown(default[x]) == shown)
            with_cores.setdefault(shown, []).append(f"{name} with {cores}")
    exceptions = (x for group in groups for x in group.items())
    return "; ".join([_shown(usual), *(f"{', '.join(who)}: {value}" for value, who in exceptions)])


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
