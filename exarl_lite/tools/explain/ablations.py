"""What `explain` compares a policy with: itself with a short memory, and random play."""

from __future__ import annotations

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.models.numpy.distributions import at_random
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.trajectory import Array, Timesteps


class TruncatedHistory:
    """At each step it acts as if the episode had begun `k` steps before.

    It runs k + 1 copies of the network. At each step, the copy with the longest history acts, and
    is then reset. The state is (envs, copies, state size + 1). Its last entry counts the steps.
    """

    def __init__(self, network: NumpyNetwork, k: int) -> None:
        self._network, self._copies = network, k + 1
        self.best_action = network.best_action

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, self._copies, self._network.state_size + 1), np.float32)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        envs, copies, size = state.shape
        time = np.where(steps.episode_start, 0, state[:, 0, -1]).astype(int)
        starts = (np.arange(copies) == time[:, None] % copies) | steps.episode_start[:, None]
        rows = steps.map(lambda x: x.repeat(copies, axis=0))._replace(episode_start=starts.ravel())
        outputs, memory = self._network(rows, state[:, :, :-1].reshape(envs * copies, size - 1))
        state = np.empty_like(state)
        state[:, :, :-1] = memory.reshape(envs, copies, size - 1)
        state[:, :, -1] = time[:, None] + 1
        oldest = np.arange(envs) * copies + (time + 1) % copies
        return {name: output[oldest] for name, output in outputs.items()}, state


class RandomPolicy:
    """Takes a uniformly random legal action."""

    def __init__(self, actions: Actions, rng: np.random.Generator) -> None:
        self._actions, self._rng = actions, rng

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, 0), np.float32)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        return {}, state

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return at_random(self._actions, action_mask, self._rng)
