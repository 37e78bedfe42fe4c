"""Made-up steps for a trial update, which finds a faulty loss or layer before any real step."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite.agents.building.reuse import runs_users_code
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.backend import interface as backend
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.trajectory import ADVICE, Array, Timesteps, Trajectory


def needs_trial(settings: AgentSettings, specs: Mapping[str, ModelSpec]) -> bool:
    """Whether an update runs the user's code, or relies on what this machine can compile.

    The run reuses the code that a trial compiles, unless it learns from whole episodes: their
    length is not known yet. Then only the user's code is worth compiling twice.
    """
    if runs_users_code(settings, specs):
        return True
    relies_on_machine = settings.xla or settings.mixed_precision or backend.gpu_name()
    return bool(relies_on_machine) and settings.sequence_length is not None


def made_up_rollout(
    settings: AgentSettings, blueprint: Blueprint, actors: int, envs: int, time: int
) -> Trajectory:
    """The first steps of an episode in each env, with the dtypes that an actor would send."""
    rng, actions = np.random.default_rng(0), Actions(blueprint.spec.env.actions)
    shape, seen = (envs, time), (envs, time + 1)
    episode_step = np.tile(np.arange(time + 1, dtype=np.int32), (envs, 1))
    steps = Timesteps(
        tuple(_observations(part, seen, rng) for part in blueprint.spec.env.parts),
        rng.random((*seen, actions.dimensions)).astype(actions.dtype),  # 0 if it is an index
        rng.random(seen, np.float32) * (episode_step > 0),
        episode_step == 0,
        np.ones((*seen, actions.choices), bool),
    )
    never, zeros = np.zeros(shape, bool), np.zeros(shape, np.float32)
    schedule, state_size = schedule_of(settings, actors), layout.size(blueprint.state)
    sends_state = state_size and schedule.state_interval
    has_state = schedule.keeps_state(episode_step[:, :-1]) if sends_state else never
    rows_wait = settings.env_layout.one_per_actor and not settings.env_layout.is_solver
    return Trajectory(
        steps=steps,
        action=steps.previous_action[:, 1:],
        reward=steps.previous_reward[:, 1:],
        terminated=never,
        truncated=never,
        episode_step=episode_step[:, :-1],
        log_prob=zeros,
        final_steps=steps.select(np.s_[:0, 0]),
        final_value=zeros,
        has_state=has_state,
        state=np.zeros((np.count_nonzero(has_state), state_size), np.float32),
        restarted=np.zeros(envs, bool),
        policy_version=0,
        valid=~never if rows_wait else None,
        extras={ADVICE: steps.previous_action[:, 1:]},
    )


def _observations(part: Part, leading: tuple[int, int], rng: np.random.Generator) -> Array:
    shape = (*leading, *part.shape)
    if part.kind == "categorical":
        return np.broadcast_to(np.reshape(part.starts, part.shape), shape).astype(part.dtype)
    if part.is_float:
        return rng.random(shape, np.float32).astype(part.dtype, copy=False)
    return rng.integers(2, size=shape, dtype=part.dtype)
