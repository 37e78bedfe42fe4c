"""The Kuramoto-Sivashinsky equation, controlled with four actuators and eight noisy sensors.

    python -m driver --config examples/kuramoto_sivashinsky.json

u_t + u u_x + u_xx + u_xxxx = f models a flame front or a falling film. On a ring of length 22 it is
chaotic. Each actuator adds a Gaussian bump to f. The cost is the mean of u squared, plus a small
cost for the actuators' effort. The solver is spectral, with second-order exponential time steps.
"""

import gymnasium
import numpy as np

LENGTH, POINTS = 22.0, 32
ACTUATORS, SENSORS, WIDTH, STRONGEST = 4, 8, 1.0, 0.5
TIME_STEP, SUBSTEPS, SPIN_UP, STEPS = 0.25, 4, 160, 100
SENSOR_NOISE = 0.1

_X = np.arange(POINTS) * LENGTH / POINTS
_K = 2 * np.pi * np.fft.rfftfreq(POINTS, LENGTH / POINTS)
_GAPS = (_X - np.arange(ACTUATORS)[:, None] * LENGTH / ACTUATORS + LENGTH / 2) % LENGTH - LENGTH / 2
_BUMPS = np.fft.rfft(np.exp(-0.5 * (_GAPS / WIDTH) ** 2))
_BUMPS[:, 0] = 0  # the actuators do not change the mean of u
# The -1 avoids a division by zero. It belongs to the mean of u, which is always 0.
_Z = np.where(_K > 0, TIME_STEP * (_K**2 - _K**4), -1.0)
_DECAY, _FIRST, _SECOND = np.exp(_Z), np.expm1(_Z) / _Z, (np.expm1(_Z) - _Z) / _Z**2


class KuramotoSivashinsky(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (SENSORS,))
    action_space = gymnasium.spaces.Box(-STRONGEST, STRONGEST, (ACTUATORS,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        u = self.np_random.normal(0, 0.5, POINTS)
        self.modes, self.steps = np.fft.rfft(u - u.mean()), 0
        return self._readings(self._advance(SPIN_UP, 0.0)), {}

    def step(self, action):
        u = self._advance(SUBSTEPS, action @ _BUMPS)
        self.steps += 1
        energy, effort = np.mean(u**2), np.mean(np.square(action))
        info = {"energy": energy, "effort": effort, "peak": np.abs(u).max()}
        return self._readings(u), -(energy + 0.1 * effort), False, self.steps == STEPS, info

    def _advance(self, substeps, forcing):
        def change(modes):
            return TIME_STEP * (forcing - 0.5j * _K * np.fft.rfft(np.fft.irfft(modes) ** 2))

        for _ in range(substeps):
            first = change(self.modes)
            guess = _DECAY * self.modes + _FIRST * first
            self.modes = guess + _SECOND * (change(guess) - first)
        return np.fft.irfft(self.modes)

    def _readings(self, u):
        return self.np_random.normal(u[:: POINTS // SENSORS], SENSOR_NOISE).astype(np.float32)


class PI:
    """Each actuator has a PI loop on its own sensor, and a P term on the two sensors beside it.

    The gains are the best that `python -m examples.search_gains` finds.
    """

    def __init__(self, gain=1.26, integral_gain=0.00234, neighbour_gain=-0.375):
        self.gains = gain, integral_gain, neighbour_gain

    def reset(self):
        self.integral = np.zeros(ACTUATORS)

    def act(self, observation, reward):
        own, between = observation[::2], observation[1::2]
        self.integral += TIME_STEP * SUBSTEPS * own
        return -np.dot(self.gains, (own, self.integral, between + np.roll(between, 1)))


def p_controller(observation, gain=0.5):
    """Each actuator has a P loop on its own sensor. Use this simple controller as a `teacher`."""
    return -gain * observation[::2]
