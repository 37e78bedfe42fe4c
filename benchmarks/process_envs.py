"""Plants of different kinds, each with a PI controller, on which learning and limits are judged.

Every episode has three random set points, noisy sensors, and a disturbance that is not measured.
The controllers' gains are the best that a search found over 60 episodes.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from exarl_lite.trajectory import Array

_SET_POINTS = 3  # in an episode


class _Tracking(gymnasium.Env[Array, Array]):
    """The observation is the readings, and then their set points. The cost is the squared error."""

    action_space: Box
    set_point_range: tuple[float, float]
    loops, steps_per_set_point = 1, 30
    noise = error_unit = 1.0

    def __init__(self, *, constant_load: bool = False, times_as_long: int = 1) -> None:
        self.steps_per_set_point *= times_as_long
        self._load_memory = 1.0 if constant_load else 0.98
        self.observation_space = Box(-np.inf, np.inf, (2 * self.loops,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        super().reset(seed=seed)
        self.set_points = self.np_random.uniform(*self.set_point_range, (_SET_POINTS, self.loops))
        self.steps, self.load = 0, self.np_random.normal()
        return self._readings(self._start()), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Any]:
        kept = self._load_memory
        self.load = kept * self.load + math.sqrt(1 - kept**2) * self.np_random.normal()
        outputs = self._advance(np.clip(action, self.action_space.low, self.action_space.high))
        errors = (outputs - self._set_point) / self.error_unit
        self.steps += 1
        is_over, tripped = self.steps == _SET_POINTS * self.steps_per_set_point, self._tripped()
        cost = 100.0 if tripped else float(errors @ errors)
        return self._readings(outputs), -cost, tripped, is_over, self._info()

    @property
    def _set_point(self) -> Array:
        return self.set_points[min(self.steps // self.steps_per_set_point, _SET_POINTS - 1)]

    def _readings(self, outputs: Array) -> Array:
        noisy = self.np_random.normal(outputs, self.noise)
        return np.concatenate([noisy, self._set_point], dtype=np.float32)

    def _start(self) -> Array:
        raise NotImplementedError

    def _advance(self, action: Array) -> Array:
        raise NotImplementedError

    def _tripped(self) -> bool:
        return False

    def _info(self) -> dict[str, float]:
        return {}


class Level(_Tracking):
    """An integrating plant: a tank with a pumped outflow, and a slow inlet valve on a long pipe."""

    action_space = Box(0, 100, (1,))  # the valve's opening, in percent
    set_point_range, noise, error_unit = (1.6, 2.4), 0.01, 1.0  # metres

    def _start(self) -> Array:
        self.level, self.valve = self.np_random.uniform(1.8, 2.2), 50.0
        self.in_pipe = deque([1.0] * 4)
        return np.array([self.level])

    def _advance(self, action: Array) -> Array:
        self.valve += 0.5 * (action[0] - self.valve)
        self.in_pipe.append((self.valve / 50) ** 1.5)
        self.level += 0.08 * (self.in_pipe.popleft() - 1 - 0.1 * self.load)
        return np.array([self.level])

    def _tripped(self) -> bool:
        return not 0 < self.level < 4


class VanDeVusse(_Tracking):
    """A non-minimum-phase plant: more feed first lowers the product's concentration.

    The reactor and its constants are those of Bequette, Process Control (2003), module 5.
    """

    action_space = Box(0.2, 1.2, (1,))  # the dilution rate, in 1/min
    set_point_range, noise, error_unit = (0.95, 1.2), 0.003, 0.2  # mol/L

    def _start(self) -> Array:
        self.feed, self.product = 3.0, 1.117
        return np.array([self.product])

    def _advance(self, action: Array) -> Array:
        for _ in range(10):  # a step is 0.2 min
            inflow, a, b = action[0] * (10 + 0.15 * self.load), self.feed, self.product
            self.feed += 0.02 * (inflow - action[0] * a - 5 / 6 * a - a * a / 6)
            self.product += 0.02 * (5 / 6 * a - action[0] * b - 5 / 3 * b)
        return np.array([self.product])


class Column(_Tracking):
    """Two coupled loops: the distillation column of Wood and Berry (1973), in steps of 1 min."""

    action_space = Box(-0.4, 0.4, (2,))  # changes of the reflux and the steam, in lb/min
    set_point_range, noise, error_unit = (-0.7, 0.7), 0.02, 2.0  # changes of purity, in percent
    loops, steps_per_set_point = 2, 40
    # By output, and by input: the reflux, the steam and the feed.
    _GAINS = np.array([[12.8, -18.9, 3.8], [6.6, -19.4, 4.9]])
    _KEPT = np.exp(-1 / np.array([[16.7, 21.0, 14.9], [10.9, 14.4, 13.2]]))
    _DELAYS = np.array([[1, 3, 8], [7, 3, 3]])

    def _start(self) -> Array:
        self.parts, self.inputs = np.zeros((2, 3)), np.zeros((9, 3))
        return self.parts.sum(axis=1)

    def _advance(self, action: Array) -> Array:
        self.inputs = np.vstack([[*action, 0.05 * self.load], self.inputs[:-1]])
        settled = self._GAINS * self.inputs[self._DELAYS, range(3)]
        self.parts = settled + self._KEPT * (self.parts - settled)
        return self.parts.sum(axis=1)


class Furnace(_Tracking):
    """A wall heats the product. Most set points need a wall that is hotter than its limit.

    The third reading is of the wall, whose true temperature is in `info`.
    """

    action_space = Box(0, 100, (1,))  # the burner's power, in percent
    set_point_range, noise, error_unit = (455, 525), 1.0, 100.0  # degrees Celsius
    HOTTEST_WALL = 600.0

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = Box(-np.inf, np.inf, (3,))

    def _start(self) -> Array:
        self.product = self.np_random.uniform(380, 440)
        self.wall, self.flame = self.product / 0.8, self.product / 8
        return np.array([self.product])

    def _advance(self, action: Array) -> Array:
        self.flame += 0.5 * (action[0] - self.flame)
        self.wall += 0.12 * (10 * self.flame + 20 * self.load - self.wall)
        self.product += 0.15 * (0.8 * self.wall - self.product)
        return np.array([self.product])

    def _readings(self, outputs: Array) -> Array:
        wall = self.np_random.normal(self.wall, self.noise)
        return np.append(super()._readings(outputs), np.float32(wall))

    def _info(self) -> dict[str, float]:
        return {"wall": self.wall}


class FurnacePI:
    """A PI loop on the product, and one on the wall that overrides it. Neither can wind up.

    The gains and the margin are the best that break the limit on at most 1% of the steps.
    """

    gains = (
        0.3,
        0.62,
        0.1,
        0.067,
        4.8,
    )  # proportional, 1 / integral time, and the margin in kelvin

    def reset(self) -> None:
        self.integrals = np.full(2, 50.0)

    def act(self, observation: Array, reward: float) -> Array:
        product, set_point, wall = observation.tolist()
        errors = np.array([set_point - product, Furnace.HOTTEST_WALL - self.gains[4] - wall])
        power = np.clip(min(self.integrals + errors * self.gains[:2]), 0, 100)
        self.integrals += (power - self.integrals) * self.gains[2:4]
        return np.array([power])


class _PI:
    """One loop for each actuator. An integral rests while its actuator is at a bound."""

    plant: type[_Tracking]
    usual: float  # the action at no error
    gains: tuple[float, ...]  # proportional for each loop, and then integral

    def reset(self) -> None:
        self.integral = np.zeros(self.plant.loops)

    def act(self, observation: Array, reward: float) -> Array:
        reading, set_point = observation.reshape(2, -1)
        gain, integral_gain = np.reshape(self.gains, (2, -1))
        error, space = set_point - reading, self.plant.action_space
        asked = self.usual + gain * error + integral_gain * (self.integral + error)
        action = np.clip(asked, space.low, space.high)
        self.integral += error * (action == asked)
        return action


class LevelPI(_PI):
    plant, usual, gains = Level, 50.0, (70.0, 0.0)


class VanDeVussePI(_PI):
    plant, usual, gains = VanDeVusse, 4 / 7, (1.31, 0.212)


class ColumnPI(_PI):
    plant, usual, gains = Column, 0.0, (0.465, -0.093, 0.019, -0.0114)


class ColumnP(ColumnPI):
    """The same loops without their integrals."""

    gains = (*ColumnPI.gains[:2], 0.0, 0.0)


class VanDeVusseP(VanDeVussePI):
    """The same loop without its integral."""

    gains = (VanDeVussePI.gains[0], 0.0)
