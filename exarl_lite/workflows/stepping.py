"""The one loop in which a policy meets its envs: for collecting, evaluating and the tools."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from exarl_lite import seeding
from exarl_lite.envs.batched import BatchedEnv, Ending, Episode
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.trajectory import Array, Timesteps


class Player(Protocol):
    """A network, or something that stands in for one."""

    def initial_state(self, batch: int) -> Array: ...

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]: ...

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array: ...


class Stepper:
    """After a step, `seen` and `outputs` are what its actions came from, and `state` is new.

    `on_restart` is told the row of a copy that was rebuilt, while those still show its old episode.
    `switch` is a stopwatch's.
    """

    def __init__(
        self,
        envs: BatchedEnv,
        player: Player,
        choose: Callable[[Outputs, Array], Array],  # outputs and the action mask -> actions
        on_restart: Callable[[int], None] = lambda _: None,
        switch: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._envs, self._player, self._choose = envs, player, choose
        self._on_restart, self._switch = on_restart, switch
        self.state = player.initial_state(len(envs.current.episode_start))

    def step(self) -> list[Ending]:
        envs = self._envs
        self.seen = seen = envs.current
        self.outputs, self._next_state = self._player(seen, self.state)
        action = self._choose(self.outputs, seen.action_mask)
        self._switch("env")
        endings = envs.step(action, self._start_over)
        self._switch("acting")
        self.state = self._next_state
        if endings and len(envs.current.episode_start) < len(action):
            self.state = np.delete(self.state, [ending.row for ending in endings], axis=0)
        return endings

    def _start_over(self, row: int, first_step: Timesteps) -> Array:
        self._on_restart(row)
        first_step = first_step._replace(previous_action=self.seen.previous_action[row : row + 1])
        self.seen = self.seen.map(np.copy)
        for batch, first in zip(self.seen.arrays(), first_step.arrays(), strict=True):
            batch[row] = first[0]
        self.outputs, self._next_state = self._player(self.seen, self.state)
        return self._choose(self.outputs, self.seen.action_mask)[row]


class Episodes:
    """One episode of best actions per seed, `at_once` at a time. It can be played in pieces.

    Every episode is played to its end: taking the first to finish would favour short ones.
    `watch` is called after each reset and each step. Played one at a time, an episode also has
    global generators of its own, so that its seed repeats it for another player.
    """

    def __init__(
        self,
        player: Player,
        envs: BatchedEnv,
        seeds: Sequence[int],
        at_once: int | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        self.finished: dict[int, Episode] = {}  # by the seed's position
        self._player, self._envs, self._seeds, self._watch = player, envs, seeds, watch
        self._at_once, self._own_generators = min(at_once or envs.size, envs.size), at_once == 1
        self._playing: list[int] = []
        self._started = 0
        self._generators: seeding.GeneratorStates | None = None

    @property
    def done(self) -> bool:
        return len(self.finished) == len(self._seeds)

    def in_order(self) -> list[Episode]:
        """Up to the first that has not ended, as those after it would be the shorter ones."""
        ended = itertools.takewhile(self.finished.__contains__, range(len(self._seeds)))
        return [self.finished[position] for position in ended]

    def play(self) -> Episodes:
        """Until all have ended, or the envs' meter has no room for another step."""
        if not self._own_generators:
            self._play()
            return self
        with seeding.global_generators_kept():
            if self._generators is not None:
                seeding.set_generator_states(self._generators)
            self._play()
            self._generators = seeding.generator_states()
        return self

    def _play(self) -> None:
        envs = self._envs
        while not self.done and envs.meter.left >= (len(self._playing) or 1):
            if not self._playing:
                end = min(self._started + self._at_once, len(self._seeds))
                self._playing, self._started = list(range(self._started, end)), end
                if self._own_generators:
                    seeding.seed_global_generators(self._seeds[end - 1])
                envs.reset([self._seeds[position] for position in self._playing], once=True)
                self._stepper = Stepper(envs, self._player, self._player.best_action)
            else:
                for ending in reversed(self._stepper.step()):
                    self.finished[self._playing.pop(ending.row)] = ending.episode
            self._watch()


def returns_of(episodes: Sequence[Episode]) -> list[float]:
    return [episode.episode_return for episode in episodes]


def crashes_of(episodes: Sequence[Episode]) -> int:
    return sum(episode.crash is not None for episode in episodes)
