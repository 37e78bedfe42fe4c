"""The types of settings. Each takes its value as JSON, as a flag's text or as a Python object."""

from __future__ import annotations

import contextlib
import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

_MAX_DEPTH = 32
_TOO_DEEP = f"is nested too deeply: over {_MAX_DEPTH} levels"
_LISTED_COLUMNS = ("observation", "action")
_SINGLE_COLUMNS = ("time", "reward", "episode", "terminated")


def parse_json(text: str) -> Any:
    """Reads JSON5. The message of a `ValueError` is meant to follow the file's name."""
    import json5  # only a run with a config file needs it

    if not text.strip():
        raise ValueError("is not valid JSON: it is empty")
    try:
        value = json5.loads(text, allow_duplicate_keys=False)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ").replace("\n", "\\n")
        raise ValueError(f"is not valid JSON: {cause}") from None
    if _depth(value) > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    return json.loads(json.dumps(value))  # json5 leaves an escaped surrogate pair as two halves


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        for read in (int, float):  # float reads 1e5, which people write for a count
            try:
                return read(value)
            except ValueError:
                continue
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def _structure(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_json(value)
        except ValueError as error:
            raise ValueError(f"it {error}") from None
    return value


def as_list(value: Any) -> Any:
    value = _structure(value)
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def as_written(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validates `value` for a user's key, or else the number, object or list in its text."""
    try:
        valid = validate(value)
    except ValueError:
        for read in (_number, _structure, as_list):
            with contextlib.suppress(ValueError):
                return validate(read(value))
        raise
    if isinstance(value, bool) and not isinstance(valid, bool):  # a flag that lacks its value
        raise ValueError("expected a number")
    return valid


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and value):
        return value
    raise ValueError("expected a name, or from Python a class or function that builds it")


def _controller(value: Any) -> Any:
    is_name = isinstance(value, str) and (":" in value or value == THE_TEACHER)
    if is_name or callable(value) or hasattr(value, "act"):
        return value
    raise ValueError("expected path/file.py:name, or from Python a function or an object with act")


def _wrappers(value: Any) -> Any:
    wrappers = [item if isinstance(item, dict) else {"wrapper": item} for item in as_list(value)]
    for wrapper in wrappers:
        if set(wrapper) - {"kwargs"} != {"wrapper"} or not isinstance(
            wrapper.get("kwargs", {}), dict
        ):
            raise ValueError('expected module:Class, or {"wrapper": "module:Class", "kwargs": {}}')
        _code(wrapper["wrapper"])
    return wrappers


def _limits(value: Any) -> Any:
    limits = _structure(value)
    for name, sides in limits.items() if isinstance(limits, dict) else ():
        if not (isinstance(sides, dict) and sides and sides.keys() <= {"min", "max"}):
            raise ValueError(f'expected {name!r} to have a "min", a "max" or both')
    return limits


def _ordered_limits(limits: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    for name, sides in limits.items():
        if sides.get("min", -math.inf) >= sides.get("max", math.inf):
            raise ValueError(f"the min of {name!r} must be below its max")
    return limits


def _ranges(value: Any) -> Any:
    ranges = _structure(value)
    for name, given in ranges.items() if isinstance(ranges, dict) else ():
        if isinstance(given, dict):
            choices = given.get("choices")
            fits = len(given) == 1 and isinstance(choices, list | tuple) and len(choices) > 0
        else:
            ends = given if isinstance(given, list | tuple) else ()
            ends = [x for x in ends if isinstance(x, numbers.Real) and not isinstance(x, bool)]
            fits = len(ends) == 2 == len(given) and 0 <= float(ends[1]) - float(ends[0]) < math.inf
        if not (fits and all(str(name).split("."))):
            raise ValueError(f'expected {name!r} to have [low, high] or {{"choices": [...]}}')
    return ranges


def _log_columns(value: Any) -> Any:
    if not isinstance(columns := _structure(value), dict):
        raise ValueError(
            'expected an object, such as {"observation": ["TI101"], "action": ["TV1"]}'
        )
    for key in columns.keys() - {*_LISTED_COLUMNS, *_SINGLE_COLUMNS}:
        known = ", ".join((*_LISTED_COLUMNS, *_SINGLE_COLUMNS))
        raise ValueError(f"it has the key {key!r}, but its keys are {known}")
    columns = {key: x for key, x in columns.items() if x is not None}
    for key in _LISTED_COLUMNS:
        names = [columns[key]] if isinstance(columns.get(key), str) else columns.get(key)
        if not (isinstance(names, list | tuple) and names and all(map(_is_name, names))):
            raise ValueError(f'expected "{key}" to be a list of the names of columns')
        if len(set(names)) < len(names):
            raise ValueError(f'"{key}" names a column twice')
        columns[key] = list(names)
    for key in columns.keys() & _SINGLE_COLUMNS:
        if not _is_name(columns[key]):
            raise ValueError(f'expected "{key}" to be the name of one column')
    return columns


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def one_or_more(value: Any) -> Any:
    """A list of one stands for its entry. A file's own name may begin with a bracket."""
    with contextlib.suppress(ValueError):
        value = _structure(value)
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _bounds(value: Any) -> Any:
    """A lone [low, high] is that of the only dimension."""
    pairs = as_list(value)
    return pairs if any(isinstance(x, list | tuple) for x in pairs) else [pairs]


def _ordered_bounds(pairs: tuple[tuple[float, ...], ...]) -> tuple[tuple[float, ...], ...]:
    if not all(len(pair) == 2 and pair[0] < pair[1] for pair in pairs):
        raise ValueError("expected [low, high] for each action, with low below high")
    return pairs


def one_of(*names: str, or_code: bool = False) -> tuple[BeforeValidator, WithJsonSchema]:
    """Accepts one of `names` in any letter case and, with `or_code`, also file.py:name."""

    def canonical(value: Any) -> Any:
        if or_code and isinstance(value, str) and ":" in value:
            return value
        for name in names:
            if isinstance(value, str) and value.strip().lower() == name.lower():
                return name
        options = [*names, "path/file.py:name"] if or_code else list(names)
        by_lower = {name.lower(): name for name in names}
        close = difflib.get_close_matches(str(value)[:100].lower(), by_lower, n=1, cutoff=0.5)
        hint = f". The nearest is {by_lower[close[0]]}" if close else ""
        raise ValueError(f"use {', '.join(options[:-1])} or {options[-1]}{hint}")

    listed = {"enum": list(names)}
    schema = {"anyOf": [listed, {"type": "string", "pattern": ":"}]} if or_code else listed
    return BeforeValidator(canonical), WithJsonSchema(schema)


def _folder_name(value: Any) -> Any:
    name = str(value) if type(value) is int else value
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError("expected a folder's name, of letters, digits, dots and dashes")
    return name


THE_TEACHER = "teacher"  # as the baseline, this names the teacher
AUTO: Final = "auto"
Auto = Annotated[Literal["auto"], BeforeValidator(lambda x: str(x).strip().lower())]
_NUMBER = BeforeValidator(_number)
Count = Annotated[int, Field(ge=1, le=2**62), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0, le=2**62), _NUMBER]
Number = Annotated[float, Field(allow_inf_nan=False), _NUMBER]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
FractionAboveZero = Annotated[float, Field(gt=0, le=1), _NUMBER]
Widths = Annotated[tuple[Count, ...], BeforeValidator(as_list)]
ConvLayers = Annotated[
    tuple[Annotated[tuple[Count, ...], Field(min_length=3, max_length=3)], ...],
    BeforeValidator(as_list),
]
Keywords = Annotated[dict[str, Any], BeforeValidator(_structure)]
Limits = Annotated[
    dict[str, dict[Literal["min", "max"], Number]],
    BeforeValidator(_limits),
    AfterValidator(_ordered_limits),
]
SetPoints = Annotated[dict[str, Number | str], BeforeValidator(_structure)]
Rates = Annotated[
    tuple[Positive, ...],
    Field(min_length=1),
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["number", "array"], "items": {"type": "number"}}),
]
Ranges = Annotated[dict[str, Any], BeforeValidator(_ranges)]
Folder = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Files = Annotated[
    Folder | Annotated[tuple[Folder, ...], Field(min_length=1)], BeforeValidator(one_or_more)
]
LogColumns = Annotated[dict[str, Any], BeforeValidator(_log_columns)]
Bounds = Annotated[
    tuple[tuple[Number, ...], ...],
    BeforeValidator(_bounds),
    AfterValidator(_ordered_bounds),
    WithJsonSchema({"type": "array", "items": {"type": ["number", "array"]}}),
]
FolderName = Annotated[str, BeforeValidator(_folder_name)]
Code = Annotated[
    str | Callable[..., Any], BeforeValidator(_code), WithJsonSchema({"type": "string"})
]
Controller = Annotated[object, BeforeValidator(_controller), WithJsonSchema({"type": "string"})]
Wrappers = Annotated[
    tuple[dict[str, Any], ...],
    BeforeValidator(_wrappers),
    WithJsonSchema({"type": "array", "items": {"type": ["string", "object"]}}),
]
