"""The settings as a JSON Schema, with which editors complete and check a config."""

from __future__ import annotations

import json
from typing import Any

from exarl_lite.config.defaults import describe_default
from exarl_lite.config.foreign import FOREIGN_KEYS
from exarl_lite.config.settings import Settings


def schema_text() -> str:
    """It asks for the tidy form of each value. The program itself takes more, such as "True"."""
    properties: dict[str, Any] = {"$schema": {"type": "string"}, "format_version": {"const": 1}}
    for key, field in Settings.model_json_schema()["properties"].items():
        properties[key] = {
            name: item for name, item in field.items() if name not in ("title", "group")
        }
        properties[key]["description"] += f" Default: {describe_default(key)}."
    for key in FOREIGN_KEYS:
        properties[key] = {"description": "A key of EXARL or RLlib.", "doNotSuggest": True}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "exarl_lite settings",
        "type": "object",
        "allowComments": True,  # these two are for VS Code
        "allowTrailingCommas": True,
        "additionalProperties": False,
        "properties": properties,
    }
    return json.dumps(schema, indent=2) + "\n"
