"""Learning from replay: `updates_per_step` updates for each env step, on sampled batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from exarl_lite import seeding
from exarl_lite.agents.batch import Sequences
from exarl_lite.agents.behaviours import exploration_rates, schedule_of, windows_of
from exarl_lite.agents.learners.gradient import GradientLearner
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.backend import interface as backend
from exarl_lite.buffers import memory
from exarl_lite.buffers.replay import (
    IGNORED_KEY,
    UNIFORM,
    Prioritization,
    ReplayBuffer,
    Samples,
    UniformReplayBuffer,
)
from exarl_lite.buffers.reshard import Shard
from exarl_lite.buffers.store import StepStore
from exarl_lite.buffers.trajectories import TrajectoryBuffer
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.request import EPSILON_ACTING
from exarl_lite.models.spec import Blueprint
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Trajectory

_TRIAL_CAPACITY = 1024


class _Draw(NamedTuple):
    batches: Samples
    keys: Array  # of their priorities
    census: Array | None  # see `ReplayBuffer.census`; only among several learners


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
        self.replay_bytes = self.buffer.nbytes
        self._owed = 0.0  # updates that steps have earned
        self._prefetches = (
            backend.gpu_name() is not None if settings.prefetch is None else settings.prefetch
        )
        self._prefetched: _Draw | None = None
        self._batch_size = replicas.shares(settings.batch_size)[replicas.position]

    def add(self, actor: int, trajectory: Trajectory) -> None:
        super().add(actor, trajectory)
        with self.stopwatch.during("sampling"):
            grown = self.buffer.add(actor, trajectory)
            if len(grown) and self._prefetched is not None:
                keys = self._prefetched.keys
                keys[np.isin(keys, grown)] = IGNORED_KEY  # their errors will lack the new steps

    def learn(self) -> None:
        s, before = self.settings, self.env_steps
        with self.stopwatch.during("sampling"):
            self.normalizer.update_inputs(self.take_arrivals())
        self.buffer.reward_limit = self.normalizer.reward_limit
        self._owed += max(0, self.env_steps - max(before, s.min_replay_size)) * s.updates_per_step
        while self._owed + 1e-6 >= s.update_block:
            self._owed -= s.update_block
            self._update_block()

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
        batches, keys = self.buffer.sample(self.settings.update_block, self._batch_size)
        return _Draw(batches, keys, self.buffer.census(keys) if self.replicas.size > 1 else None)

    def _as_from_one_replay(self, drawn: _Draw | None) -> tuple[Samples | None, float]:
        """This learner's batches and their weight, such that all learners' count as one draw.

        A learner draws a fixed number of samples, whatever share of all priority it holds, so its
        gradient is weighted by the ratio of the two. Importance weights are relative to the least
        priority in the whole batch.
        """
        s = self.settings
        own = np.zeros(1 + s.update_block) if drawn is None else drawn.census
        assert own is not None
        everyones = self.replicas.gather(own)  # (learners, 1 + updates)
        if drawn is None:
            return None, 0.0
        totals = everyones[:, 0]
        least = everyones[totals > 0, 1:].min(axis=0)
        factor = ((least / own[1:]) ** s.importance_exponent).astype(np.float32)
        batches = drawn.batches._replace(weight=drawn.batches.weight * factor[:, None])
        return batches, float(own[0] / totals.sum()) * s.batch_size / self._batch_size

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
        return super().get_state() | {"updates_owed": np.array(self._owed)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._owed = float(stored["updates_owed"])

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
        envs = self.replicas.actors * self.settings.envs_per_actor
        rates = exploration_rates(self.settings, self.env_steps, envs)
        return super().take_metrics() | {"epsilon": float(rates.mean())}

    def sequences(self, batch: Samples, statistics: Named) -> Sequences:
        return Sequences(
            batch.steps,
            batch.state,
            batch.action,
            {"reward": batch.reward * statistics["reward/scale"], "discount": batch.discount},
            windows_of(self.settings).burn_in,
            bootstrap=batch.bootstrap,
            valid=batch.valid,
            weight=batch.weight,
        )


def make_buffer(settings: AgentSettings, blueprint: Blueprint, replicas: Replicas) -> ReplayBuffer:
    """One learner's share of `buffer_capacity`."""
    counts, windows = replicas.actor_counts, windows_of(settings)
    # A rollout takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    per_env = math.ceil(schedule_of(settings).rollout_length * replicas.actors / min(counts))
    least = 2 * settings.envs_per_actor * (per_env + replicas.actors * reach)
    if settings.buffer_capacity < least:
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the rollouts and "
            f"sequences of {replicas.actors * settings.envs_per_actor} envs. Use at least {least}."
        )
    bytes_per_step = _build(settings, blueprint, _TRIAL_CAPACITY, replicas).nbytes / _TRIAL_CAPACITY
    memory.check_fits(settings.buffer_capacity, max(counts) / replicas.actors, bytes_per_step)
    capacity = replicas.shares(settings.buffer_capacity)[replicas.position]
    return _build(settings, blueprint, capacity, replicas)


def _build(
    settings: AgentSettings, blueprint: Blueprint, capacity: int, replicas: Replicas
) -> ReplayBuffer:
    """A model with memory gets trajectories, whichever `buffer` was named."""
    uniform = settings.buffer == "ReplayBuffer"
    by_priority = Prioritization(settings.priority_exponent, settings.importance_exponent)
    common = (
        StepStore(blueprint.spec.env, capacity, links_back=settings.has_memory),
        seeding.generator(settings.seed, seeding.Stream.SAMPLING, replicas.position),
        settings.gamma,
        settings.return_steps,
        UNIFORM if uniform else by_priority,
    )
    if settings.has_memory:
        return TrajectoryBuffer(*common, windows_of(settings), layout.size(blueprint.state))
    return UniformReplayBuffer(*common) if uniform and replicas.size == 1 else ReplayBuffer(*common)
