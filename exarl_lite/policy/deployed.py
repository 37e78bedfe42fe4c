"""A network as it is scored and deployed: it watches its readings, and trims its set points."""

from __future__ import annotations

import numpy as np

from exarl_lite.models.forecast import Forecast
from exarl_lite.models.known_range import KnownRange, fade
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.trim import DECAY, Trim
from exarl_lite.trajectory import Array, Timesteps

_DISTANCE = "_distance"  # an output, if the action or the state depends on it


class DeployedNetwork:
    """It reads the network's statistics once. With an `rng`, `best_action` samples.

    Its state is the network's, then the trim, and then the forecast's.
    """

    def __init__(self, network: NumpyNetwork, rng: np.random.Generator | None = None) -> None:
        self._network, self._rng, spec = network, rng, network.blueprint.spec
        self.known = KnownRange(spec, network.statistics)
        self._forecast = Forecast(spec, network.statistics, self.known)
        self._trim = Trim(spec, network.statistics, self.known)
        self._fades = bool(spec.env.control.residual)
        self._trims = slice(network.state_size, network.state_size + self._trim.size)
        self.state_size = self._trims.stop + self._forecast.size

    def overruled(self, state: Array, by: Array) -> Array:
        """The state after a step in which the applied action was off the policy's `by` so much."""
        if (np.abs(by) > self._trim.overruled).any():
            (state := state.copy())[:, self._trims] *= DECAY
        return state

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, self.state_size), np.float32)

    def __call__(
        self, steps: Timesteps, state: Array, with_value: bool = True
    ) -> tuple[Outputs, Array]:
        if self.state_size == self._network.state_size and not self._fades:
            return self._network(steps, state, with_value)
        parts, distance = steps.observation, self.known.distance(steps.observation)
        state, trims = state * (going := ~steps.episode_start[:, None]), self._trims
        memory, trim, forecast = state[:, : trims.start], state[:, trims], state[:, trims.stop :]
        if self._forecast.size:
            in_range = (distance <= 1).astype(np.float32)
            moved, forecast = self._forecast.step(forecast, parts, steps.previous_action, in_range)
            distance = np.maximum(distance, moved)
        if self._trim.size:
            trim = self._trim.updated(trim, parts[-1], steps.previous_action * going, distance)
            steps = steps._replace(observation=self._trim.shifted(parts, trim))
        outputs, memory = self._network(steps, memory, with_value)
        state = np.concatenate([memory, trim, forecast], axis=1, dtype=np.float32)
        return outputs | {_DISTANCE: distance}, state

    def unfamiliar(self, steps: Timesteps, outputs: Outputs) -> Array:
        """For each row of a call that had these `steps` and `outputs`."""
        distance = outputs.get(_DISTANCE)
        return (self.known.distance(steps.observation) if distance is None else distance) > 1

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return self.action(outputs, action_mask, self._rng)

    def action(self, outputs: Outputs, mask: Array, rng: np.random.Generator | None) -> Array:
        distribution = self._network.distribution
        action = (
            distribution.best(outputs, mask)
            if rng is None
            else distribution.draw(outputs, mask, rng)
        )
        return action.clip(-1, 1) * fade(outputs[_DISTANCE]) if self._fades else action
