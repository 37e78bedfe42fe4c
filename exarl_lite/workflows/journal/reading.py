"""Turns a journal back into the reports that the actors made, or were about to make."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exarl_lite.data.packing import joined_in_time
from exarl_lite.envs.batched import Episode
from exarl_lite.trajectory import Trajectory, resumed
from exarl_lite.workflows.journal import files
from exarl_lite.workflows.messages import Experience

_SOURCES_PER_GAP = 2**20


class Position(NamedTuple):
    """How far the run has got in an actor's journal."""

    rollouts: int = 0  # that the learners have
    episodes: int = 0  # that are logged


class Recovered(NamedTuple):
    actor: int
    source: int  # the learner's name for the actor, which changes at each gap in the rollouts
    report: Experience


def recovered(actor: int, paths: Iterable[Path], position: Position) -> Iterator[Recovered]:
    """`paths` are the actor's files, oldest first."""
    entries = (x for path in paths for x in files.read_entries(path))
    source, expected = resumed(actor), position.rollouts
    for number, parts in itertools.groupby(entries, lambda entry: entry.rollout):
        if number >= position.rollouts:
            source -= _SOURCES_PER_GAP * (number != expected)
            own = list(parts)
            expected = number + own[-1].is_last_part
            yield Recovered(actor, source, _report(own, position.episodes))


def rounds(run_dir: Path, positions: dict[int, Position]) -> Iterator[list[Recovered]]:
    """Yields the next rollout of each actor in `positions`, as they would come in lockstep."""
    streams = [
        recovered(actor, [path for _, path in own], positions[actor])
        for actor, own in sorted(files.steps_files(run_dir).items())
        if actor in positions
    ]
    for reports in itertools.zip_longest(*streams):
        yield [report for report in reports if report is not None]


def _report(entries: Sequence[files.Entry], logged: int) -> Experience:
    parts: list[Trajectory] = []
    episodes: list[tuple[int, Episode]] = []
    time = 0  # the length of all parts together
    for start, whole, _, first_episode, ended in (entry.collected for entry in entries):
        while start < time:  # after a crash or a pause in writing, steps are written again
            time -= (last := parts.pop()).reward.shape[1]
            if start > time:
                parts.append(last.part(times=slice(start - time)))
        if whole is not None:
            parts.append(whole)
        time = start + (0 if whole is None else whole.reward.shape[1])
        episodes[first_episode:] = ended
    number, episodes_before, _, collected = entries[-1]
    rollouts = [joined_in_time(parts)] if parts else []
    rollouts += filter(None, [collected.last_step])
    if rollouts and not number:  # the first rollout continues no episode of the checkpoint
        rollouts[0] = rollouts[0]._replace(restarted=np.ones_like(rollouts[0].restarted))
    unlogged = tuple(episodes[max(0, logged - episodes_before) :])
    return Experience(tuple(rollouts), unlogged, number=number)
