"""Learning from replay: `updates_per_step` updates for each env step, on sampled batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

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
_Sample = tuple[Samples | None, Array | None]  # batches, and the keys of their priorities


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
        self._prefetched: _Sample = None, None

    def add(self, actor: int, trajectory: Trajectory) -> None:
        super().add(actor, trajectory)
        with self.stopwatch.during("sampling"):
            grown = self.buffer.add(actor, trajectory)
            if len(grown) and (keys := self._prefetched[1]) is not None:
                keys[np.isin(keys, grown)] = IGNORED_KEY  # their errors will lack the new steps

    def learn(self) -> None:
        s, before = self.settings, self.env_steps
        with self.stopwatch.during("sampling"):
            self.normalizer.update_inputs(self.take_arrivals())
        self._owed += max(0, self.env_steps - max(before, s.min_replay_size)) * s.updates_per_step
        while self._owed + 1e-6 >= s.update_block:
            self._owed -= s.update_block
            batches, keys = self._sample() if self._prefetched[0] is None else self._prefetched
            if self._prefetches:
                priorities = self._update_while_sampling(batches)
            else:
                priorities = self.update(batches, s.update_block)
            if keys is not None and priorities.size:
                with self.stopwatch.during("sampling"):
                    self.buffer.prioritize(keys, priorities)

    def _sample(self) -> _Sample:
        with self.stopwatch.during("sampling"):
            return self._draw()

    def _draw(self) -> _Sample:
        if self.replicas.size > 1 and self.buffer.is_empty:  # no word from its actors yet
            return None, None
        s = self.settings
        return self.buffer.sample(s.update_block, self.replicas.share(s.batch_size))

    def _update_while_sampling(self, batches: Samples | None) -> Array:
        """A GPU leaves the CPU free. The next batches then miss the latest steps and priorities."""
        with ThreadPoolExecutor(1) as pool:
            drawing = pool.submit(self._draw)
            priorities = self.update(batches, self.settings.update_block)
            with self.stopwatch.during("sampling"):
                self._prefetched = drawing.result()
        return priorities

    def get_state(self) -> dict[str, Array]:
        return super().get_state() | {"updates_owed": np.array(self._owed)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._owed = float(stored["updates_owed"])

    def get_replay(self) -> Arrays:
        return self.buffer.get_state()

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        self.buffer.set_state(replays, self.replicas.position, self.replicas.size)

    def take_metrics(self) -> dict[str, float]:
        if self.blueprint.spec.acting != EPSILON_ACTING:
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
    learners, windows = replicas.size, windows_of(settings)
    length = schedule_of(settings).rollout_length
    # A rollout takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    envs = -(-replicas.actors // learners) * settings.envs_per_actor
    least = 2 * learners * (settings.envs_per_actor * length + envs * reach)
    if settings.buffer_capacity < least:
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the rollouts and "
            f"sequences of {replicas.actors * settings.envs_per_actor} envs. Use at least {least}."
        )
    memory.check_fits(settings.buffer_capacity, learners, _bytes_per_step(settings, blueprint))
    capacity = replicas.share(settings.buffer_capacity)
    return _build(settings, blueprint, capacity, replicas.position)


def _bytes_per_step(settings: AgentSettings, blueprint: Blueprint) -> float:
    return _build(settings, blueprint, _TRIAL_CAPACITY, 0).nbytes / _TRIAL_CAPACITY


def _build(
    settings: AgentSettings, blueprint: Blueprint, capacity: int, learner: int
) -> ReplayBuffer:
    """A model with memory gets trajectories, whichever `buffer` was named."""
    uniform = settings.buffer == "ReplayBuffer"
    by_priority = Prioritization(settings.priority_exponent, settings.importance_exponent)
    common = (
        StepStore(blueprint.spec.env, capacity, links_back=settings.has_memory),
        seeding.generator(settings.seed, seeding.Stream.SAMPLING, learner),
        settings.gamma,
        settings.return_steps,
        UNIFORM if uniform else by_priority,
    )
    if settings.has_memory:
        return TrajectoryBuffer(*common, windows_of(settings), layout.size(blueprint.state))
    return UniformReplayBuffer(*common) if uniform else ReplayBuffer(*common)
