"""Greedy episodes, which count towards nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from exarl_lite.envs.guard import GuardedEnv, as_timesteps
from exarl_lite.models.numpy import distributions
from exarl_lite.models.numpy.network import Outputs
from exarl_lite.trajectory import Array, Timesteps


class Player(Protocol):
    """A network, or something that stands in for one."""

    def initial_state(self, batch: int) -> Array: ...

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]: ...


def play_greedily(
    network: Player,
    envs: Sequence[GuardedEnv],
    seeds: Sequence[int],
    watch: Callable[[GuardedEnv], None] = lambda _: None,
) -> list[float]:
    """The return of one episode per seed, `len(envs)` at a time.

    Every episode is played to its end: taking the first to finish would favour short ones.
    `watch` is shown each env after its reset and after each step.
    """
    returns = []
    actions = envs[0].actions
    for first in range(0, len(seeds), len(envs)):
        wave = playing = envs[: len(seeds) - first]
        outcomes = [env.reset(seed) for env, seed in zip(wave, seeds[first:], strict=False)]
        state = network.initial_state(len(wave))
        action = np.zeros((len(wave), actions.dimensions), actions.dtype)
        while True:
            for env in playing:
                watch(env)
            going = [i for i, o in enumerate(outcomes) if not (o.terminated or o.truncated)]
            if not going:
                break
            if len(going) < len(playing):
                playing, outcomes = [playing[i] for i in going], [outcomes[i] for i in going]
                state, action = state[going], action[going]
            steps = as_timesteps(outcomes, action)
            outputs, state = network(steps, state)
            action = distributions.greedy(actions, outputs, steps.action_mask)
            outcomes = [env.step(a) for env, a in zip(playing, actions.to_env(action), strict=True)]
        returns += [env.episode_return for env in wave]
    return returns
