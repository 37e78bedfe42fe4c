"""Demonstrations once they are read, and the trajectory that learners take them as."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.config.sections import Bound
from exarl_lite.envs.control.arithmetic import Control, Inputs
from exarl_lite.envs.control.spec import errors_of
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.names import find_entries
from exarl_lite.errors import UsageError
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import ADVICE, Array, Timesteps, Trajectory, excess_names


class Recorded(NamedTuple):
    """Arrays have a row for each transition, unless noted."""

    observation: list[Array]  # by part
    action: Array  # in the units of a network's actions
    reward: Array  # NaN if there are none
    action_mask: Array
    terminated: Array
    ended: Array
    final_observation: list[Array]  # by part, a row for each that has ended
    duration: Array | None = None  # in usual steps. None: every one lasted 1
    measured: Mapping[str, Array] = {}  # the numbers of `info` that `limits` name

    @property
    def has_rewards(self) -> bool:
        return not np.isnan(self.reward[0])

    @property
    def slots(self) -> int:
        """How many slots they take in replay."""
        return len(self.action) + int(self.ended.sum())


def check_room(capacity: int, recorded: Recorded, replicas: Replicas) -> None:
    most = max(replicas.actor_counts) / min(replicas.actor_counts)
    if capacity < (least := math.ceil(2 * most * (recorded.slots + 2 * replicas.size))):
        raise UsageError(
            f"The demonstrations have {len(recorded.action):,} steps, which may fill at most half "
            f"of replay. Raise buffer_capacity from {capacity:,} to {least:,}, or give fewer."
        )


def next_observations(recorded: Recorded) -> list[Array]:
    """By part: what each transition led to."""
    following = [np.concatenate([part[1:], part[-1:]]) for part in recorded.observation]
    for later, finals in zip(following, recorded.final_observation, strict=True):
        later[recorded.ended] = finals
    return following


def with_inputs(recorded: Recorded, control: Control) -> Recorded:
    """The steps as a policy with this `control` would have seen and taken them."""
    points, starts = control.spec.set_points, np.append(True, recorded.ended[:-1])[:, None]
    errors, last_errors = (
        errors_of(points, x) for x in (recorded.observation, recorded.final_observation)
    )
    integrals = np.zeros_like(errors)
    for row in range(len(errors) if points else 0):
        integrals[row] = control.integrated(integrals[row - 1] * ~starts[row], errors[row])
    inputs = Inputs(errors, integrals, np.roll(recorded.action, 1, 0) * ~starts, 1.0 - starts, None)
    last_integrals = control.integrated(integrals[recorded.ended], last_errors)
    last_action = recorded.action[recorded.ended]
    finals = Inputs(last_errors, last_integrals, last_action, np.ones((len(last_action), 1)), None)
    return recorded._replace(
        observation=[*recorded.observation, control.join(inputs).astype(np.float32)],
        action=control.own(recorded.action, inputs).astype(recorded.action.dtype),
        final_observation=[*recorded.final_observation, control.join(finals).astype(np.float32)],
    )


def excess_of(recorded: Recorded, bounds: Sequence[Bound], env: EnvDescription) -> dict[str, Array]:
    """As a trajectory's extras: how far each step went beyond each bound, or NaN if not known."""
    following, excess = next_observations(recorded) if bounds else [], {}
    for extra, (name, sign, value) in zip(excess_names(len(bounds)), bounds, strict=True):
        if (entries := find_entries(name, env.own_parts, env.names)) is not None:
            values = entries.of(following)
        else:
            values = recorded.measured.get(name, np.full(len(recorded.action), np.nan))[:, None]
        excess[extra] = (sign * (values.astype(float) - value)).max(axis=1).astype(np.float32)
    return excess


def as_trajectory(
    recorded: Recorded,
    stretch: int = 0,
    stretches: int = 1,
    extras: Mapping[str, Array] | None = None,
) -> Trajectory:
    """One of so many equal stretches, as a rollout of one env whose actions are its advice too."""
    count = len(recorded.action)
    first = min(stretch * count // stretches, count - 1)
    own = np.s_[first : max(first + 1, (stretch + 1) * count // stretches)]
    action, reward, mask, terminated, ended = (x[own] for x in recorded[1:6])
    following = [part[own] for part in next_observations(recorded)]
    ended = np.append(ended[:-1], True)
    starts, time = np.append(True, ended), np.arange(len(ended), dtype=np.int32)

    def padded(array: Array) -> Array:
        return np.concatenate([array, array[-1:]])[None]

    steps = Timesteps(
        tuple(padded(part[own]) for part in recorded.observation),
        np.concatenate([action[:1], action])[None],
        np.where(starts, 0, np.append(0, reward)).astype(np.float32)[None],
        starts[None],
        padded(mask),
    )
    next_mask = np.where(recorded.ended[own, None], True, np.roll(recorded.action_mask, -1, 0)[own])
    outcomes = Timesteps(tuple(following), action, reward, np.zeros_like(ended), next_mask)
    nothing = np.zeros((1, len(time)), np.float32)
    return Trajectory(
        steps=steps,
        action=action[None],
        reward=reward[None],
        terminated=terminated[None],
        truncated=(ended & ~terminated)[None],
        episode_step=(time - np.maximum.accumulate(time * starts[:-1]))[None],
        log_prob=nothing,
        final_steps=outcomes.select(ended),
        final_value=nothing,
        has_state=nothing.astype(bool),
        state=np.zeros((0, 0), np.float32),
        restarted=np.ones(1, bool),
        policy_version=0,
        extras={ADVICE: action[None]} | {x: y[None, own] for x, y in (extras or {}).items()},
        duration=None if recorded.duration is None else recorded.duration[None, own],
    )
