"""A solver's command: its placeholders, such as `{copy}`, and where its programs are."""

from __future__ import annotations

import difflib
import math
import os
import re
import reprlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import paths
from exarl_lite.errors import UsageError

COPY, FOLDER, HOST = "copy", "folder", "host"
_NAME = r"[^\W\d][\w.-]*"
# `${name}` is a shell's variable, and `{{name}}` stands for the text `{name}`.
_BRACES = re.compile(rf"(?<!\$)(?:\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}})|\$\{{{_NAME}\}}")
_ARITHMETIC = re.compile(r"(?<!\$)\{(copy ?[:*+%/-] ?\d+d?|\d+ ?[*+] ?copy[ \d*+-]*)\}")
_OF_AWK = frozenset({"print", "printf", "next", "nextfile", "exit", "getline"})
_LIKENESS = 0.85  # one letter too many or too few


class Command:
    """Braces around anything but a placeholder stay, as they may be a part of a script or JSON."""

    def __init__(self, words: Any, parameters: Any) -> None:
        self._words, self.parameters = _words(words), _parameters(parameters)
        self._known = [COPY, FOLDER, HOST, *self.parameters]
        self._names = [x[2] for word in self._words for x in _BRACES.finditer(word) if x[2]]
        for found in filter(None, map(_ARITHMETIC.search, self._words)):
            raise UsageError(
                f"The Solver's command holds {found[0]}, but a placeholder is only a name, such as "
                "{copy}. For arithmetic or a format, pass it to a script."
            )
        for name in self._unknown():
            if meant := self._nearest(name):
                raise UsageError(
                    f"The Solver's command holds {{{name}}}. Did you mean {{{meant}}}? "
                    f"To pass it on as it is, write {{{{{name}}}}}."
                )
        for name in (x for x in self.parameters if not self.uses(x)):
            others = "".join(f" It holds {{{x}}}, which is no parameter." for x in self._unknown())
            raise UsageError(
                f"The Solver's parameters have {name}, but its command has no {{{name}}}, so the "
                f"solver would not get it.{others}"
            )

    def uses(self, name: str) -> bool:
        return name in self._names

    def notices(self) -> Iterator[str]:
        for name in self._unknown():
            yield (
                f"The Solver's command holds {{{name}}}, which the solver gets as it is. "
                f'If it stands for a value, give that in "parameters": {{"{name}": ...}}.'
            )

    def filled(self, own: Mapping[str, str]) -> list[str]:
        """`own` has the values of the copy's placeholders. A value is never searched for more."""
        values = {**self.parameters, **own}

        def value_of(found: re.Match[str]) -> str:
            if found[1] and self._nearest(found[1][1:-1]):
                return found[1]
            return values.get(found[2], found[0])

        return [_BRACES.sub(value_of, word) for word in self._words]

    def _unknown(self) -> list[str]:
        return [x for x in dict.fromkeys(self._names) if x not in self._known and x not in _OF_AWK]

    def _nearest(self, name: str) -> str | None:
        """Only a slip of the keys counts, since the solver may have placeholders of its own."""
        for known in self._known:
            one, other = name.lower(), known.lower()
            likeness = difflib.SequenceMatcher(None, one, other).ratio()
            if likeness >= _LIKENESS or (one[0] == other[0] and sorted(one) == sorted(other)):
                return known
        return None


def _words(command: Any) -> list[str]:
    words = command if isinstance(command, list | tuple) else [None]
    if not words or not all(
        isinstance(x, str | int | float | os.PathLike) and "\0" not in str(x) for x in words
    ):
        raise UsageError(
            f'The Solver\'s command must be a list of words, such as ["./solver", "case1"], '
            f"but is {reprlib.repr(command)}. No shell reads it."
        )
    return list(map(str, words))


def _parameters(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise UsageError(
            'The Solver\'s parameters must be names with values, such as {"gain": 1.0}, '
            f"but are {reprlib.repr(given)}."
        )
    for name in given or ():
        if name in (COPY, FOLDER, HOST):
            raise UsageError(f"The Solver fills in {{{name}}} itself. Rename that parameter.")
        if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
            raise UsageError(
                f"The Solver's parameter {name!r} needs a name of letters, digits and "
                "underscores, which does not begin with a digit."
            )
    return {name: _as_text(name, value) for name, value in (given or {}).items()}


def _as_text(name: str, value: Any) -> str:
    """Python prints a float with the fewest digits that give the same double again."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    if isinstance(value, str | os.PathLike) and "\0" not in (text := os.fsdecode(value)):
        return text
    raise UsageError(
        f"The Solver's parameter {name} must be a finite number, a text, true or false, "
        f"but is {reprlib.repr(value)}."
    )


def with_programs_found(words: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Return the command with absolute paths for programs, as it may run in another folder."""
    program, *arguments = words
    if (found := _program(program, folders)) is None:
        where = f"in {folders[0]}" if os.sep in program else "on the PATH"
        hint = "Give each word as an item of its own" if " " in program else "Is it built?"
        if os.sep not in program and paths.absolute(program).is_file():
            hint = f"Write ./{program}."
        raise UsageError(f"The Solver's command names {program!r}, no program {where}. {hint}")
    launched = (
        x.startswith(("./", "../")) and _program(x, [folders[-1], *folders]) for x in arguments
    )
    return [found, *(path or word for path, word in zip(launched, arguments, strict=True))]


def _program(word: str, folders: Sequence[Path]) -> str | None:
    places = [str(folder / os.path.expanduser(word)) for folder in folders]  # noqa: PTH111
    return next(filter(None, map(shutil.which, places if os.sep in word else [word])), None)
