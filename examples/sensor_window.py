"""An env whose observation is a window: the last 10 readings of 4 noisy sensors.

A tank's level drifts up or down, and now and then the drift turns. One reading is too noisy to
tell which way; ten are enough. Each step the agent drains, waits or fills. It earns 1 for working
against the drift, loses 1 for working with it, and pays 0.2 whenever it switches.

    python -m driver --config examples/sensor_window.json
"""

from typing import Any

import gymnasium
import numpy as np

WINDOW = 10
GAINS = np.array([1.0, -20.0, 0.05, 0.0])  # the sensors have their own units; one is broken
NOISE = np.array([2.0, 40.0, 0.1, 1.0])
TURN_CHANCE, SWITCH_COST, STEPS = 0.03, 0.2, 100


class SensorWindow(gymnasium.Env[np.ndarray, int]):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (WINDOW, len(GAINS)), np.float32)
    action_space = gymnasium.spaces.Discrete(3, start=-1)  # drain, wait, fill

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.drift, self.last_action, self.steps = self.np_random.choice([-1, 1]), 0, 0
        self.window = np.array([self.read() for _ in range(WINDOW)], np.float32)
        return self.window, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = -action * self.drift - SWITCH_COST * (action != self.last_action)
        self.last_action, self.steps = action, self.steps + 1
        if self.np_random.random() < TURN_CHANCE:
            self.drift = -self.drift
        self.window = np.vstack([self.window[1:], self.read()], dtype=np.float32)
        return self.window, float(reward), False, self.steps == STEPS, {}

    def read(self) -> np.ndarray:
        return GAINS * self.drift + NOISE * self.np_random.standard_normal(len(GAINS))
