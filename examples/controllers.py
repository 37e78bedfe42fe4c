"""Controllers that you can name as a `baseline`, as a `teacher`, or in `evaluate --controller`."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace


def lean(observation: Sequence[float]) -> int:
    """For CartPole-v1. It pushes the cart towards the side that the pole leans to."""
    return int(observation[2] > 0)


class PD:
    """For CartPole-v1. It remembers the pole's last angle, to estimate how fast the pole turns."""

    def reset(self) -> None:
        self._last_angle: float | None = None

    def act(self, observation: Sequence[float], reward: float) -> int:
        angle = observation[2]
        change = 0.0 if self._last_angle is None else angle - self._last_angle
        self._last_angle = angle
        return int(angle + 10 * change > 0)


def land(observation):
    """For LunarLander-v3. This is the controller that comes with Gymnasium. It scores about 235."""
    from gymnasium.envs.box2d.lunar_lander import heuristic  # this import needs Box2D

    return heuristic(SimpleNamespace(unwrapped=SimpleNamespace(continuous=False)), observation)
