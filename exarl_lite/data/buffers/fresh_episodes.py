"""Fresh rollouts, joined into whole episodes and laid end to end in rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, methodcaller
from typing import NamedTuple

import numpy as np

from exarl_lite.data.packing import durations_of, joined_in_time, pack_rows
from exarl_lite.trajectory import Array, Timesteps, Trajectory, concatenate

_FIELDS = ("action", "log_prob", "reward", "terminated", "duration")


@dataclass
class _Piece:
    """An episode, or a part of a long one."""

    state: Array | None  # on entering it, unless it begins its episode
    spans: list[tuple[Trajectory, tuple[int, slice]]] = field(default_factory=list)
    length: int = 0
    last: Timesteps | None = None  # what was seen after its last step

    def steps(self) -> list[Timesteps]:
        assert self.last is not None
        return [*(rollout.steps.select(span) for rollout, span in self.spans), self.last]

    def column(self, read: Callable[[Trajectory], Array]) -> Array:
        values = np.concatenate([read(rollout)[span] for rollout, span in self.spans])
        return np.concatenate([values, np.zeros_like(values[:1])])

    def as_rollout(self) -> Trajectory:
        """A rollout of one env, with only the state that entered its first step."""
        parts = (x.part(slice(env, env + 1), times) for x, (env, times) in self.spans)
        whole = joined_in_time([x._replace(valid=None) for x in parts])
        has_state = np.zeros_like(whole.has_state)
        has_state[0, 0] = self.state is not None
        state = whole.state[:0] if self.state is None else self.state[None]
        return whole._replace(has_state=has_state, state=state)


class Pieces(NamedTuple):
    """Pieces of episodes, end to end. Each one's last observation has a place, but is not valid."""

    steps: Timesteps
    action: Array
    log_prob: Array
    reward: Array
    terminated: Array
    duration: Array
    valid: Array
    extras: dict[str, Array]
    starts: Array  # of each piece, and then the end of all
    states: dict[int, Array]  # by the start of a piece that does not begin its episode

    @property
    def longest(self) -> int:
        return int(np.diff(self.starts).max()) - 1

    def rows(self, length: int) -> Array:
        """The places of rows of `length` + 1, in which every piece stands whole once.

        What room is left repeats a last observation, so that every step counts once.
        """
        pieces = [np.arange(*ends) for ends in zip(self.starts, self.starts[1:], strict=False)]
        pieces.sort(key=lambda piece: (piece[0] not in self.states, -len(piece)))
        return pack_rows(((x, x[0] not in self.states) for x in pieces), length + 1)


class FreshEpisodes:
    """An episode waits here until it has ended, or has reached `limit` steps at a rollout's end."""

    def __init__(self, limit: int, extras: Sequence[str] = ()) -> None:
        self.limit, self._extras = limit, extras
        self._open: dict[tuple[int, int], _Piece] = {}  # by actor and env
        self._closed: list[_Piece] = []
        self._has_earlier = False

    def add(self, actor: int, rollout: Trajectory) -> None:
        """It must hold the state that entered its first step, and no other.

        Actors of an earlier start have negative numbers. Their episodes end once a new actor sends.
        """
        if actor >= 0 and self._has_earlier:
            self.close_all()
        self._has_earlier = actor < 0
        extras = {name: rollout.extra(name) for name in self._extras}
        rollout = rollout._replace(duration=durations_of(rollout), extras=extras)
        time, finals = rollout.reward.shape[1], iter(range(len(rollout.final_steps.episode_start)))
        for env, ended in enumerate(rollout.ended):
            key, start = (actor, env), 0
            if rollout.restarted[env] and key in self._open:
                self._closed.append(self._open.pop(key))
            for stop in sorted({*(ended.nonzero()[0] + 1).tolist(), time}):
                if rollout.valid is not None:  # a row waits only before an episode
                    start = stop - int(np.count_nonzero(rollout.valid[env, start:stop]))
                if start == stop:
                    continue
                state = None if rollout.steps.episode_start[env, start] else rollout.state[env]
                piece = self._open.setdefault(key, _Piece(state))
                piece.spans.append((rollout, (env, slice(start, stop))))
                piece.length, start = piece.length + stop - start, stop
                if ended[stop - 1]:
                    piece.last = rollout.final_steps.select([next(finals)])
                else:
                    piece.last = rollout.steps.select((env, slice(stop, stop + 1)))
                if ended[stop - 1] or piece.length >= self.limit:
                    self._closed.append(self._open.pop(key))

    def close_all(self) -> None:
        self._closed += self._open.values()
        self._open.clear()

    def waiting(self) -> list[Trajectory]:
        """The episodes that have not been taken, as far as they have got."""
        return [piece.as_rollout() for piece in (*self._closed, *self._open.values())]

    def take(self) -> Pieces | None:
        taken, self._closed = self._closed, []
        if not taken:
            return None
        starts = np.cumsum([0, *(piece.length + 1 for piece in taken)])
        valid = np.ones(starts[-1], bool)
        valid[starts[1:] - 1] = False

        def column(read: Callable[[Trajectory], Array]) -> Array:
            return np.concatenate([piece.column(read) for piece in taken])

        extras = {name: column(methodcaller("extra", name)) for name in self._extras}
        return Pieces._make(
            [
                concatenate([steps for piece in taken for steps in piece.steps()]),
                *(column(attrgetter(name)) for name in _FIELDS),
                valid,
                {name: np.where(valid, x, np.nan) for name, x in extras.items()},
                starts,
                {int(starts[i]): x.state for i, x in enumerate(taken) if x.state is not None},
            ]
        )
