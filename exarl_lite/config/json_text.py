"""JSON as people write it: with comments, trailing commas and the rest of JSON5."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from typing import Any

import json5

MAX_DEPTH = 32
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_COMMENT = r"//[^\r\n]*+|/\*.*?\*/"
_STRING_COMMENT_OR_BRACKET = re.compile(rf"{_STRING}|{_COMMENT}|/\*.*|[][{{}}]", re.S)
_STRING_OR_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{,]\s*+,)|,(?=\s*+[]}}])", re.S)
_LONGEST_FOR_JSON5 = 1 << 16


def parse(text: str) -> Any:
    """A `ValueError` finishes the sentence "The file ..."."""
    try:
        return json.loads(_plain(text), object_pairs_hook=_refuse_repeats)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}: {error.msg.removesuffix(' at')} at column {error.colno}"
        # json5 takes a minute for a megabyte. It gets a long text only if it might mend the fault.
        if len(text) <= _LONGEST_FOR_JSON5 or re.match(r"[\w'$+.\\]", text[error.pos :]):
            return _parse_json5(text)
    raise ValueError(f"is not valid JSON: {problem}")


def _parse_json5(text: str) -> Any:
    try:
        return json5.loads(text, object_pairs_hook=_refuse_repeats)
    except RecursionError:
        raise ValueError("is nested too deeply to be read as JSON5") from None
    except ValueError as error:
        if "times. Keep one" in str(error):
            raise ValueError(str(error)) from None
        cause = re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error)).replace("\n", "\\n")
        raise ValueError(f"is not valid JSON: {cause}") from None


def _plain(text: str) -> str:
    """With spaces in place of comments and trailing commas, so that positions stay as they are."""
    depth = 0

    def visit(match: re.Match[str]) -> str:
        nonlocal depth
        token = match[0]
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested too deeply: over {MAX_DEPTH} levels")
        is_comment = token.startswith("//") or (token[:2], token[2:][-2:]) == ("/*", "*/")
        return re.sub(r"[^\n]", " ", token) if is_comment else token

    bare = _STRING_COMMENT_OR_BRACKET.sub(visit, text)
    return _STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", bare)


def _refuse_repeats(pairs: Any) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"sets {reprlib.repr(key)} {count} times. Keep one")
    return dict(pairs)
