"""Runs one episode of the env in sensor_window.py, with a copy of a run's policy/ folder.

python examples/use_policy.py deployed_policy
"""

import sys

from sensor_window import SensorWindow

import exarl_lite

policy = exarl_lite.Policy.load(sys.argv[1])
env = SensorWindow()

observation, _ = env.reset(seed=0)
policy.reset()
reward, total, done = 0.0, 0.0, False
while not done:
    action = policy.act(observation, reward)
    observation, reward, terminated, truncated, _ = env.step(action)
    total, done = total + reward, terminated or truncated
print(f"return {total:.1f}")
