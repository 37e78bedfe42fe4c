"""A network as it is scored and deployed: with trimmed set points, and a residual that fades."""

from __future__ import annotations

import numpy as np

from exarl_lite.models.known_range import KnownRange, fade
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.trim import Trim
from exarl_lite.trajectory import Array, Timesteps

_FADE = "_fade"  # an output


class DeployedNetwork:
    """It reads the network's statistics once. Its state is the network's, and then the trim.

    With an `rng`, `best_action` samples.
    """

    def __init__(self, network: NumpyNetwork, rng: np.random.Generator | None = None) -> None:
        self._network, self._rng, spec = network, rng, network.blueprint.spec
        self.known = KnownRange(spec, network.statistics)
        self._trim, self._fades = Trim(spec, self.known), bool(spec.env.control.residual)
        self.state_size = network.state_size + self._trim.size

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, self.state_size), np.float32)

    def __call__(
        self, steps: Timesteps, state: Array, with_value: bool = True
    ) -> tuple[Outputs, Array]:
        if not self._trim.size:
            outputs, state = self._network(steps, state, with_value)
        else:
            memory, trim = np.split(state, [self._network.state_size], axis=1)
            going = ~steps.episode_start[:, None]
            trim = self._trim.updated(
                trim * going, steps.observation[-1], steps.previous_action * going
            )
            seen = steps._replace(observation=self._trim.shifted(steps.observation, trim))
            outputs, memory = self._network(seen, memory, with_value)
            state = np.concatenate([memory, trim], axis=1, dtype=np.float32)
        if self._fades:
            outputs[_FADE] = fade(self.known.distance(steps.observation))
        return outputs, state

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return self.action(outputs, action_mask, self._rng)

    def action(self, outputs: Outputs, mask: Array, rng: np.random.Generator | None) -> Array:
        distribution = self._network.distribution
        action = (
            distribution.best(outputs, mask)
            if rng is None
            else distribution.draw(outputs, mask, rng)
        )
        return action.clip(-1, 1) * outputs[_FADE] if self._fades else action
