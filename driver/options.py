"""Parses `--key value` and `--key=value`. The values stay text until the settings read them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from exarl_lite.config.files import DEFAULT_FILE
from exarl_lite.errors import UsageError

Flags = dict[str, str | bool]


def parse(arguments: Sequence[str]) -> tuple[list[str], Flags]:
    """The words before the first flag, and the flags. A flag with no value means true."""
    words: list[str] = []
    flags: Flags = {}
    key = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            key = name.lower().replace("-", "_")
            if key in flags:
                raise UsageError(f"--{key} is given twice. Keep one.")
            flags[key] = value if equals else True
        elif key is None:
            words.append(argument)
        elif flags[key] is True:
            flags[key] = argument
        else:
            raise UsageError(
                f"Unexpected {argument!r} after --{key} {flags[key]}. A flag takes one value; "
                "write a list as 64,64 and put JSON in quotes."
            )
    return words, flags


def take_repeated(arguments: Sequence[str], key: str) -> tuple[list[str], list[str]]:
    """The values of a flag that may be given several times, and the other arguments."""
    values, rest, left = list[str](), list[str](), iter(arguments)
    for argument in left:
        name, equals, value = argument.partition("=")
        if name.lower() == f"--{key}":
            values.append(value if equals else next(left, ""))
        else:
            rest.append(argument)
    return values, rest


def settings_request(arguments: Sequence[str]) -> tuple[Path | None, Flags]:
    return request_from(*parse(arguments))


def request_from(words: Sequence[str], flags: Flags) -> tuple[Path | None, Flags]:
    """The config to read, if any, and the flags that override it."""
    if words:
        hint = " For ranks, use scripts/train -n N or mpiexec -n N." if words[0] == "-n" else ""
        raise UsageError(f"Unexpected {words[0]!r}. Settings are given as --key value.{hint}")
    named = [key for key in ("config", "config_path") if key in flags]  # the second is EXARL's
    if len(named) > 1:
        raise UsageError("--config and --config_path are the same flag. Keep one.")
    if named:
        return Path(take_text(flags, named[0])), flags
    return Path(DEFAULT_FILE) if Path(DEFAULT_FILE).exists() else None, flags


def take_optional(flags: Flags, key: str) -> str | None:
    return take_text(flags, key) if key in flags else None


def take_output(flags: Flags) -> Path | None:
    return Path(take_text(flags, "output")) if "output" in flags else None


def take_text(flags: Flags, key: str) -> str:
    """Removes a flag that is required, and returns its value."""
    value = flags.pop(key, None)
    if not isinstance(value, str) or not value:
        raise UsageError(f"--{key} and a value for it are needed. See --help.")
    return value


def take_count(flags: Flags, key: str, default: int, least: int = 1) -> int:
    text = take_optional(flags, key) or str(default)
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        raise UsageError(f"--{key} cannot be {text!r}: expected a whole number from {least}.")
    return int(text)


def as_words(flags: Flags) -> list[str]:
    """The inverse of `parse`."""
    words = []
    for key, value in flags.items():
        if isinstance(value, str):
            words += [f"--{key}={value}"] if value.startswith("--") else [f"--{key}", value]
        else:
            words.append(f"--{key}")
    return words
