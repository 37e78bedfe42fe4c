"""Envs whose readings come late or with noise. Rewards and limits still follow the true ones."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite import seeding
from exarl_lite.envs.batched import BatchedEnv, Ending, StartOver
from exarl_lite.envs.observations import Part
from exarl_lite.models.known_range import KnownRange
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.trajectory import Array

_DEVIATIONS_IN_A_RANGE = 6


def spreads_of(network: NumpyNetwork) -> dict[int, Array]:
    """By part of floats: each reading's standard deviation in training. A set point's is 0."""
    spec, statistics, spreads = network.blueprint.spec, network.statistics, {}
    ranges = KnownRange(spec, statistics).ranges
    for index, part in enumerate(spec.env.own_parts):
        if part.is_float and spec.clip is not None and f"{part.name}/scale" in statistics:
            scale = np.broadcast_to(statistics[f"{part.name}/scale"], part.shape).ravel()
            spreads[index] = np.where(scale == 1, 0, 1 / scale)  # 1 is that of a constant
        elif part.is_float and index in ranges:
            spreads[index] = (ranges[index].high - ranges[index].low) / _DEVIATIONS_IN_A_RANGE
    for target in (x.target for x in spec.env.control.set_points):
        if target is not None and target.part in spreads:
            spreads[target.part][target.start] = 0
    return {index: x for index, x in spreads.items() if x.any()}


class PoorSensors:
    """Wraps the `BatchedEnv` of one env object. The noise follows from the episode's seed.

    Until `delay` decisions have passed, the readings are an episode's first.
    """

    def __init__(
        self, envs: BatchedEnv, parts: Sequence[Part], noise: Mapping[int, Array], delay: int
    ) -> None:
        self._envs, self._parts, self._noise, self._delay = envs, parts, noise, delay

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        self._envs.reset(seeds, once=once)
        self._rng = seeding.generator(seeds[0] or 0, seeding.Stream.SENSOR_NOISE)
        self._past: collections.deque[list[Array]] = collections.deque(maxlen=self._delay + 1)
        self._read()

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        endings = self._envs.step(actions, start_over)
        self._read()
        return endings

    def _read(self) -> None:
        self.current = steps = self._envs.current
        if not len(steps.episode_start):
            return
        now = [x.copy() for x in steps.observation]
        for index, size in self._noise.items():
            noise = size * self._rng.standard_normal((len(now[index]), len(size)))
            now[index] += noise.reshape(now[index].shape).astype(now[index].dtype)
        self._past.append(now)
        for earlier in self._past if steps.episode_start.any() else ():
            for old, new in zip(earlier, now, strict=True):
                old[steps.episode_start] = new[steps.episode_start]
        pairs = zip(self._parts, now, self._past[0], strict=True)
        seen = (new if part.path[:1] == ("action_mask",) else old for part, new, old in pairs)
        self.current = steps._replace(observation=tuple(x.copy() for x in seen))

    def observations(self) -> list[Any]:
        found = list(self._envs.observations())
        for row in self._envs.driven_rows():
            for part, values in zip(self._parts, self.current.observation, strict=True):
                found[row] = _with_leaf(found[row], part.path, values[row])
        return found


def _with_leaf(nest: Any, path: Sequence[str | int], value: Array) -> Any:
    if not path:
        return value.astype(nest.dtype) if isinstance(nest, np.ndarray) else value.tolist()
    inner = _with_leaf(nest[path[0]], path[1:], value)
    if isinstance(nest, Mapping):
        return {**nest, path[0]: inner}
    return tuple(inner if index == path[0] else x for index, x in enumerate(nest))
