"""The replay that a Q-learner's settings ask for."""

from __future__ import annotations

from exarl_lite import seeding
from exarl_lite.agents import q_acting
from exarl_lite.buffers import memory
from exarl_lite.buffers.replay import UNIFORM, Prioritization, ReplayBuffer, UniformReplayBuffer
from exarl_lite.buffers.store import StepStore
from exarl_lite.buffers.trajectories import TrajectoryBuffer
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.spec import Blueprint

_TRIAL_CAPACITY = 1024


def make_buffer(settings: Settings, blueprint: Blueprint, replicas: Replicas) -> ReplayBuffer:
    """One learner's share of `buffer_capacity`."""
    learners, windows = replicas.size, q_acting.windows_of(settings)
    # A rollout takes up to two slots a step, and each env needs room for one whole sequence.
    reach = windows.burn_in + windows.stride if settings.has_memory else 1
    envs = -(-replicas.actors // learners) * settings.envs_per_actor
    least = (
        2 * learners * (settings.envs_per_actor * q_acting.rollout_length(settings) + envs * reach)
    )
    if settings.buffer_capacity < least:
        raise UsageError(
            f"buffer_capacity is {settings.buffer_capacity}, too small for the rollouts and "
            f"sequences of {replicas.actors * settings.envs_per_actor} envs. Use at least {least}."
        )
    memory.check_fits(settings.buffer_capacity, learners, bytes_per_step(settings, blueprint))
    capacity = replicas.share(settings.buffer_capacity)
    return _build(settings, blueprint, capacity, replicas.position)


def bytes_per_step(settings: Settings, blueprint: Blueprint) -> float:
    return _build(settings, blueprint, _TRIAL_CAPACITY, 0).nbytes / _TRIAL_CAPACITY


def _build(settings: Settings, blueprint: Blueprint, capacity: int, learner: int) -> ReplayBuffer:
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
        return TrajectoryBuffer(
            *common, q_acting.windows_of(settings), layout.size(blueprint.state)
        )
    return UniformReplayBuffer(*common) if uniform else ReplayBuffer(*common)
