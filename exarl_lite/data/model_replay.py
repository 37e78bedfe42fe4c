"""Replay for an agent that learns a model of its env, and that must know how far to trust it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.data import outcomes
from exarl_lite.data.buffers.replay import Samples
from exarl_lite.data.buffers.store import TERMINAL, StepStore, most_slots
from exarl_lite.data.outcomes import OutcomeScales
from exarl_lite.data.packing import with_prefix
from exarl_lite.data.replay import ReplaySource
from exarl_lite.data.runaways import Runaways, find_runaways
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.source import Block
from exarl_lite.models.keras.network import Named
from exarl_lite.models.spec import CHANGE_SIZE, REWARD_SCALE
from exarl_lite.trajectory import Array, Trajectory

_MOST_FRESH = 32  # steps
_ROWS_PER_FRESH_ROW = 8
_FIELD = "field "  # a prefix in `Samples.extras`, for the arrays that this source adds


class ModelReplaySource(ReplaySource):
    """The newest steps stay `fresh` until more arrive, and every batch has a few of them.

    A loss leaves them out of what it learns, and so can measure a model on steps that are new to
    it. This source also takes the episodes that evaluation plays during training.
    """

    penalises = False  # a model learns the env's own rewards, and the limits apart from them
    _scales, _runaways = OutcomeScales(), Runaways()
    _fresh_from = _written = 0  # serials in the store

    def __init__(self, *parts: Any, gamma: float, keeps_scales: bool, has_env: bool) -> None:
        """A warm start `keeps_scales` despite any runaways, because its weights rely on them.

        Unless the run `has_env`, no step is fresh, since none would come to take its place.
        """
        super().__init__(*parts)
        self._gamma, self._keeps_scales, self._has_env = gamma, keeps_scales, has_env

    def add(self, actor: int, trajectory: Trajectory) -> None:
        if not trajectory.is_evaluation:
            super().add(actor, trajectory)
        elif 2 * most_slots(trajectory) <= self.buffer.most_capacity:
            self.buffer.add_recorded(trajectory)

    def begin_round(self, rollouts: Sequence[Trajectory], steps: int) -> None:
        super().begin_round(rollouts, steps)
        # Evaluation has no noise, so its steps alone do not show what the actions do.
        if self._shared.env_steps - steps >= self._pace.min_replay_size:
            evaluated = sum(x.reward.size for x in rollouts if x.is_evaluation)
            self.earn(int(self._replicas.totals(evaluated)[0]))

    def due(self) -> Iterator[Block]:
        with self._shared.stopwatch.during("sampling"):
            store, limit = self.buffer.store, self._shared.normalizer.reward_limit
            if store.written > self._written:
                most = min(_MOST_FRESH, len(store) // 4) * self._has_env
                self._fresh_from = max(self._written, store.written - most)
                self._written = store.written
            self._runaways = find_runaways(store, self._gamma)
            with self._runaways.ended_in(store):
                self._scales = outcomes.measured(store, limit, self._replicas)
                if self._replicas.totals(len(self._runaways.ends))[0] and not self._keeps_scales:
                    self._rescale(store)
        return super().due()

    def _rescale(self, store: StepStore) -> None:
        """The running scales have seen the runaways, so they are measured again without those."""
        kind, following = store.columns["kind"], store.following[: len(store)]
        (left,) = (following != np.arange(len(store))).nonzero()
        rewards = store.columns["reward"][following[left]]
        left = left[kind[following[left]] != TERMINAL]
        before, after = (store.gather(x).observation for x in (left, following[left]))
        self._shared.normalizer.rescale(before, after, rewards)

    def _sample(self, batch_size: int) -> tuple[Samples, Array]:
        with self._runaways.ended_in(self.buffer.store):
            return self._sample_with_fields(batch_size)

    def _sample_with_fields(self, batch_size: int) -> tuple[Samples, Array]:
        store, updates = self.buffer.store, self._pace.update_block
        fresh_rows = (batch_size + _ROWS_PER_FRESH_ROW // 2) // _ROWS_PER_FRESH_ROW
        batches, keys = self.buffer.sample_with_newest(
            updates, batch_size, fresh_rows, self._fresh_from, self._runaways.slots
        )
        shape = batches.reward.shape
        path = store.walk_forward(keys.ravel() % store.capacity, shape[2])
        arrivals, durations = path[:, 1:].reshape(shape), store.columns.get("duration")
        fields = {
            "fresh": store.serials(arrivals) >= (self._fresh_from or store.written),
            "terminated": store.columns["kind"].take(arrivals) == TERMINAL,
            "duration": np.ones(shape) if durations is None else durations.take(arrivals),
            "fold": _hashed(batches.action.sum(axis=-1), batches.reward),
            "scales": np.tile(self._scales, (updates, 1)),
        }
        if (limits := self._shared.limits) is not None:
            fields["limit_scales"] = np.tile(limits.scales, (updates, 1, 1))
        own = {_FIELD + name: x.astype(np.float32) for name, x in fields.items()}
        return batches._replace(extras=batches.extras | own), keys

    def sequences(self, batch: Samples, statistics: Named) -> Sequences:
        own: Named = with_prefix(batch.extras, _FIELD)
        scales = OutcomeScales(*(own["scales"][i] for i in range(len(OutcomeScales._fields))))
        own["scales"] = scales.in_rewards_times(statistics[REWARD_SCALE])
        own["change_size"] = statistics[CHANGE_SIZE]
        whole = super().sequences(batch, statistics)
        extras = {x: y for x, y in batch.extras.items() if not x.startswith(_FIELD)}
        return whole._replace(fields=whole.fields | own, extras=extras)

    def get_state(self) -> dict[str, Array]:
        """The scales are measured again in each round. They are stored for the model's users."""
        return super().get_state() | {outcomes.STORED_NAME: np.array(self._scales, float)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._scales = OutcomeScales(*stored[outcomes.STORED_NAME].tolist())


def _hashed(*values: Array) -> Array:
    """A number from 0 to 1 for each step, which stays the same wherever the step is stored."""
    bits = np.zeros(values[0].shape, np.uint32)
    for x in values:
        bits = (bits ^ x.astype(np.float32).view(np.uint32)) * np.uint32(2654435761)
        bits ^= bits >> 15
    return (bits * np.uint32(2246822519) >> 8) / 2**24
