"""The `journal/` folder and its three kinds of file.

`start.json` says which start of the run wrote the folder, and what the run had spent before it.
`ACTOR-ROLLOUT.steps` holds an actor's rollouts from that number on. It is only appended to.
`ACTOR.count` holds a number of simulator steps that the actor has not passed in this start.

A record of a steps file is its length, its CRC-32 and its content. A kill can cut only the last
record short, and a reader stops at the first that does not match its checksum.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from exarl_lite import storage
from exarl_lite.data import packing
from exarl_lite.envs.batched import Episode
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Trajectory
from exarl_lite.workflows.collector import Collected
from exarl_lite.workflows.mpi import wire

FOLDER = "journal"
COUNT = struct.Struct("<QQ")  # simulator steps: in all, and on evaluation
_START = "start.json"
_FRAME = struct.Struct("<QI")
_STEPS_NAME = re.compile(r"(\d+)-(\d+)\.steps")


class Start(NamedTuple):
    number: int  # it rises with each start of the run
    actors: int
    simulator_steps: int  # spent before this start
    eval_steps: int
    step_budget: int | None


class Entry(NamedTuple):
    """A rollout or a part of one. A part replaces earlier parts from its first step on."""

    rollout: int  # its number among the actor's rollouts
    episodes_before: int  # in the actor's earlier rollouts
    is_last_part: bool
    collected: Collected


def exists(run_dir: Path) -> bool:
    return (run_dir / FOLDER / _START).exists()


def has_steps(run_dir: Path) -> bool:
    return any(any(_records(path)) for own in steps_files(run_dir).values() for _, path in own)


def create(run_dir: Path, start: Start) -> None:
    """Replaces any journal that is there."""
    remove(run_dir)
    with storage.writing(folder := run_dir / FOLDER):
        folder.mkdir(exist_ok=True)
        storage.write_json(folder / _START, start._asdict())
        storage.flush_to_disk(folder)
        storage.flush_to_disk(run_dir)


def remove(run_dir: Path) -> None:
    with contextlib.suppress(OSError):
        (run_dir / FOLDER / _START).unlink()  # first, so that no partial journal is read
    shutil.rmtree(run_dir / FOLDER, ignore_errors=True)


def read_start(run_dir: Path) -> Start | None:
    """None if there is no journal, or if it is damaged: the checkpoint is whole without it."""
    with contextlib.suppress(UsageError):
        return storage.read_record(run_dir / FOLDER / _START, TypeAdapter(Start))
    return None


def steps_path(run_dir: Path, actor: int, first_rollout: int) -> Path:
    return run_dir / FOLDER / f"{actor}-{first_rollout:09d}.steps"


def count_path(run_dir: Path, actor: int) -> Path:
    return run_dir / FOLDER / f"{actor}.count"


def steps_files(run_dir: Path) -> dict[int, list[tuple[int, Path]]]:
    """Each actor's files, oldest first, with the number of each file's first rollout."""
    found: dict[int, list[tuple[int, Path]]] = {}
    for path in sorted((run_dir / FOLDER).glob("*.steps")):
        if name := _STEPS_NAME.fullmatch(path.name):
            found.setdefault(int(name[1]), []).append((int(name[2]), path))
    return found


def prune(run_dir: Path, saved: Mapping[int, int]) -> None:
    """Removes files that a checkpoint covers. `saved` has its number of rollouts per actor."""
    for actor, files in steps_files(run_dir).items():
        for (_, path), (following, _) in itertools.pairwise(files):
            if following <= saved.get(actor, 0):
                with contextlib.suppress(OSError):
                    path.unlink()


def framed(content: bytes | memoryview) -> bytes:
    return _FRAME.pack(len(content), zlib.crc32(content)) + content


def _records(path: Path) -> Iterator[bytes]:
    """Reopens the file for each record, as a learner reads many actors' files in turn."""
    offset = 0
    while True:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                length, checksum = _FRAME.unpack(file.read(_FRAME.size))
                content = file.read(min(length, path.stat().st_size))
        except (OSError, struct.error):
            return
        if not content or zlib.crc32(content) != checksum:
            return
        offset += _FRAME.size + length
        yield content


def read_spent(run_dir: Path, start: Start) -> tuple[int, int] | None:
    """The most that the run has spent, in all and on evaluation. None if a count is missing."""
    steps, eval_steps = start.simulator_steps, start.eval_steps
    for actor in range(start.actors):
        content = next(_records(count_path(run_dir, actor)), b"")
        if len(content) != COUNT.size:
            return None
        own, own_eval = COUNT.unpack(content)
        steps, eval_steps = steps + own, eval_steps + own_eval
    if start.step_budget is not None:  # the counts run ahead, but no step is taken beyond it
        steps = min(steps, max(start.step_budget, start.simulator_steps))
    return steps, min(steps, eval_steps)


def as_record(entries: Sequence[Entry]) -> bytes:
    outlines, rollouts = [], list[Trajectory]()
    for *place, (start, whole, last, first_episode, episodes) in entries:
        has = whole is not None, last is not None
        ended = [(steps, *episode) for steps, episode in episodes]
        outlines.append((place, start, *has, first_episode, ended))
        rollouts += filter(None, (whole, last))
    return framed(wire.encode([outlines, packing.as_arrays(rollouts, "")]).data)


def read_entries(path: Path) -> Iterator[Entry]:
    for content in _records(path):
        outlines, arrays = wire.decode(np.frombuffer(bytearray(content), np.uint8))
        rollouts = packing.from_arrays(arrays, "")
        for place, start, has_whole, has_last, first_episode, ended in outlines:
            whole, last = (next(rollouts) if has else None for has in (has_whole, has_last))
            episodes = tuple((steps, Episode(*episode)) for steps, *episode in ended)
            collected = Collected(start, whole, last, first_episode, episodes)
            yield Entry._make((*place, collected))
