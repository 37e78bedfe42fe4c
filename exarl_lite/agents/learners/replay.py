"""Learning from replay: `updates_per_step` updates for each env step, on sampled batches."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.behaviours import exploration_rates
from exarl_lite.agents.learners.discounts import DiscountTrials
from exarl_lite.agents.learners.gradient import GradientLearner
from exarl_lite.agents.learners.lengths import RowLength, lengths_chosen
from exarl_lite.agents.learners.replay_buffers import build_buffer, make_buffer
from exarl_lite.agents.learners.trial import SMALL_ROLLOUT
from exarl_lite.agents.schedule import windows_of
from exarl_lite.agents.settings import STEPS_PER_SEQUENCE, AgentSettings
from exarl_lite.backend import interface as backend
from exarl_lite.data.buffers.episodes import EpisodeBuffer
from exarl_lite.data.buffers.replay import IGNORED_KEY, Samples
from exarl_lite.data.buffers.reshard import Shard
from exarl_lite.data.buffers.store import most_slots
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.request import EPSILON_ACTING
from exarl_lite.models.spec import ACTING_DISCOUNT, REWARD_SCALE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Trajectory

RECORDED = -1  # in place of the actor that a rollout came from
_FEWEST_ROWS = 2  # of whole episodes in an update


class _Draw(NamedTuple):
    batches: Samples
    keys: Array  # of their priorities
    weight_totals: Array | None  # see `ReplayBuffer.weight_totals`; only among several learners


class ReplayLearner(GradientLearner):
    def __init__(
        self,
        settings: AgentSettings,
        networks: Mapping[str, KerasNetwork],
        replicas: Replicas,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(settings, networks, replicas, stopwatch)
        self.buffer = make_buffer(settings, self.blueprint, replicas)
        self.buffer.looks_ahead = any(x.looks_ahead for x in self._requests.values())
        self.replay_bytes = self.buffer.nbytes
        self._owed = 0.0  # updates that steps have earned
        self._prefetches = (
            backend.gpu_name() is not None if settings.prefetch is None else settings.prefetch
        )
        self._prefetched: _Draw | None = None
        self._batch_size = settings.batch_size  # of all learners
        self._row_length: RowLength | None = None
        self._trials: DiscountTrials | None = None
        if isinstance(self.buffer, EpisodeBuffer):
            self._row_length = RowLength(windows_of(settings, replicas.actors).length, replicas)
        if discounts := self.blueprint.spec.discounts:
            self._trials = DiscountTrials(len(discounts), replicas)
            self.normalizer.set(ACTING_DISCOUNT, len(discounts) // 2)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        super().add(actor, trajectory)
        with self.stopwatch.during("sampling"):
            grown = self.buffer.add(actor, trajectory)
            if self._trials is not None:
                self._trials.add(actor, trajectory)
            if len(grown) and self._prefetched is not None:
                keys = self._prefetched.keys
                keys[np.isin(keys, grown)] = IGNORED_KEY  # their errors will lack the new steps

    def learn(self) -> None:
        s, before = self.settings, self.env_steps
        with self.stopwatch.during("sampling"):
            self.normalizer.update_inputs(rollouts := self.take_arrivals())
            if self._trials is not None:
                so_far = int(self.normalizer.get(ACTING_DISCOUNT))
                self.normalizer.set(ACTING_DISCOUNT, self._trials.best(so_far))
            if self._row_length is not None:
                self._row_length.update(
                    max((int(x.episode_step.max()) + 1 for x in rollouts), default=0)
                )
        self.learn_for(max(0, self.env_steps - max(before, s.min_replay_size)))

    def add_demonstrations(self, recorded: Trajectory) -> None:
        """They count as no env steps."""
        self.buffer.add(RECORDED, self._with_states(recorded))
        if self._row_length is not None:
            self._row_length.update(int(recorded.episode_step.max()) + 1)

    def learn_for(self, steps: int) -> None:
        """The updates that so many env steps earn."""
        s = self.settings
        self.buffer.reward_limit = self.normalizer.reward_limit
        self._owed += steps * s.updates_per_step
        while self._owed + 1e-6 >= s.update_block:
            if self._owed + 1e-6 < (cost := s.update_block * self._fit_batch()):
                break
            self._owed -= cost
            self._update_block()

    def _learn_from_made_up_steps(self) -> None:
        rollout, looks_ahead = self.made_up_rollout(SMALL_ROLLOUT), self.buffer.looks_ahead
        self.buffer = build_buffer(
            self.settings, self.blueprint, most_slots(rollout), self.replicas
        )
        self.buffer.looks_ahead, self._row_length = looks_ahead, copy.copy(self._row_length)
        self.buffer.add(0, rollout)
        self._fit_batch()
        self._update_block()

    def _with_states(self, recorded: Trajectory) -> Trajectory:
        """No network has played it, so a sequence has only its burn-in to go by."""
        if not (size := layout.size(self.blueprint.state)):
            return recorded
        windows = windows_of(self.settings, self.replicas.actors)
        needed = windows.needs_state(recorded.episode_step)
        return recorded._replace(has_state=needed, state=np.zeros((needed.sum(), size), np.float32))

    def _fit_batch(self) -> float:
        """To the episodes' length. Returns how many updates a large one counts as."""
        if self._row_length is None:
            return 1
        assert isinstance(self.buffer, EpisodeBuffer)
        steps, length = self.settings.batch_size * STEPS_PER_SEQUENCE, self._row_length.settle()
        self.buffer.row_length = length
        self.buffer.cuts_episodes |= self._row_length.cuts_episodes
        fewest = max(min(_FEWEST_ROWS, self.settings.batch_size), self.replicas.size)
        self._batch_size = max(fewest, round(steps / length))
        return max(1, fewest * length / steps)

    @property
    def _own_batch_size(self) -> int:
        if self.replicas.size == 1:
            return self._batch_size
        return self.replicas.shares(self._batch_size)[self.replicas.position]

    def chosen(self) -> dict[str, float]:
        chosen = (
            {}
            if self._row_length is None
            else lengths_chosen(self.settings, self._row_length.steps)
        )
        if discounts := self.blueprint.spec.discounts:
            chosen["gamma"] = discounts[int(self.normalizer.get(ACTING_DISCOUNT))]
        return chosen

    def _update_block(self) -> None:
        with self.stopwatch.during("sampling"):
            drawn = self._prefetched or self._draw()
        batches, weight = (drawn and drawn.batches), 1.0
        if self.replicas.size > 1:
            batches, weight = self._as_from_one_replay(drawn)
        if self._prefetches:
            priorities = self._update_while_sampling(batches, weight)
        else:
            priorities = self.update(batches, self.settings.update_block, weight)
        if drawn is not None and priorities.size:
            with self.stopwatch.during("sampling"):
                self.buffer.prioritize(drawn.keys, priorities)
        if self.replicas.size > 1:  # new steps enter every learner's replay at the same priority
            peak = np.array(0.0 if drawn is None else self.buffer.peak)
            self.buffer.peak = float(self.replicas.gather(peak).max())

    def _draw(self) -> _Draw | None:
        if self.replicas.size > 1 and self.buffer.is_empty:  # no word from its actors yet
            return None
        batches, keys = self.buffer.sample(self.settings.update_block, self._own_batch_size)
        return _Draw(
            batches, keys, self.buffer.weight_totals(keys) if self.replicas.size > 1 else None
        )

    def _as_from_one_replay(self, drawn: _Draw | None) -> tuple[Samples | None, float]:
        """This learner's batches and their weight, such that all learners' count as one draw.

        A learner draws a fixed number of samples, whatever share of all priority it holds, so its
        gradient is weighted by the ratio of the two. Importance weights are relative to the least
        priority in the whole batch.
        """
        s = self.settings
        own = np.zeros(1 + s.update_block) if drawn is None else drawn.weight_totals
        assert own is not None
        everyones = self.replicas.gather(own)  # (learners, 1 + updates)
        if drawn is None:
            return None, 0.0
        totals = everyones[:, 0]
        least = everyones[totals > 0, 1:].min(axis=0)
        factor = ((least / own[1:]) ** s.importance_exponent).astype(np.float32)
        batches = drawn.batches._replace(weight=drawn.batches.weight * factor[:, None])
        return batches, float(own[0] / totals.sum()) * self._batch_size / self._own_batch_size

    def _update_while_sampling(self, batches: Samples | None, weight: float) -> Array:
        """A GPU leaves the CPU free. The next batches then miss the latest steps and priorities."""
        with ThreadPoolExecutor(1) as pool:
            drawing = pool.submit(self._draw)
            priorities = self.update(batches, self.settings.update_block, weight)
            with self.stopwatch.during("sampling"):
                self._prefetched = drawing.result()
        return priorities

    def close(self) -> None:
        super().close()
        del self.buffer, self._prefetched

    def get_state(self) -> dict[str, Array]:
        state = super().get_state() | {"updates_owed": np.array(self._owed)}
        for part in (self._row_length, self._trials):
            state |= part.get_state() if part else {}
        return state

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._owed = float(stored["updates_owed"])
        for part in (self._row_length, self._trials):
            if part is not None:
                part.set_state(stored)

    def get_replay(self) -> Arrays:
        return self.buffer.get_state()

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        replicas = self.replicas
        capacities = replicas.shares(self.settings.buffer_capacity)
        self.buffer.set_state(replays, Shard(replicas.position, capacities, replicas.actors))

    def own_metrics(self) -> tuple[str, ...]:
        return ("epsilon",) if self.blueprint.spec.acting == EPSILON_ACTING else ()

    def take_metrics(self) -> dict[str, float]:
        if not self.own_metrics():
            return super().take_metrics()
        envs = self.replicas.actors * self.settings.rows_per_actor
        rates = exploration_rates(self.settings, self.env_steps, envs)
        return super().take_metrics() | {"epsilon": float(rates.mean())}

    def sequences(self, batch: Samples, statistics: Named) -> Sequences:
        burn_in = windows_of(self.settings).burn_in
        # A row has one step that follows, and only cut episodes burn in.
        if self._row_length is not None:
            burn_in = batch.steps.episode_start.shape[1] - batch.action.shape[1] - 1
        return Sequences(
            batch.steps,
            batch.state,
            batch.action,
            {"reward": batch.reward * statistics[REWARD_SCALE], "discount": batch.discount},
            burn_in,
            lookahead_in_training=self._row_length is not None,
            bootstrap=batch.bootstrap,
            valid=batch.valid,
            weight=batch.weight,
            discounts_ahead=batch.discounts_ahead,
        )
