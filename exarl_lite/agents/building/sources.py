"""The source that an algorithm's `data` names, with the sizes that the settings ask for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from exarl_lite import seeding
from exarl_lite.agents.footprint import most_env_steps
from exarl_lite.agents.schedule import schedule_of, updates_per_env_step, windows_of
from exarl_lite.agents.settings import STEPS_PER_SEQUENCE, AgentSettings, SmoothingSettings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.backend import interface as backend
from exarl_lite.config.sections import LONGEST_SPAN
from exarl_lite.config.values import AUTO
from exarl_lite.data.buffers import ram
from exarl_lite.data.buffers.episodes import EpisodeBuffer
from exarl_lite.data.buffers.on_device import parts_for_device
from exarl_lite.data.buffers.replay import (
    UNIFORM,
    Prioritization,
    ReplayBuffer,
    UniformReplayBuffer,
)
from exarl_lite.data.buffers.store import StepStore, blank_numbers
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer
from exarl_lite.data.discounts import DiscountBandit
from exarl_lite.data.lengths import LONGEST_ROW, RowLength
from exarl_lite.data.minibatches import EpisodeSource, Epochs, MinibatchSource
from exarl_lite.data.model_replay import ModelReplaySource
from exarl_lite.data.on_policy import RolloutSource, Rounds
from exarl_lite.data.replay import ReplayPace, ReplaySource
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.source import Shared, Source
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models import layout
from exarl_lite.models.request import LOG_STD
from exarl_lite.models.spec import Blueprint

_PROBE_CAPACITY = 1024
_SLOTS_PER_STEP = 1.125  # an episode's last observation takes one too; this suits episodes of 8


def first_source(
    s: AgentSettings, blueprint: Blueprint, shared: Shared, trainer: Trainer, looks_ahead: bool
) -> Source:
    algorithm, replicas = algorithm_of(s), shared.replicas
    if schedule_of(s).replays:
        return _replay_source(s, blueprint, shared, looks_ahead)
    lockstep = s.workflow == "sync"
    rounds = Rounds(
        (s.rows_per_actor, s.rollout_length),
        replicas.own_actors if lockstep or algorithm.data == "minibatches" else 1,
        lockstep,
        schedule_of(s).state_interval,
        s.discounts[0],
        tuple(algorithm.info_keys),
    )
    if algorithm.data == "rollouts":
        return RolloutSource(shared, rounds, trainer)
    smooths = isinstance(s, SmoothingSettings) and bool(s.action_smoothing)
    smooths &= LOG_STD in blueprint.spec.heads
    epochs = Epochs(s.epochs, s.batch_size, s.gae_lambda, _generator(s, replicas), smooths)
    if s.sequence_length:
        return MinibatchSource(shared, rounds, trainer, epochs)
    length = _row_length(s, LONGEST_ROW + s.rollout_length - 1, replicas)
    return EpisodeSource(shared, rounds, trainer, epochs, length, LONGEST_ROW)


def _generator(s: AgentSettings, replicas: Replicas) -> np.random.Generator:
    return seeding.generator(s.seed, seeding.Stream.SAMPLING, replicas.position)


def _row_length(s: AgentSettings, limit: int, replicas: Replicas) -> RowLength:
    attends = s.core is not None and "memory_length" in s.core.options.values()
    return RowLength(limit, replicas, LONGEST_SPAN * (attends and s.memory_length == AUTO))


def _replay_source(
    s: AgentSettings, blueprint: Blueprint, shared: Shared, looks_ahead: bool
) -> ReplaySource:
    replicas, discounts = shared.replicas, blueprint.spec.discounts
    new_buffer = functools.partial(_new_buffer, s, blueprint, replicas, looks_ahead)
    buffer = _sized_buffer(s, replicas, new_buffer)
    pace = ReplayPace(
        s.buffer_capacity,
        s.min_replay_size,
        updates_per_env_step(s),
        s.update_block,
        s.batch_size,
        s.batch_size * STEPS_PER_SEQUENCE,
        backend.gpu_name() is not None if s.prefetch is None else s.prefetch,
        parts_for_device(blueprint.spec.env.parts, s.buffer_capacity),  # learners may share a GPU
    )
    length = None
    if s.sequence_length is None:
        length = _row_length(s, windows_of(s, replicas.actors).length, replicas)
    bandit = DiscountBandit(discounts, shared.normalizer, replicas) if discounts else None
    parts = shared, pace, buffer, new_buffer, length, bandit
    if schedule_of(s).learns_model:
        return ModelReplaySource(
            *parts, gamma=s.discounts[0], keeps_scales=bool(s.warm_start), has_env=s.env is not None
        )
    return ReplaySource(*parts)


def _sized_buffer(
    settings: AgentSettings, replicas: Replicas, new_buffer: Callable[[int], ReplayBuffer]
) -> ReplayBuffer:
    """A buffer for one learner's share of `buffer_capacity`.

    It starts no larger than the run is likely to fill, and grows if short episodes or
    demonstrations need more.
    """
    counts, windows = replicas.actor_counts, windows_of(settings, replicas.actors)
    # A rollout takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    per_env = math.ceil(schedule_of(settings).rollout_length * replicas.actors / min(counts))
    least = 2 * settings.rows_per_actor * (per_env + replicas.actors * reach)
    if settings.buffer_capacity < least:
        envs = replicas.actors * settings.rows_per_actor
        if settings.has_memory and not settings.sequence_length:  # windows take half of any size
            least = 2 * (least - 2 * envs * (windows.stride - 1))
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the rollouts and "
            f"sequences of {envs} envs. Use at least {least}."
        )
    bytes_per_step = new_buffer(_PROBE_CAPACITY).nbytes / _PROBE_CAPACITY
    filled = capacity = settings.buffer_capacity
    if steps := _steps_of_the_run(settings):  # its last round may pass them
        last_round = settings.rows_per_actor * per_env * min(counts)
        filled = min(capacity, math.ceil(_SLOTS_PER_STEP * (steps + last_round)) + replicas.size)
    ram.check_fits(capacity, filled, max(counts) / replicas.actors, bytes_per_step)
    first, most = (replicas.shares(x)[replicas.position] for x in (filled, capacity))
    buffer = new_buffer(min(first, most))
    buffer.most_capacity = most
    return buffer


def _steps_of_the_run(s: AgentSettings) -> int | None:
    limits = [most_env_steps(s) if s.env is not None else 1]
    if s.n_episodes and s.n_steps:  # an episode has a row for each of its agents
        limits.append(s.n_episodes * s.n_steps * s.env_layout.rows // s.env_layout.copies)
    return min(filter(None, limits), default=None)


def _new_buffer(
    s: AgentSettings, blueprint: Blueprint, replicas: Replicas, looks_ahead: bool, capacity: int
) -> ReplayBuffer:
    """A model with memory gets sequences, whichever `buffer` was named."""
    uniform = s.buffer == "ReplayBuffer" or s.sequence_length is None
    extras = blank_numbers([*algorithm_of(s).info_keys, *schedule_of(s).excess])
    common = (
        StepStore(blueprint.spec.env, capacity, links_back=s.has_memory, extras=extras),
        _generator(s, replicas),
        s.discounts if blueprint.spec.discounts else s.discounts[0],
        s.return_steps,
        UNIFORM if uniform else Prioritization(s.priority_exponent, s.importance_exponent),
    )
    buffer: ReplayBuffer
    if s.has_memory:
        kind = TrajectoryBuffer if s.sequence_length else EpisodeBuffer
        buffer = kind(*common, windows_of(s, replicas.actors), layout.size(blueprint.state))
    else:
        is_plain = uniform and replicas.size == 1 and not schedule_of(s).learns_model
        buffer = (UniformReplayBuffer if is_plain else ReplayBuffer)(*common)
    buffer.looks_ahead = looks_ahead
    return buffer
