"""Tunes the PI controllers of the examples, so that comparing a policy with them is fair.

    python -m examples.search_gains

All gains are scored on the same episodes. A Nelder-Mead search starts at the best point of a grid.
"""

import itertools

import numpy as np
from scipy import optimize

from examples import kuramoto_sivashinsky, reactor

EPISODES = 40
SEARCHES = (  # the env, its controller, and the grid of each gain
    (reactor.Reactor, reactor.PI, ((2, 3, 4, 5), (-1, 0.5, 2), (10, 40, 80))),
    (
        kuramoto_sivashinsky.KuramotoSivashinsky,
        kuramoto_sivashinsky.PI,
        ((0.1, 0.3, 1, 3), (-0.01, 0.02), (-0.3, 0.1, 0.3, 1)),
    ),
)


def cost(gains, env, kind):
    controller, total = kind(*gains), 0.0
    for seed in range(EPISODES):
        observation, _ = env.reset(seed=seed)
        controller.reset()
        reward, done = 0.0, False
        while not done:
            action = controller.act(observation, reward)
            action = np.clip(action, env.action_space.low, env.action_space.high)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total - reward, terminated or truncated
    return total / EPISODES


def best_gains(env, kind, grid):
    start = np.array(min(itertools.product(*grid), key=lambda gains: cost(gains, env, kind)))
    simplex = [start, *(start + np.diag([np.ptp(values) / 4 for values in grid]))]
    options = {"initial_simplex": simplex, "maxfev": 100}
    found = optimize.minimize(cost, start, (env, kind), "Nelder-Mead", options=options)
    return found.x, -found.fun


if __name__ == "__main__":
    for make, kind, grid in SEARCHES:
        gains, score = best_gains(make(), kind, grid)
        print(f"{make.__name__}: gains {', '.join(f'{x:.3g}' for x in gains)}; return {score:.4g}")
