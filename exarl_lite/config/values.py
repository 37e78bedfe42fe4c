"""The types of settings. Each takes its value as JSON, as a flag's text or as a Python object."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable
from typing import Annotated, Any

import json5
from pydantic import BeforeValidator, Field


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        for parse in (int, float):  # float reads 1e5, which people write for a count
            try:
                return parse(value)
            except ValueError:
                continue
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def _structure(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json5.loads(value, allow_duplicate_keys=False)
        except (ValueError, RecursionError):
            raise ValueError("expected valid JSON") from None
    return value


def _list(value: Any) -> Any:
    value = _structure(value)
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and value):
        return value
    raise ValueError("expected a name, or from Python a class or function that builds it")


def _wrappers(value: Any) -> Any:
    wrappers = [item if isinstance(item, dict) else {"wrapper": item} for item in _list(value)]
    for wrapper in wrappers:
        if set(wrapper) - {"kwargs"} != {"wrapper"} or not isinstance(
            wrapper.get("kwargs", {}), dict
        ):
            raise ValueError('expected module:Class, or {"wrapper": "module:Class", "kwargs": {}}')
        _code(wrapper["wrapper"])
    return wrappers


def one_of(*names: str, or_code: bool = False) -> BeforeValidator:
    """One of `names`, in any letter case; with `or_code`, also a reference to the user's code."""

    def canonical(value: Any) -> Any:
        if or_code and isinstance(value, str) and ":" in value:
            return value
        for name in names:
            if isinstance(value, str) and value.strip().lower() == name.lower():
                return name
        options = [*names, "path/file.py:name"] if or_code else list(names)
        raise ValueError(f"use {', '.join(options[:-1])} or {options[-1]}")

    return BeforeValidator(canonical)


_NUMBER = BeforeValidator(_number)
Count = Annotated[int, Field(ge=1, le=2**62), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0, le=2**62), _NUMBER]
Number = Annotated[float, Field(allow_inf_nan=False), _NUMBER]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
FractionAboveZero = Annotated[float, Field(gt=0, le=1), _NUMBER]
Widths = Annotated[tuple[Count, ...], BeforeValidator(_list)]
ConvLayers = Annotated[tuple[tuple[Count, Count, Count], ...], BeforeValidator(_list)]
Keywords = Annotated[dict[str, Any], BeforeValidator(_structure)]
Folder = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Code = Annotated[str | Callable[..., Any], BeforeValidator(_code)]
Wrappers = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_wrappers)]
