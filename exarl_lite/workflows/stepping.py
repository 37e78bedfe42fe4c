"""The one loop in which a policy meets its envs: for collecting, evaluating and the tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from exarl_lite.envs.batched import BatchedEnv, Ending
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


def play_episodes(
    player: Player, envs: BatchedEnv, seeds: Sequence[int], watch: Callable[[], None] = lambda: None
) -> list[Ending]:
    """One episode of best actions per seed, as many at a time as there are copies.

    Every episode is played to its end: taking the first to finish would favour short ones.
    `watch` is called after each reset and each step.
    """
    endings = {}
    for first in range(0, len(seeds), envs.size):
        playing = list(range(first, min(first + envs.size, len(seeds))))
        envs.reset([seeds[episode] for episode in playing], once=True)
        stepper = Stepper(envs, player, player.best_action)
        watch()
        while playing:
            for ending in reversed(stepper.step()):
                endings[playing.pop(ending.row)] = ending
            watch()
    return [endings[episode] for episode in range(len(seeds))]


def returns_of(endings: Sequence[Ending]) -> list[float]:
    return [ending.episode_return for ending in endings]
