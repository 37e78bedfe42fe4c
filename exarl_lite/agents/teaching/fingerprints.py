"""Tells which steps of a stored replay are demonstrations, so that others can replace them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.agents.teaching.recorded import Recorded, next_observations
from exarl_lite.data.buffers.reshard import DROPPED, last_rows
from exarl_lite.data.buffers.store import TERMINAL
from exarl_lite.trajectory import Array

_BYTES_AT_ONCE = 1 << 24
_OUTCOME_BYTES = 3  # the lowest of a hash, which stand for what a step led to

Replay = Mapping[str, Array]  # as a checkpoint holds it


def of_record(recorded: Recorded) -> Array:
    """A 64-bit hash of each transition."""
    outcome = *next_observations(recorded), recorded.terminated
    return _hashes(recorded.observation, recorded.action, recorded.reward, outcome)


def of_replay(replay: Replay, count: int | None = None) -> Array:
    """The same for a replay's transitions, or its first `count`."""
    rows = _origins(replay)[:count]
    parts = sum(name.startswith("observation_") for name in replay)
    names = [f"observation_{index}" for index in range(parts)]
    row_bytes = sum(replay[name][:1].nbytes for name in names)
    hashes = []
    for piece in np.array_split(rows, 1 + len(rows) * row_bytes // _BYTES_AT_ONCE):
        after = replay["following"][piece]
        seen, following = ([replay[name][x] for name in names] for x in (piece, after))
        outcome = *following, replay["kind"][after] == TERMINAL
        hashes.append(_hashes(seen, replay["action"][after], replay["reward"][after], outcome))
    return np.concatenate(hashes)


def has_all_steps(fingerprints: Array, earlier: Array) -> bool:
    """Whether each earlier observation is still there, with its action and reward."""
    return bool(np.isin(earlier >> 8 * _OUTCOME_BYTES, fingerprints >> 8 * _OUTCOME_BYTES).all())


def without(replay: Replay, unwanted: Array) -> dict[str, Array]:
    """Marks as dropped each episode that consists of `unwanted` transitions alone."""
    rows, episode = _origins(replay), last_rows(np.array(replay["following"]))
    kept = episode[rows[~np.isin(of_replay(replay), unwanted)]]
    return {**replay, DROPPED: ~np.isin(episode, kept)}


def _origins(replay: Replay) -> Array:
    """The rows from which a transition leads."""
    following = replay["following"]
    return np.flatnonzero(following != np.arange(len(following)))


def _hashes(
    observation: Sequence[Array], action: Array, reward: Array, outcome: Sequence[Array]
) -> Array:
    # Scaling an action may round its last bits in another way on another machine.
    rough = action.astype(np.float16 if action.dtype.kind == "f" else np.int64)
    step = *observation, rough, np.nan_to_num(reward.astype(np.float32))
    halves = _digests(outcome, _OUTCOME_BYTES), _digests(step, 8 - _OUTCOME_BYTES)
    return np.concatenate(halves, axis=1).view("<i8")[:, 0]


def _digests(columns: Sequence[Array], size: int) -> Array:
    """(rows, size) bytes."""
    digests = b"".join(
        hashlib.blake2b(b"".join(x.tobytes() for x in row), digest_size=size).digest()
        for row in zip(*columns, strict=True)
    )
    return np.frombuffer(digests, np.uint8).reshape(-1, size)
