"""A stirred-tank reactor that is held at its unstable steady state by a slow cooling loop.

    python -m driver --config examples/reactor.json

The reaction gives off heat, and heat speeds the reaction. Left alone, it runs away or goes out.
The controller sets the coolant's temperature, which takes effect after a delay. It reads a noisy
thermometer and a noisy concentration sensor. The temperature of the feed drifts, and is not
measured. The constants are those of Henson and Seborg, Nonlinear Process Control (1997).
"""

import math
from collections import deque

import gymnasium
import numpy as np

SETPOINT, CONCENTRATION, COOLANT = 350.0, 0.5, 300.0  # the steady state: K, mol/L, K
RATE, ACTIVATION = 7.2e10, 8750.0  # 1/min, K
HEATING, COOLING = 209.2, 2.092  # K per mol/L that reacts; 1/min
STEP, SUBSTEPS, DELAY, STEPS = 0.04, 4, 3, 100  # STEP is in minutes, and the others are counts
FEED_DRIFT, FEED_MEMORY = 3.0, 0.95  # standard deviation in K; correlation between steps
SENSOR_NOISE = 0.2, 0.01  # K, mol/L
TRIP, TRIP_COST = 10.0, 100.0  # an error above TRIP kelvin shuts the reactor down, at this cost


class Reactor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))  # K, mol/L
    action_space = gymnasium.spaces.Box(COOLANT - 20, COOLANT + 20, (1,))  # K
    metadata = {"observation_names": ("temperature", "concentration"), "action_names": ("coolant",)}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = SETPOINT + self.np_random.uniform(-2, 2)
        self.concentration, self.drift, self.steps = CONCENTRATION, 0.0, 0
        self.in_pipe = deque([COOLANT] * DELAY)
        return self._readings(), {}

    def step(self, action):
        self.in_pipe.append(float(action[0]))
        coolant = self.in_pipe.popleft()
        shock = FEED_DRIFT * math.sqrt(1 - FEED_MEMORY**2) * self.np_random.normal()
        self.drift = FEED_MEMORY * self.drift + shock
        for _ in range(SUBSTEPS):  # the tank is flushed once a minute
            reaction = RATE * math.exp(-ACTIVATION / self.temperature) * self.concentration
            heat = SETPOINT + self.drift - self.temperature + HEATING * reaction
            self.temperature += STEP / SUBSTEPS * (heat + COOLING * (coolant - self.temperature))
            self.concentration += STEP / SUBSTEPS * (1 - self.concentration - reaction)
        self.steps += 1
        error, effort = self.temperature - SETPOINT, float(action[0]) - COOLANT
        tripped = abs(error) > TRIP
        cost = TRIP_COST if tripped else (error / TRIP) ** 2 + 0.01 * (effort / 20) ** 2
        info = {"error_kelvin": abs(error), "coolant_kelvin": coolant, "tripped": tripped}
        return self._readings(), -cost, tripped, self.steps == STEPS, info

    def _readings(self):
        state = self.temperature, self.concentration
        return self.np_random.normal(state, SENSOR_NOISE).astype(np.float32)


class PI:
    """A PI loop on the temperature, plus a proportional term on the concentration.

    The gains are the best that `python -m examples.search_gains` finds.
    """

    def __init__(self, gain=3.44, integral_gain=0.156, concentration_gain=84.1):
        self.gains = gain, integral_gain, concentration_gain

    def reset(self):
        self.integral = 0.0

    def act(self, observation, reward):
        error, excess = observation - (SETPOINT, CONCENTRATION)
        self.integral += STEP * error
        return [COOLANT - np.dot(self.gains, (error, self.integral, excess))]


def p_controller(observation, gain=3.0):
    """A P loop on the temperature alone. Use this simple controller as a `teacher`."""
    return [COOLANT - gain * (observation[0] - SETPOINT)]
