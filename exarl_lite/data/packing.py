"""Packs rollouts into named arrays for a file, parts into a rollout, and episodes into rows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from exarl_lite.trajectory import TIMED_FIELDS, Array, Timesteps, Trajectory, concatenate

T = TypeVar("T")
_STEPS = ("steps", "final_steps")


def as_arrays(rollouts: Sequence[Trajectory], prefix: str) -> dict[str, Array]:
    """Neighbours of one shape share their arrays, so that many small rollouts cost little."""
    arrays: dict[str, Array] = {}
    for index, (_, alike) in enumerate(itertools.groupby(rollouts, _shape)):
        fields = zip(Trajectory._fields, zip(*alike, strict=True), strict=True)
        for name, values in fields:
            key = f"{prefix}{index}.{name}"
            if name in _STEPS:
                steps = concatenate(values)
                arrays |= {f"{key}.observation_{i}": x for i, x in enumerate(steps.observation)}
                arrays |= {f"{key}.{x}": getattr(steps, x) for x in Timesteps._fields[1:]}
            elif name == "extras":
                arrays |= {f"{key}.{x}": np.concatenate([y[x] for y in values]) for x in values[0]}
            elif name == "policy_version":
                arrays[key] = np.array(values)
            elif values[0] is not None:
                arrays[key] = np.concatenate(values)
    return arrays


def _shape(rollout: Trajectory) -> tuple[object, ...]:
    absent = rollout.valid is None, rollout.duration is None, *rollout.extras
    return rollout.reward.shape, absent, [x.dtype for x in rollout.steps.observation]


def from_arrays(arrays: Mapping[str, Array], prefix: str) -> Iterator[Trajectory]:
    for index in itertools.count():
        own = with_prefix(arrays, f"{prefix}{index}.")
        if not own:
            return
        fields: dict[str, Any] = {name: x for name, x in own.items() if name in Trajectory._fields}
        for name in _STEPS:
            steps, parts = with_prefix(own, f"{name}."), with_prefix(own, f"{name}.observation_")
            observation = tuple(parts[str(i)] for i in range(len(parts)))
            fields[name] = Timesteps(observation, *(steps[x] for x in Timesteps._fields[1:]))
        fields["extras"] = with_prefix(own, "extras.")
        together, versions = Trajectory(**fields), own["policy_version"].tolist()
        envs = len(together.reward) // len(versions)
        for first, version in zip(itertools.count(0, envs), versions):
            yield together.part(slice(first, first + envs))._replace(policy_version=version)


def prefixed(arrays: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {prefix + name: array for name, array in arrays.items()}


def with_prefix(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """The reverse of `prefixed`. It leaves out the arrays whose names lack the prefix."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def joined_in_time(parts: Sequence[Trajectory]) -> Trajectory:
    """Each part goes on from the one before."""
    if len(parts) == 1:
        return parts[0]
    if any(x.duration is not None for x in parts):
        parts = [x._replace(duration=durations_of(x)) for x in parts]
    columns = [x.steps.select(np.s_[:, :-1]) for x in parts[:-1]] + [parts[-1].steps]
    finals = concatenate([x.final_steps for x in parts])
    timed = {name: [getattr(x, name) for x in parts] for name in TIMED_FIELDS}
    joined: dict[str, Any] = {x: np.concatenate(y, 1) for x, y in timed.items() if y[0] is not None}
    return parts[0]._replace(
        steps=concatenate([x.map(_swapped) for x in columns]).map(_swapped),
        final_steps=finals.select(_row_major([x.ended for x in parts])),
        state=np.concatenate([x.state for x in parts])[_row_major(timed["has_state"])],
        extras={
            name: np.concatenate([x.extra(name) for x in parts], 1) for name in parts[0].extras
        },
        **joined,
    )


def pack_rows(pieces: Iterable[tuple[Array, bool]], width: int, most: int | None = None) -> Array:
    """Lay pieces of episodes end to end in rows of `width`, until `most` rows have been begun.

    Each piece is its indices, and whether it begins its episode. If so, it goes where it leaves the
    least room. If not, it begins a row. The room that is left repeats the row's last index.
    """
    rows: list[Array] = []
    rooms: list[tuple[int, int]] = []  # the places that are left in each row, and the row
    for indices, begins_episode in pieces:
        best = bisect.bisect_left(rooms, (len(indices), 0)) if begins_episode else len(rows)
        if best == len(rows):
            rooms.append((width, len(rows)))
            rows.append(np.empty(width, np.intp))
        room, row = rooms.pop(best)
        rows[row][-room:] = indices[-1]
        rows[row][-room:][: len(indices)] = indices
        bisect.insort(rooms, (room - len(indices), row))
        if len(rows) == most:
            break
    return np.array(rows)


def durations_of(rollout: Trajectory) -> Array:
    return np.ones_like(rollout.reward) if rollout.duration is None else rollout.duration


def _swapped(array: Array) -> Array:
    return array.swapaxes(0, 1)


def _row_major(marks: Sequence[Array]) -> Array:
    """The order, by env and then by time, of entries that are listed part by part."""
    return np.concatenate([x.nonzero()[0] for x in marks]).argsort(kind="stable")
