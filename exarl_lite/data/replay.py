"""Replay as a source: each env step earns `updates_per_step` updates, on sampled batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from exarl_lite.data.buffers.episodes import EpisodeBuffer
from exarl_lite.data.buffers.on_device import DeviceObservations
from exarl_lite.data.buffers.replay import IGNORED_KEY, ReplayBuffer, Samples
from exarl_lite.data.buffers.reshard import Shard
from exarl_lite.data.buffers.store import most_slots
from exarl_lite.data.discounts import DiscountBandit
from exarl_lite.data.lengths import RowLength
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.protocol import Replays
from exarl_lite.learning.source import Block, MakeRollout, Shared, Source
from exarl_lite.models.keras.network import Named
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.trajectory import Array, Arrays, Trajectory

_FEWEST_ROWS = 2  # of whole episodes in an update


class ReplayPace(NamedTuple):
    """The settings that say how much is drawn, and when."""

    buffer_capacity: int
    min_replay_size: int
    updates_per_step: float
    update_block: int
    batch_size: int  # of all learners together
    steps_per_batch: int  # which sets the size of a batch of whole episodes
    prefetch: bool
    parts_on_device: tuple[int, ...] = ()  # the indices of the observation's parts


class _Draw(NamedTuple):
    batches: Samples
    keys: Array  # of their priorities
    weight_totals: Array | None  # see `ReplayBuffer.weight_totals`; only among several learners


class ReplaySource(Source):
    penalises = True  # its rewards include the penalty for broken limits

    def __init__(
        self,
        shared: Shared,
        pace: ReplayPace,
        buffer: ReplayBuffer,
        new_buffer: Callable[[int], ReplayBuffer],  # an empty one of the same kind, by capacity
        row_length: RowLength | None,  # for whole episodes
        bandit: DiscountBandit | None,  # for several discounts
    ) -> None:
        self.buffer, self._first_bytes = buffer, buffer.nbytes
        self._shared, self._replicas, self._pace = shared, shared.replicas, pace
        self._new_buffer, self._row_length, self._bandit = new_buffer, row_length, bandit
        self.parts = [x for x in (row_length, bandit) if x is not None]
        if self.penalises and shared.limits is not None:
            buffer.penalty = shared.limits.of
        self._on_device = DeviceObservations(buffer, pace.parts_on_device)
        self._owed = 0.0  # updates that steps have earned
        self._batch_size = pace.batch_size
        self._prefetched: _Draw | None = None
        self._priorities: Array = np.zeros(0)

    @property
    def replay_bytes(self) -> int:
        return self._first_bytes

    def add(self, actor: int, trajectory: Trajectory) -> None:
        with self._shared.stopwatch.during("sampling"):
            grown = self.buffer.add(actor, trajectory)
            if self._bandit is not None:
                self._bandit.add(actor, trajectory)
            if len(grown) and self._prefetched is not None:
                keys = self._prefetched.keys
                keys[np.isin(keys, grown)] = IGNORED_KEY  # their errors will lack the new steps

    def add_demonstrations(self, recorded: Trajectory) -> None:
        """Unlike env steps, they earn no updates."""
        self.buffer.add_recorded(recorded)
        self._note_lengths([recorded])

    def begin_round(self, rollouts: Sequence[Trajectory], steps: int) -> None:
        self._shared.normalizer.update_inputs(rollouts)
        if self._bandit is not None:
            self._bandit.choose()
        self._note_lengths(rollouts)
        self.earn(max(0, min(steps, self._shared.env_steps - self._pace.min_replay_size)))

    def earn(self, steps: int) -> None:
        """Make the updates of so many env steps due."""
        self._owed += steps * self._pace.updates_per_step

    def _note_lengths(self, rollouts: Sequence[Trajectory]) -> None:
        if self._row_length is not None:
            longest = max((int(x.episode_step.max()) + 1 for x in rollouts), default=0)
            self._row_length.update(longest)

    def due(self) -> Iterator[Block]:
        self.buffer.reward_limit = self._shared.normalizer.reward_limit
        size = self._pace.update_block
        while self._owed + 1e-6 >= size and self._owed + 1e-6 >= (cost := size * self._fit_batch()):
            self._owed -= cost
            with self._shared.stopwatch.during("sampling"):
                drawn = self._prefetched or self._draw()
            block = self._block(drawn)
            if self._pace.prefetch:
                # A GPU leaves the CPU free. The next batches miss the latest steps and priorities.
                with ThreadPoolExecutor(1) as pool:
                    drawing = pool.submit(self._draw)
                    yield block
                    with self._shared.stopwatch.during("sampling"):
                        self._prefetched = drawing.result()
            else:
                yield block
            self._write_priorities(drawn)

    def take_errors(self, priorities: Array) -> None:
        self._priorities = priorities  # not yet written, as another thread may be drawing

    def _write_priorities(self, drawn: _Draw | None) -> None:
        if drawn is not None and self._priorities.size and self.buffer.prioritization.exponent:
            with self._shared.stopwatch.during("sampling"):
                self.buffer.prioritize(drawn.keys, self._priorities)
        if self._replicas.size > 1:  # new steps enter every learner's replay at the same priority
            peak = np.array(0.0 if drawn is None else self.buffer.peak)
            self.buffer.peak = float(self._replicas.gather(peak).max())

    def trial_block(self, make_rollout: MakeRollout) -> Block:
        trial, rollout = copy.copy(self), make_rollout(1, 4)
        trial.buffer = self._new_buffer(most_slots(rollout))
        trial._on_device = DeviceObservations(trial.buffer, self._pace.parts_on_device)
        trial._row_length = copy.copy(self._row_length)
        trial.buffer.add(0, rollout)
        trial._fit_batch()
        return trial._block(trial._draw())

    def _fit_batch(self) -> float:
        """Fit the batch to the length of whole episodes. Returns how many updates it counts as."""
        if self._row_length is None:
            return 1
        assert isinstance(self.buffer, EpisodeBuffer)
        steps, length = self._pace.steps_per_batch, self._row_length.settle()
        self.buffer.row_length = length
        self.buffer.cuts_episodes |= self._row_length.cuts_episodes
        fewest = max(min(_FEWEST_ROWS, self._pace.batch_size), self._replicas.size)
        self._batch_size = max(fewest, round(steps / length))
        return max(1, fewest * length / steps)

    def _draw(self) -> _Draw | None:
        size, is_alone = self._batch_size, self._replicas.size == 1
        if not is_alone:
            if self.buffer.is_empty:  # this learner's actors have sent nothing yet
                return None
            size = self._replicas.shares(size)[self._replicas.position]
        batches, keys = self._sample(size)
        batches = self._on_device.put_into(batches, self.buffer.store)
        return _Draw(batches, keys, None if is_alone else self.buffer.weight_totals(keys))

    def _sample(self, batch_size: int) -> tuple[Samples, Array]:
        return self.buffer.sample(self._pace.update_block, batch_size)

    def _block(self, drawn: _Draw | None) -> Block:
        """Among several learners, the batches are weighted so that together they count as one draw.

        A learner draws a fixed number of samples, whatever share of all priority it holds, so its
        gradient is weighted by the ratio of the two. Importance weights are relative to the least
        priority in the whole batch.
        """
        updates = self._pace.update_block
        if self._replicas.size == 1:
            return Block(drawn and drawn.batches, updates)
        own = np.zeros(1 + updates) if drawn is None else drawn.weight_totals
        assert own is not None
        everyones = self._replicas.gather(own)  # (learners, 1 + updates)
        if drawn is None:
            return Block(None, updates, 0.0)
        totals = everyones[:, 0]
        least = everyones[totals > 0, 1:].min(axis=0)
        factor = (least / own[1:]) ** self.buffer.prioritization.importance_exponent
        weight = drawn.batches.weight * factor.astype(np.float32)[:, None]
        own_size = self._replicas.shares(self._batch_size)[self._replicas.position]
        share = float(own[0] / totals.sum()) * self._batch_size / own_size
        return Block(drawn.batches._replace(weight=weight), updates, share)

    def sequences(self, batch: Samples, statistics: Named) -> Sequences:
        burn_in = self.buffer.burn_in
        if self._row_length is not None:  # one step follows a row, and only cut episodes burn in
            burn_in = batch.steps.episode_start.shape[1] - batch.action.shape[1] - 1
        return Sequences(
            batch.steps,
            batch.state,
            batch.action,
            {"reward": batch.reward * statistics[REWARD_SCALE], "discount": batch.discount},
            batch.extras,
            burn_in,
            lookahead_in_training=self._row_length is not None,
            bootstrap=batch.bootstrap,
            valid=batch.valid,
            weight=batch.weight,
            discounts_ahead=batch.discounts_ahead,
        )

    def get_state(self) -> dict[str, Array]:
        return {"updates_owed": np.array(self._owed)} | super().get_state()

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._owed = float(stored["updates_owed"])
        super().set_state(stored)

    def get_replay(self) -> Arrays:
        return self.buffer.get_state()

    def set_replay(self, replays: Replays) -> None:
        replicas = self._replicas
        capacities = replicas.shares(self._pace.buffer_capacity)
        self.buffer.set_state(replays, Shard(replicas.position, capacities, replicas.actors))

    def close(self) -> None:
        del self.buffer, self._prefetched, self._on_device
