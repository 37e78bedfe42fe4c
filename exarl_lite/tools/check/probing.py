"""Plays an env at random, and keeps what it returned for the checks to look at."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.actions import find_mask, flatten_mask
from exarl_lite.envs.interface import read_flag
from exarl_lite.envs.observations import read_observation
from exarl_lite.envs.single import Outcome, SingleEnvAdapter
from exarl_lite.models.numpy import distributions
from exarl_lite.seeding import global_generators_seeded
from exarl_lite.trajectory import Array

ENOUGH_EPISODES, _ENOUGH_STEPS = 3, 5000
_MOST_BYTES_KEPT = 64 << 20


class EpisodeEnd(NamedTuple):
    length: int
    terminated: bool


@dataclass
class RandomPlay:
    outcomes: list[Outcome] = field(default_factory=list)  # the first ones, as memory allows
    # By the index of a Box part: the least and the most of each entry, before any rounding.
    ranges: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    episodes: list[EpisodeEnd] = field(default_factory=list)
    steps: int = 0
    ran_out_of_steps: bool = False  # step_budget ended the play, and not the time
    seconds: float = 0.0  # inside the env, resets included
    cpu_seconds: float = 0.0
    reuses_arrays: bool = False
    outside_space: str | None = None  # the first such observation
    masks_given: int = 0
    masks_missing: int = 0
    odd_mask: bool = False  # with an entry that is negative or a fraction

    def rewards_by_episode(self) -> list[tuple[list[float], bool]]:
        """The rewards of each episode in `outcomes`, and whether it was terminated."""
        starts = [index for index, x in enumerate(self.outcomes) if x.episode_start]
        spans = itertools.pairwise([*starts, len(self.outcomes)])
        episodes = (self.outcomes[start + 1 : end] for start, end in spans)
        return [([x.reward for x in steps], steps[-1].terminated) for steps in episodes if steps]


class ProbedEnv:
    """Wraps the env inside the adapter, to time it and to see its results unconverted."""

    def __init__(self, env: Any, play: RandomPlay) -> None:
        self._env, self._play = env, play
        self._arrays: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> Any:
        return self._timed(self._env.reset, **arguments)

    def step(self, action: Any) -> Any:
        return self._timed(self._env.step, action)

    def _timed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cpu, wall = time.process_time(), time.perf_counter()
        answer = method(*args, **kwargs)
        self._play.seconds += time.perf_counter() - wall
        self._play.cpu_seconds += time.process_time() - cpu
        if isinstance(answer, tuple | list) and len(answer) in (2, 5):
            self._record(answer[0], answer[-1], ended=any(map(read_flag, answer[2:4])))
        return answer

    def _record(self, observation: Any, info: Any, *, ended: bool) -> None:
        play, arrays = self._play, _arrays_in(observation)
        pairs = zip(arrays, self._arrays, strict=False)
        play.reuses_arrays |= any(np.may_share_memory(new, old) for new, old in pairs)
        self._arrays = arrays
        if play.outside_space is None:
            play.outside_space = _outside(self._env.observation_space, observation, "observation")
        if (mask := find_mask(info, observation)) is None:
            play.masks_missing += not ended
        else:
            play.masks_given += 1
            with contextlib.suppress(TypeError, ValueError):  # which the adapter reports
                flat = flatten_mask(mask)
                play.odd_mask |= bool((flat < 0).any() or (flat != np.rint(flat)).any())


def play_at_random(
    env: SingleEnvAdapter, play: RandomPlay, seed: int, seconds: float, step_cost: int
) -> None:
    """Adds to `play`, until it has seen enough or time is up. A fault is raised, as in training."""
    rng, deadline = np.random.default_rng(seed), time.monotonic() + seconds
    outcome = env.reset(seed)
    room = _MOST_BYTES_KEPT // max(sum(x.nbytes for x in outcome.observation), 1)
    spare = env.meter.limit // 4 if math.isfinite(env.meter.limit) else 0  # for the other checks
    while (time.monotonic() < deadline and env.meter.left >= spare + step_cost) or not play.steps:
        if play.steps >= _ENOUGH_STEPS and len(play.episodes) >= ENOUGH_EPISODES:
            return
        if len(play.outcomes) < min(max(room, 2), _ENOUGH_STEPS):
            play.outcomes.append(outcome)
            _widen_ranges(play, env)
        if outcome.terminated or outcome.truncated:
            play.episodes.append(EpisodeEnd(env.episode_steps, outcome.terminated))
            outcome = env.reset()
        else:
            outcome = _step_at_random(env, outcome, rng)
            play.steps += 1
    play.ran_out_of_steps = env.meter.left < spare + step_cost


def _widen_ranges(play: RandomPlay, env: SingleEnvAdapter) -> None:
    for index, part in enumerate(env.parts):
        if part.kind == "box":
            (values,) = read_observation([part._replace(dtype="float64")], env.observation)
            low, high = play.ranges.get(index, (values, values))
            play.ranges[index] = np.minimum(low, values), np.maximum(high, values)


def fingerprint(env: SingleEnvAdapter, seed: int, global_seed: int, steps: int) -> list[bytes]:
    """The env's observations and rewards after a reset with `seed`, under fixed actions."""
    rng, seen = np.random.default_rng(0), []
    with global_generators_seeded(global_seed):
        outcome = env.reset(seed)
        for step in range(steps + 1):
            seen.append(
                b"".join(x.tobytes() for x in (*outcome.observation, np.array(outcome.reward)))
            )
            if step < steps:
                ended = outcome.terminated or outcome.truncated
                outcome = env.reset() if ended else _step_at_random(env, outcome, rng)
    return seen


def _step_at_random(env: SingleEnvAdapter, outcome: Outcome, rng: np.random.Generator) -> Outcome:
    action = distributions.at_random(env.actions, outcome.action_mask[None], rng)
    return env.step(env.actions.to_env(action)[0])


def _arrays_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = tuple(value[key] for key in sorted(value, key=str))
    if isinstance(value, tuple):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _outside(space: Any, value: Any, name: str) -> str | None:
    """Describes an entry that is out of bounds, if any. The adapter checks shapes and dtypes."""
    try:
        if items := getattr(space, "spaces", None):
            keys = items if isinstance(items, dict) else range(len(items))
            found = (_outside(space[key], value[key], f"{name}.{key}") for key in keys)
            return next(filter(None, found), None)
        low, high = getattr(space, "low", 0), getattr(space, "high", 1)
        if not hasattr(space, "low") and type(space).__name__ != "MultiBinary":
            return None
        array = np.asarray(value, space.dtype).reshape(space.shape)
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    if not (wrong := np.argwhere(np.atleast_1d((array < low) | (array > high)))).size:
        return None
    index = tuple(wrong[0].tolist())
    got, least, most = (
        np.broadcast_to(x, np.atleast_1d(array).shape)[index] for x in (array, low, high)
    )
    return f"{name}{list(index)} was {got:g}, but its space says {least:g} to {most:g}"
