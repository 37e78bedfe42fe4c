"""RLtools's SAC on Gymnasium's Pendulum-v1, until -200. Usage: ... rltools_work SEED

It compiles C++ at its first use, and keeps the result. Prints its steps.
"""

from __future__ import annotations

import sys
from typing import Any

import gymnasium
import rltools

STEPS, INTERVAL = 20_000, 1000


def make() -> gymnasium.Env:
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)


def score(state: Any, env: gymnasium.Env) -> float:
    total = 0.0
    for _ in range(10):
        observation, _ = env.reset()
        for _ in range(200):
            observation, reward, *_ = env.step(state.action(observation))
            total += reward / 10
    return total


def main(seed: int) -> None:
    def seeded() -> gymnasium.Env:
        (env := make()).reset(seed=seed)
        return env

    rates = {"GAMMA": 0.98, "ACTOR_POLYAK": 0.85, "CRITIC_POLYAK": 0.85, "OPTIMIZER_ALPHA": 1e-2}
    rates |= {f"{x}_INTERVAL": 4 for x in ("CRITIC_TRAINING", "ACTOR_TRAINING")}
    rates |= {"CRITIC_TARGET_UPDATE_INTERVAL": 4}
    state = rltools.SAC(seeded, enable_evaluation=False, STEP_LIMIT=STEPS, **rates).State(seed)
    (other := make()).reset(seed=seed + 1000)
    for steps in range(1, STEPS + 1):
        state.step()
        if steps % INTERVAL == 0 and all(score(state, other) >= -200 for _ in range(2)):
            break
    print(steps)


if __name__ == "__main__":
    main(int(sys.argv[1]))
