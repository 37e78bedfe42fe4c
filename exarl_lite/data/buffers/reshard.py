"""Shares out the replay of a checkpoint among the learners of a resumed run."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.trajectory import Array

DROPPED = "dropped"  # a key that may be added to a stored replay: true for rows to leave out


class Shard(NamedTuple):
    """One learner's place among those that share a replay."""

    learner: int
    capacities: Sequence[int]  # by learner
    actors: int  # which are assigned to the learners in turn


def reshard(
    followings: Sequence[Array], shard: Shard, dropped: Sequence[Array | None] = ()
) -> list[tuple[Array, Array]]:
    """For each stored replay, given by its links: the rows that this learner takes, and to where.

    Each learner keeps its own if all can. Otherwise whole episodes are assigned as the actors are.
    Rows are interleaved by age, and the oldest go if there is no room. `dropped` marks whole
    episodes that no learner takes.
    """
    learner, capacities, actors = shard
    learners, capacity = len(capacities), capacities[learner]
    keep_own = len(followings) == learners and all(
        map(operator.le, map(len, followings), capacities)
    )
    taken, assigned = [], 0
    for index, following in enumerate(followings):
        if keep_own:
            taken.append(np.arange(len(following) if index == learner else 0))
            continue
        ends, episode = np.unique(last_rows(np.array(following)), return_inverse=True)
        taken.append(np.flatnonzero((assigned + episode) % actors % learners == learner))
        assigned += len(ends)
    for index, gone in enumerate(dropped):
        if gone is not None:
            taken[index] = taken[index][~gone[taken[index]]]

    newness = [(rows + 1) / max(len(all_), 1) for rows, all_ in zip(taken, followings, strict=True)]
    slots = np.argsort(np.argsort(np.concatenate(newness), kind="stable"))
    slots -= max(0, len(slots) - capacity)
    by_replay = np.split(slots, np.cumsum([len(rows) for rows in taken])[:-1])
    return [(rows[to >= 0], to[to >= 0]) for rows, to in zip(taken, by_replay, strict=True)]


def last_rows(following: Array) -> Array:
    """Where each row's episode ends. Every pass doubles the length of the jumps."""
    while not np.array_equal(further := following[following], following):
        following = further
    return following
