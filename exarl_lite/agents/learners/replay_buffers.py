"""The kind and size of replay that a run's settings ask for."""

from __future__ import annotations

import math

from exarl_lite import seeding
from exarl_lite.agents.footprint import most_env_steps
from exarl_lite.agents.schedule import schedule_of, windows_of
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.data.buffers import ram
from exarl_lite.data.buffers.episodes import EpisodeBuffer
from exarl_lite.data.buffers.replay import (
    UNIFORM,
    Prioritization,
    ReplayBuffer,
    UniformReplayBuffer,
)
from exarl_lite.data.buffers.store import StepStore
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.spec import Blueprint

_PROBE_CAPACITY = 1024
_SLOTS_PER_STEP = 1.125  # an episode's last observation takes one too; this suits episodes of 8


def make_buffer(settings: AgentSettings, blueprint: Blueprint, replicas: Replicas) -> ReplayBuffer:
    """One learner's share of `buffer_capacity`.

    It starts no larger than the run is likely to fill, and grows if short episodes or
    demonstrations need more.
    """
    counts, windows = replicas.actor_counts, windows_of(settings, replicas.actors)
    # A rollout takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    per_env = math.ceil(schedule_of(settings).rollout_length * replicas.actors / min(counts))
    least = 2 * settings.rows_per_actor * (per_env + replicas.actors * reach)
    if settings.buffer_capacity < least:
        if settings.has_memory and not settings.sequence_length:  # windows take half of any size
            least = 2 * (
                least - 2 * settings.rows_per_actor * replicas.actors * (windows.stride - 1)
            )
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the rollouts and "
            f"sequences of {replicas.actors * settings.rows_per_actor} envs. Use at least {least}."
        )
    bytes_per_step = (
        build_buffer(settings, blueprint, _PROBE_CAPACITY, replicas).nbytes / _PROBE_CAPACITY
    )
    filled = capacity = settings.buffer_capacity
    if steps := _steps_of_the_run(settings):  # its last round may pass them
        last_round = settings.rows_per_actor * per_env * min(counts)
        filled = min(capacity, math.ceil(_SLOTS_PER_STEP * (steps + last_round)) + replicas.size)
    ram.check_fits(capacity, filled, max(counts) / replicas.actors, bytes_per_step)
    first, most = (replicas.shares(x)[replicas.position] for x in (filled, capacity))
    buffer = build_buffer(settings, blueprint, min(first, most), replicas)
    buffer.most_capacity = most
    return buffer


def _steps_of_the_run(s: AgentSettings) -> int | None:
    limits = [most_env_steps(s)]
    if s.n_episodes and s.n_steps:  # an episode has a row for each of its agents
        limits.append(s.n_episodes * s.n_steps * s.env_layout.rows // s.env_layout.copies)
    return min(filter(None, limits), default=None)


def build_buffer(
    settings: AgentSettings, blueprint: Blueprint, capacity: int, replicas: Replicas
) -> ReplayBuffer:
    """A model with memory gets trajectories, whichever `buffer` was named."""
    uniform = settings.buffer == "ReplayBuffer" or settings.sequence_length is None
    by_priority = Prioritization(settings.priority_exponent, settings.importance_exponent)
    common = (
        StepStore(blueprint.spec.env, capacity, links_back=settings.has_memory),
        seeding.generator(settings.seed, seeding.Stream.SAMPLING, replicas.position),
        settings.discounts if blueprint.spec.discounts else settings.discounts[0],
        settings.return_steps,
        UNIFORM if uniform else by_priority,
    )
    if settings.has_memory:
        kind = TrajectoryBuffer if settings.sequence_length else EpisodeBuffer
        return kind(*common, windows_of(settings, replicas.actors), layout.size(blueprint.state))
    return UniformReplayBuffer(*common) if uniform and replicas.size == 1 else ReplayBuffer(*common)
