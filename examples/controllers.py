"""Two controllers for CartPole-v1, to give as `baseline` or to `evaluate --controller`."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace


def lean(observation: Sequence[float]) -> int:
    """A function of the observation: push the cart to the side that the pole leans to."""
    return int(observation[2] > 0)


class PD:
    """A class with a state of its own. It finds the pole's speed from its angle alone."""

    def reset(self) -> None:
        self._last_angle: float | None = None

    def act(self, observation: Sequence[float], reward: float) -> int:
        angle = observation[2]
        change = 0.0 if self._last_angle is None else angle - self._last_angle
        self._last_angle = angle
        return int(angle + 10 * change > 0)


def land(observation):
    """For LunarLander-v3: the heuristic that comes with Gymnasium. It scores about 235."""
    from gymnasium.envs.box2d.lunar_lander import heuristic  # which needs Box2D

    return heuristic(SimpleNamespace(unwrapped=SimpleNamespace(continuous=False)), observation)
