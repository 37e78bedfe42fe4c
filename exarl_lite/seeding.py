"""Every random stream of a run, derived from its one seed."""

from __future__ import annotations

import enum
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class Stream(enum.IntEnum):
    ENV = 0
    EVALUATION = 1
    EXPLORATION = 2
    GLOBAL_GENERATORS = 3
    WEIGHTS = 4
    SAMPLING = 5
    SCORING = 6
    RESTART = 7
    RESUME = 8
    TUNING = 9
    LOSS_NOISE = 10
    SAMPLED_PLAY = 11
    IMITATION = 12
    ENV_RANGES = 13
    SENSOR_NOISE = 14


def derive_seed(seed: int, stream: Stream, index: int = 0) -> int:
    """A seed of 31 bits, which any simulator accepts.

    Seeds of one stream are distinct by construction: the index moves a hashed origin by an odd
    stride, which visits every value once.
    """
    origin = int(np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)[0])
    return (origin + index * 0x3C6EF35F) % 2**31


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, stream, index))


def seed_global_generators(seed: int) -> None:
    """Many simulators draw from these instead of the generator that `reset` seeds."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


GeneratorStates = tuple[Any, Any]


def generator_states() -> GeneratorStates:
    return random.getstate(), np.random.get_state()  # noqa: NPY002


def set_generator_states(states: GeneratorStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002


@contextmanager
def global_generators_restored() -> Iterator[None]:
    before = generator_states()
    try:
        yield
    finally:
        set_generator_states(before)


@contextmanager
def global_generators_seeded(seed: int) -> Iterator[None]:
    with global_generators_restored():
        seed_global_generators(seed)
        yield
