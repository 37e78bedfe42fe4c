"""The built-in keys and their defaults in words, for the help, the schema and the manual."""

from __future__ import annotations

import json
from typing import Any

from exarl_lite.agents import settings as shared
from exarl_lite.agents.configure import defaults_of, settings_class
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.config.files import plain
from exarl_lite.config.settings import SECTIONS, Settings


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
    """A built-in key's default for the first agent, then each that differs: `4; R2D2: 8`."""
    usual = settings_class().model_fields[key].default
    others: dict[str, list[str]] = {}
    for name, algorithm in BUILT_IN.items():
        first = defaults_of(algorithm, "MLP").get("model_type", "MLP")
        plain_one, lstm, attention, memory = (
            defaults_of(algorithm, model_type).get(key, usual)
            for model_type in (first, "LSTM", "Attention", "Memory")
        )
        for label, value, otherwise in (
            ("", plain_one, usual),
            (" with memory", lstm, plain_one),
            (" with attention", attention, lstm),
            (" with LRU or Memory", memory, lstm),
        ):
            if value != otherwise:
                others.setdefault(_shown(value), []).append(name + label)
    exceptions = (f"{', '.join(who)}: {value}" for value, who in others.items())
    return "; ".join([_shown(usual), *exceptions])


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
