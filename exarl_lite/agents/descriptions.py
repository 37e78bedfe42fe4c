"""The keys and their defaults in words, for the help, the JSON Schema and the manual."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import json
from typing import Any

from exarl_lite import storage
from exarl_lite.agents.configure import settings_class
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.config.files import plain
from exarl_lite.config.foreign import FOREIGN_KEYS
from exarl_lite.config.foreign.training_keys import REFUSED
from exarl_lite.config.settings import Settings

_PRESETS = [preset for x in BUILT_IN.values() for preset in (x.presets or {}).values()]


def keys_by_section() -> dict[str, list[str]]:
    """The built-in keys, under the heading of the section that first defines each."""
    sections: dict[str, list[str]] = {}
    for key in settings_class().model_fields:
        sections.setdefault(_docstrings(_definers(settings_class(), key)[-1])[""], []).append(key)
    return sections


def meaning_of(key: str, kind: type[Settings]) -> str:
    return kind.model_fields[key].description or _docstrings(_definers(kind, key)[0]).get(key, "")


def default_of(key: str, kind: type[Settings]) -> str:
    text = shown(kind.model_fields[key].get_default(call_default_factory=True))
    varies = key in _docstrings(_definers(kind, key)[0]) and any(key in x.values for x in _PRESETS)
    return f"{text}, unless a preset changes it" if varies else text


def describe_key(key: str, kind: type[Settings]) -> str:
    meaning, default = meaning_of(key, kind).replace("`", ""), default_of(key, kind)
    return meaning if default == "unset" else f"{meaning} Default: {default}.".lstrip()


def shown(value: Any) -> str:
    value = plain(value)
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def schema_text(kind: type[Settings]) -> str:
    """The schema asks for each value's standard form. The program also takes others, as "True"."""
    versions = {"enum": list(storage.FORMAT_VERSIONS)}
    properties: dict[str, Any] = {"$schema": {"type": "string"}, "format_version": versions}
    generated = kind.model_json_schema(by_alias=False)
    for key, field in generated["properties"].items():
        properties[key] = {name: item for name, item in field.items() if name != "title"}
        properties[key]["description"] = describe_key(key, kind)
    for key in sorted({*FOREIGN_KEYS} - REFUSED.keys() - properties.keys()):
        properties[key] = {"description": "A key of another library.", "doNotSuggest": True}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "exarl_lite settings",
        "type": "object",
        "allowComments": True,  # these two are for VS Code
        "allowTrailingCommas": True,
        "additionalProperties": False,
        "properties": properties,
        **{name: generated[name] for name in generated.keys() & {"$defs"}},
    }
    return json.dumps(schema, indent=2) + "\n"


def _definers(kind: type[Settings], key: str) -> list[type]:
    return [x for x in kind.__mro__ if key in inspect.get_annotations(x)]


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    """Reads each key's docstring from the source. The class's own docstring has an empty key."""
    if not section.__module__.startswith("exarl_lite."):  # a user's source may not be at hand
        return {}
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found = {"": ast.get_docstring(definition) or ""}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found
