"""The settings as a JSON Schema, with which editors complete and check a config."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from exarl_lite import storage
from exarl_lite.config.foreign import FOREIGN_KEYS
from exarl_lite.config.foreign.training_keys import REFUSED
from exarl_lite.config.settings import Settings


def schema_text(kind: type[Settings], describe: Callable[[str], str]) -> str:
    """It asks for the tidy form of each value. The program itself takes more, such as "True"."""
    versions = {"enum": list(storage.FORMAT_VERSIONS)}
    properties: dict[str, Any] = {"$schema": {"type": "string"}, "format_version": versions}
    generated = kind.model_json_schema(by_alias=False)
    for key, field in generated["properties"].items():
        properties[key] = {name: item for name, item in field.items() if name != "title"}
        properties[key]["description"] = describe(key)
    for key in (key for key in FOREIGN_KEYS if key not in REFUSED):
        properties.setdefault(
            key, {"description": "A key of another library.", "doNotSuggest": True}
        )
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
