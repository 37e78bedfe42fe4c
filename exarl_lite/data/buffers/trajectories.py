"""Replay of sequences, for models with memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.data.buffers.replay import Prioritization, ReplayBuffer, Transitions
from exarl_lite.data.buffers.reshard import Shard
from exarl_lite.data.buffers.store import EPISODE_START, StepStore, id_after_resume, lengthened
from exarl_lite.trajectory import Array, Timesteps, Trajectory

_SPARE_SHARE = 128


class Windows(NamedTuple):
    """Where an episode is cut into sequences. Actors and replay must agree on it.

    A sequence learns from `length` steps, starting at episode step 0, `stride`, 2 `stride`, ...
    Up to `burn_in` steps before them warm its state, which is zero if they reach back to the
    episode's start. So every step is learned from, and no sequence joins two episodes.
    """

    length: int
    stride: int
    burn_in: int
    stores_state: bool  # false: the burn-in alone rebuilds the state from zero

    def needs_state(self, episode_step: Array) -> Array:
        """Whether a burn-in begins here, mid-episode."""
        begins = (episode_step + self.burn_in) % self.stride == 0
        return begins & (episode_step > 0) & self.stores_state


class TrajectoryBuffer(ReplayBuffer):
    """A sequence can be drawn once its first step has arrived, and grows as the rest does.

    Each time it grows, it gets the priority of a new one: no error of its new steps is known yet.
    """

    def __init__(
        self,
        store: StepStore,
        rng: np.random.Generator,
        gamma: float | Sequence[float],
        return_steps: int,
        prioritization: Prioritization,
        windows: Windows,
        state_size: int,
    ) -> None:
        super().__init__(store, rng, gamma, return_steps, prioritization)
        self._windows, self.burn_in = windows, windows.burn_in
        # A second ring, of the states that sequences start from. Each knows the serial of its step.
        rows = store.capacity // windows.stride + 1 if windows.stores_state else 1
        self._states = np.zeros((rows, state_size), np.float32)
        self._state_serial = np.full(rows, -1, np.int64)
        # By slot.
        self._state_row = np.zeros(store.capacity if windows.stores_state else 1, np.int32)
        # By actor and env, then by episode step: the serial and state at which a burn-in begins,
        # until its sequence does. Its episode may end first, and then it must not take a row.
        self._waiting: dict[tuple[int, int], dict[int, tuple[int, Array]]] = defaultdict(dict)
        self._states_written = 0

    @property
    def nbytes(self) -> int:
        own = (self._states, self._state_serial, self._state_row)
        return super().nbytes + sum(array.nbytes for array in own)

    def add_recorded(self, trajectory: Trajectory) -> None:
        """No network has played them, so their sequences begin their burn-in from zero."""
        needed = self._windows.needs_state(trajectory.episode_step)
        state = np.zeros((needed.sum(), self._states.shape[1]), np.float32)
        super().add_recorded(trajectory._replace(has_state=needed, state=state))

    def _grow(self, capacity: int) -> None:
        super()._grow(capacity)
        if self._windows.stores_state:
            self._state_row = lengthened(self._state_row, capacity)
            self._rearrange_states(room=(capacity - len(self.store)) // self._windows.stride)

    def get_state(self) -> dict[str, Array | list[Array]]:
        """`state_row` is the row of each state's step. It is negative if that step has gone."""
        split, used = self._states_written % len(self._states), self._states_written
        pieces = np.s_[split:used], np.s_[:split]
        rows = self._state_serial - max(self.store.oldest, 0)
        return super().get_state() | {
            "state": [self._states[piece] for piece in pieces],
            "state_row": [rows[piece] for piece in pieces],
            **self._waiting_states(),
        }

    def _waiting_states(self) -> dict[str, Array]:
        """`waiting` has an id and an env as `tails` does, an episode step, and that step's row."""
        oldest, places, states = max(self.store.oldest, 0), [], []
        latest = {(id_after_resume(actor), env): x for (actor, env), x in self._waiting.items()}
        for key, waiting in latest.items():
            for step, (serial, state) in waiting.items():
                places.append((*key, step, serial - oldest))
                states.append(state)
        shape = len(states), self._states.shape[1]
        return {
            "waiting": np.array(places, np.int64).reshape(-1, 4),
            "waiting_state": np.array(states, np.float32).reshape(shape),
        }

    def set_state(self, replays: Sequence[Mapping[str, Array]], shard: Shard) -> None:
        super().set_state(replays, shard)
        self._rearrange_states(room=0)

    def _fill(self, replay: Mapping[str, Array], rows: Array, slots: Array) -> None:
        super()._fill(replay, rows, slots)
        _, kept, owners = np.intersect1d(replay["state_row"], rows, return_indices=True)
        self._keep_states(slots[owners], replay["state"][kept])
        own = np.isin(replay["waiting"][:, 3], rows)
        pairs = zip(replay["waiting"][own].tolist(), replay["waiting_state"][own], strict=True)
        for (actor, env, step, row), state in pairs:
            self._waiting[actor, env][step] = int(slots[rows.searchsorted(row)]), state

    def _stored_weights(self, replay: Mapping[str, Array], rows: Array) -> Array:
        stored = replay["priority"][rows]
        return stored if self.prioritization.exponent else stored > 0

    def _keep_states(self, owners: Array, states: Array) -> None:
        count, size = len(owners), len(self._states)
        rows = (self._states_written + np.arange(count)) % size
        if count > size or (self._state_serial[rows] >= max(self.store.oldest, 0)).any():
            # A state in use is never overwritten. Episodes under way, and a restored replay, can
            # need a few more than one in `stride` steps.
            self._rearrange_states(room=count + size // _SPARE_SHARE)
            rows = self._states_written + np.arange(count)
        self._states[rows], self._state_serial[rows] = states, owners
        self._state_row[owners % self.store.capacity] = rows
        self._states_written += len(owners)

    def _rearrange_states(self, room: int) -> None:
        """Keep those in use, oldest first, with at least `room` free rows after them."""
        (used,) = (self._state_serial >= max(self.store.oldest, 0)).nonzero()
        used = used[self._state_serial[used].argsort()]
        size = max(len(self._states), len(used) + room)
        states = np.zeros((size, self._states.shape[1]), np.float32)
        serials = np.full(size, -1, np.int64)
        self._states.take(used, axis=0, out=states[: len(used)], mode="clip")
        serials[: len(used)] = self._state_serial[used]
        self._state_row[serials[: len(used)] % self.store.capacity] = np.arange(len(used))
        self._states, self._state_serial, self._states_written = states, serials, len(used)

    def _starts(self, actor: int, trajectory: Trajectory, serials: Array) -> Array:
        starts = trajectory.episode_step % self._windows.stride == 0
        if trajectory.valid is not None:
            starts &= trajectory.valid
        if self._windows.stores_state:
            needed = list(self._needed_states(actor, trajectory, serials, starts))
            if needed:
                self._keep_states(*map(np.array, zip(*needed, strict=True)))
        return serials[starts]

    def _needed_states(
        self, actor: int, trajectory: Trajectory, serials: Array, starts: Array
    ) -> Iterator[tuple[int, Array]]:
        """The serial and the first state of each sequence that begins in this rollout."""
        sent = iter(trajectory.state.copy())  # not views of a whole message
        for env, t in np.argwhere(starts | trajectory.has_state).tolist():
            waiting, step = self._waiting[actor, env], trajectory.episode_step.item(env, t)
            if step == 0:
                waiting.clear()
            if trajectory.has_state[env, t]:
                waiting[step] = serials.item(env, t), next(sent)
            found = waiting.pop(step - self._windows.burn_in, None)
            if found is not None and found[0] >= self.store.oldest:
                yield found

    def _grown(self, trajectory: Trajectory, serials: Array) -> Array:
        """The sequences that began before this rollout, and learn from its first step."""
        length, stride = self._windows.length, self._windows.stride
        earlier = self.store.walk_back(serials[:, 0], length - 1)[:, :-1]  # (envs, length - 1)
        step = trajectory.episode_step[:, :1] + np.arange(1 - length, 0)
        return earlier[(step >= 0) & (step % stride == 0) & (earlier >= max(self.store.oldest, 0))]

    def _whole(self, slots: Array) -> Array:
        first = self.store.walk_back(self.store.serials(slots), self._windows.burn_in)[:, 0]
        slot = first % self.store.capacity
        has_state = self._state_serial[self._state_row.take(slot, mode="clip")] == first
        at_start = self.store.columns["kind"][slot] == EPISODE_START
        from_zero = at_start | (not self._windows.stores_state)
        return (first >= max(self.store.oldest, 0)) & (has_state | from_zero)

    def _gather(self, slots: Array) -> tuple[Timesteps, Array, Transitions]:
        length, _, burn_in, _ = self._windows
        before = self.store.walk_back(self.store.serials(slots), burn_in) % self.store.capacity
        path = self.store.walk_forward(slots, length + self._return_steps - 1)
        seen = np.concatenate([before[:, :-1], path], axis=1)
        steps = self.store.gather(seen, self.parts_as_slots)
        return steps, self._state_at(before[:, 0]), self._transitions(path)

    def _state_at(self, slots: Array) -> Array:
        state = self._states.take(self._state_row.take(slots, mode="clip"), axis=0)
        state[self.store.columns["kind"][slots] == EPISODE_START] = 0
        return state

    def _bootstrap(self, steps: Array) -> Array:
        return np.maximum(np.arange(steps.shape[1], dtype=np.int32) + steps - 1, 0)
