"""The one loop in which a policy steps its envs: for collecting, evaluating and the tools."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from exarl_lite import seeding
from exarl_lite.envs.batched import BatchedEnv, Ending, Episode
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy.deployed import DeployedNetwork
from exarl_lite.trajectory import Array, Timesteps
from exarl_lite.workflows.episode_keeper import EpisodeKeeper


class ActingPolicy(Protocol):
    """A network, a controller or anything else that chooses actions."""

    def initial_state(self, batch: int) -> Array: ...

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]: ...

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array: ...


class SamplingPolicy:
    """Runs `policy`, and draws each action as `Policy.act(sample=True)` does for `network`."""

    def __init__(self, policy: ActingPolicy, network: NumpyNetwork, seed: int) -> None:
        self._policy, self._draw = policy, network.distribution.draw
        self._rng = seeding.generator(seed, seeding.Stream.SAMPLED_PLAY)

    def initial_state(self, batch: int) -> Array:
        return self._policy.initial_state(batch)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        return self._policy(steps, state)

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return self._draw(outputs, action_mask, self._rng)


def deployed(network: NumpyNetwork, seed: int, *, samples: bool) -> ActingPolicy:
    """The network, with the weights that it has now, acting as `Policy` does."""
    if network.blueprint.spec.env.control.is_used:
        rng = seeding.generator(seed, seeding.Stream.SAMPLED_PLAY)
        return DeployedNetwork(network, rng if samples else None)
    return SamplingPolicy(network, network, seed) if samples else network


class Stepper:
    """After a step, `seen` and `outputs` are the policy's input and output for that step.

    `acted` marks the rows that took it. `on_restart` receives the row of a rebuilt env, while
    `seen` still shows its old episode. `switch` tells a stopwatch what the time is spent on.
    """

    def __init__(
        self,
        envs: BatchedEnv,
        policy: Callable[[Timesteps, Array], tuple[Outputs, Array]],
        state: Array,  # the policy's first
        choose: Callable[[Outputs, Array], Array],  # outputs and the action mask -> actions
        on_restart: Callable[[int], None] = lambda _: None,
        switch: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._envs, self._policy, self._choose = envs, policy, choose
        self._on_restart, self._switch = on_restart, switch
        self.state = state

    def step(self) -> list[Ending]:
        envs = self._envs
        self.seen = seen = envs.current
        self.acted = envs.playing
        self.outputs, self.next_state = self._policy(seen, self.state)
        action = self._choose(self.outputs, seen.action_mask)
        self._switch("env")
        endings = envs.step(action, self._start_over)
        self._switch("acting")
        self.state = self.next_state
        if endings and len(envs.current.episode_start) < len(action):
            self.state = np.delete(self.state, [ending.row for ending in endings], axis=0)
        return endings

    def _start_over(self, rows: slice, first_steps: Timesteps) -> Array:
        for row in range(rows.start, rows.stop):
            self._on_restart(row)
        first_steps = first_steps._replace(previous_action=self.seen.previous_action[rows])
        self.seen = self.seen.map(np.copy)
        for batch, first in zip(self.seen.arrays(), first_steps.arrays(), strict=True):
            batch[rows] = first
        self.outputs, self.next_state = self._policy(self.seen, self.state)
        return self._choose(self.outputs, self.seen.action_mask)[rows]


class Episodes:
    """Plays one episode per seed, as many at once as `envs` hold. It can pause and go on.

    `watch` is called after each reset and each step. The global random generators are seeded at
    each reset, so another policy can play the same episodes. If the env draws from them, that is
    exact only with `one_at_a_time`.
    """

    def __init__(
        self,
        policy: ActingPolicy,
        envs: BatchedEnv,
        seeds: Sequence[int],
        *,
        one_at_a_time: bool = False,
        watch: Callable[[], None] = lambda: None,
        keeper: EpisodeKeeper | None = None,
    ) -> None:
        self.finished: dict[int, Episode] = {}  # by the seed's position
        self.keeper = keeper
        self._policy, self._envs, self._seeds, self._watch = policy, envs, seeds, watch
        self._at_once = envs.copies if one_at_a_time else envs.size
        self._first = self._started = 0  # the range of positions that is being played
        self._generators: seeding.GeneratorStates | None = None

    @property
    def done(self) -> bool:
        return len(self.finished) == len(self._seeds)

    def in_order(self) -> list[Episode]:
        """Stops at the first unfinished episode, as the later ones would favour short episodes."""
        ended = itertools.takewhile(self.finished.__contains__, range(len(self._seeds)))
        return [self.finished[position] for position in ended]

    def play(self) -> Episodes:
        """Plays until all episodes have ended, or the meter allows no more steps."""
        with seeding.global_generators_restored():
            if self._generators is not None:
                seeding.set_generator_states(self._generators)
            self._play()
            self._generators = seeding.generator_states()
        return self

    def _play(self) -> None:
        envs = self._envs
        while not self.done:
            between = len(self.finished) == self._started
            if envs.meter.left < (1 if between else envs.step_cost):
                return
            if between:
                seeds = self._seeds[self._started : self._started + self._at_once]
                self._first, self._started = self._started, self._started + len(seeds)
                seeding.seed_global_generators(seeds[0])
                envs.reset(seeds, once=True)
                state = self._policy.initial_state(len(envs.current.episode_start))
                self._stepper = Stepper(envs, self._policy, state, self._policy.best_action)
                if self.keeper is not None:
                    self.keeper.on_reset()
            else:
                endings = self._stepper.step()
                if self.keeper is not None:
                    self.keeper.on_step(self._stepper.seen, self._stepper.acted, endings)
                for ending in endings:
                    if ending.episode is not None:
                        self.finished[self._first + ending.position] = ending.episode
            self._watch()


def returns_of(episodes: Sequence[Episode]) -> list[float]:
    return [episode.episode_return for episode in episodes]


def crashes_of(episodes: Sequence[Episode]) -> int:
    return sum(episode.crash is not None for episode in episodes)
