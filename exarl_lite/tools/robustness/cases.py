"""The changes that `robustness` tries, from its flags or from the run's settings."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from exarl_lite.config.values import parse_json
from exarl_lite.errors import UsageError

NOISE, DELAY = "noise", "delay"
_USUAL_NOISE, _USUAL_DELAYS = (0, 0.05, 0.1), (0, 1, 2)
_MOST_CASES, _LONGEST_DELAY = 200, 1000


class Case(NamedTuple):
    name: str
    value: Any
    is_argument: bool = False  # of the env, which may have one called noise or delay too

    @property
    def is_usual(self) -> bool:
        return not (self.is_argument or self.value)

    @property
    def shown_value(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value)

    def __str__(self) -> str:
        return f"{self.name} {self.shown_value}"


def cases_of(
    vary: Sequence[str], noise: str | None, delay: str | None, ranges: Mapping[str, Any]
) -> list[Case]:
    """With no flag: some noise, some delay, and the ends or the choices of the run's `ranges`."""
    if not vary and noise is None and delay is None:
        ends = {x: y["choices"] if isinstance(y, Mapping) else y for x, y in ranges.items()}
        cases = [Case(name, x, True) for name, values in ends.items() for x in values]
        cases += [*(Case(NOISE, x) for x in _USUAL_NOISE), *(Case(DELAY, x) for x in _USUAL_DELAYS)]
    else:
        cases = [case for text in vary for case in _varied(text)]
        cases += [*_sizes(NOISE, noise), *_sizes(DELAY, delay)]
    cases = list({(x.name, repr(x.value), x.is_argument): x for x in cases}.values())
    if len(cases) > _MOST_CASES:
        raise UsageError(f"robustness takes at most {_MOST_CASES} cases, but got {len(cases):,}.")
    return cases


def _values(text: str) -> list[Any]:
    """Each is JSON, or else a word."""
    with contextlib.suppress(ValueError):
        return list(parse_json(f"[{text}]"))
    values: list[Any] = [word.strip() for word in text.split(",")]
    for index, word in enumerate(values):
        with contextlib.suppress(ValueError):
            values[index] = parse_json(
                {"True": "true", "False": "false", "None": "null"}.get(word, word)
            )
    return values


def _varied(text: str) -> Iterator[Case]:
    name, _, rest = (x.strip() for x in text.partition("="))
    values = _values(rest)
    is_bad = any(x == "" or (isinstance(x, float) and not math.isfinite(x)) for x in values)
    if not (values and all(name.split("."))) or is_bad:
        raise UsageError(
            f"--vary cannot be {text!r}. Name an argument of the env, as gain=0.8,1,1.2."
        )
    return (Case(name, x, True) for x in values)


def _sizes(name: str, text: str | None) -> Iterator[Case]:
    kinds, most = ((int,), _LONGEST_DELAY) if name == DELAY else ((int, float), 1000)
    values = [] if text is None else _values(text) or [None]
    if not all(type(x) in kinds and 0 <= x <= most for x in values):
        wanted = "whole numbers of decisions" if name == DELAY else "shares of a reading's spread"
        example = "0,1,2" if name == DELAY else "0,0.05"
        raise UsageError(
            f"--{name} cannot be {text!r}. Give {wanted} from 0 to {most:,}, as {example}."
        )
    return (Case(name, x) for x in values)
