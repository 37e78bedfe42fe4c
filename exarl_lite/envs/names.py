"""The names of an env's readings and actions, and the entries that a name in a setting means."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.config.settings import Settings
from exarl_lite.envs.info import printable
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError

_MOST_LISTED = 12


class Entries(NamedTuple):
    """Some entries of one part of the observation, which count as if the part were flat."""

    part: int
    start: int
    stop: int

    def of(self, parts: Sequence[Any], xp: Any = np) -> Any:
        """Parts of (rows, ...) -> (rows, entries)."""
        values = parts[self.part]
        return xp.reshape(values, (-1, math.prod(values.shape[1:])))[:, self.start : self.stop]


class Names(NamedTuple):
    """From the env's `metadata`, with a name for each entry. Either may be empty."""

    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()


def read_names(layers: Sequence[Any], readings: int, actions: int) -> tuple[Names, list[str]]:
    """Also returns a notice for each list that does not fit, as when a wrapper adds entries."""
    found, notices = [], []
    for key, count in (("observation_names", readings), ("action_names", actions)):
        metadata = (getattr(layer, "metadata", None) for layer in layers)
        given = next((x[key] for x in metadata if isinstance(x, Mapping) and key in x), None)
        names = list(given) if isinstance(given, list | tuple | np.ndarray) else []
        fits = all(isinstance(x, str) and x for x in names) and len({*names}) == len(names) == count
        found.append(tuple(printable(str(x)) for x in names) if fits else ())
        if given is not None and not fits:
            notices.append(
                f"The env's metadata[{key!r}] is ignored. It should be a list of {count} different "
                "names, one for each entry."
            )
    return Names(*found), notices


def with_names_of_logs(names: Names, readings: int, actions: int, s: Settings) -> Names:
    """A log's columns name the entries, unless the env has names and no setting uses a column's."""
    logged = [
        tuple(map(printable, columns))
        if len(columns := (s.log_columns or {}).get(key, ())) == size
        else ()
        for key, size in zip(Names._fields, (readings, actions), strict=True)
    ]
    for own, columns in zip(names, logged, strict=True):
        if own != columns and sorted(own) == sorted(columns):
            raise UsageError(
                f"The env has {listed(own)} in that order, but log_columns has {listed(columns)}. "
                "The order must be the same."
            )
    used = {*s.limits, *s.set_points, *s.set_points.values()}
    needs_columns = not used.isdisjoint(set(logged[0]) - set(names.observation))
    return Names(
        logged[0] if needs_columns else names.observation or logged[0], names.action or logged[1]
    )


def numbered(name: str, size: int) -> list[str]:
    return [name] if size == 1 and "." in name else [f"{name}.{i}" for i in range(size)]


def reading_names(parts: Sequence[Part], names: Names) -> list[str]:
    """A name for each entry of the parts, such as "observation.1" if the env gave none."""
    return [*names.observation] or [x for part in parts for x in numbered(part.name, part.size)]


def _meanings(name: str, parts: Sequence[Part], names: Names) -> Iterator[Entries]:
    first = 0
    for index, part in enumerate(parts):
        own, first = names.observation[first : first + part.size], first + part.size
        if name in own:
            yield Entries(index, own.index(name), own.index(name) + 1)
    for full in (name, f"observation.{name}"):
        head, _, last = full.rpartition(".")
        for index, part in enumerate(parts):
            if full == part.name:
                yield Entries(index, 0, part.size)
            elif head == part.name and last.isdecimal() and int(last) < part.size:
                yield Entries(index, int(last), int(last) + 1)


def find_entries(name: str, parts: Sequence[Part], names: Names) -> Entries | None:
    """`name` is one of the env's own, a key such as "observation.tank" or "tank", or an entry."""
    return next(_meanings(name, parts, names), None)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    return ", ".join(names[:_MOST_LISTED]) + more or "none"
