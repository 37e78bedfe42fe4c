"""Writes the example log, by running the reactor under its P controller with a dither.

    python -m examples.logs.record examples/logs/reactor.csv

A real log comes from the plant's historian. This one is saved as a European spreadsheet would.
"""

import csv
import datetime
import itertools
import sys

import numpy as np

from examples.reactor import STEP, Reactor, p_controller


def dithered_steps(env, controller, dither, seed):
    """Yields (episode, observation, action, reward, terminated, info) for ever.

    `dither` is the standard deviation of the signal that is added to the controller's action, as a
    share of the action's range. The controller is a function, or a class with `reset` and `act`.
    """
    rng, low, high = np.random.default_rng(seed), env.action_space.low, env.action_space.high
    for episode in itertools.count(1):
        observation, _ = env.reset(seed=int(rng.integers(10**6, 10**9)))
        if loop := controller() if isinstance(controller, type) else None:
            loop.reset()
        reward, is_over = 0.0, False
        while not is_over:
            asked = loop.act(observation, reward) if loop else controller(observation)
            action = np.clip(asked + dither * (high - low) * rng.normal(size=low.shape), low, high)
            following, reward, terminated, truncated, info = env.step(action)
            yield episode, observation, action, reward, terminated, info
            observation, is_over = following, terminated or truncated


def main(path, dither=0.05):
    steps = itertools.islice(dithered_steps(Reactor(), p_controller, float(dither), seed=0), 3000)
    start = datetime.datetime(2026, 3, 16, 6)
    with open(path, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        writer = csv.writer(file, delimiter=";", lineterminator="\n")
        writer.writerow(["Reactor R-101, step test"])
        writer.writerow(["Timestamp", "Batch", "TI101", "AI102", "TC103"])
        writer.writerow(["", "", "K", "mol/L", "K"])
        for row, (batch, readings, action, *_) in enumerate(steps):
            time = start + datetime.timedelta(minutes=STEP * row + 11 * (batch - 1))
            values = f"{readings[0]:.2f}", f"{readings[1]:.4f}", f"{action[0]:.2f}"
            stamp = time.strftime("%d.%m.%Y %H:%M:%S,%f")[:-5]
            writer.writerow([stamp, batch, *(x.replace(".", ",") for x in values)])


if __name__ == "__main__":
    main(*sys.argv[1:])
