"""What it takes to learn "never repeat a shot" in POPGym's Battleship. Prints a table.

R2D2's Memory model is trained on labels or on the rewards, with and without its slots. The figures
are those of the last weights, on new episodes.
"""

from __future__ import annotations

import dataclasses
import sys
import tempfile
from typing import Any
from unittest import mock

import gymnasium

import exarl_lite
from benchmarks.reporting import machine, table
from exarl_lite.agents.dqn.algorithms import R2D2
from exarl_lite.models import factory

ENV, STEPS, EPISODES = "popgym:popgym-BattleshipEasy-v0", 60_000, 50
SIDE = 8


def _errors(networks: Any, batch: Any) -> Any:
    """Of each cell's Q-value, from a label of -1 if it was shot at in this episode, and else 0."""
    from keras import ops

    starts, shot = batch.inputs["episode_start"], batch.inputs["previous_action"]
    cell = ops.one_hot(ops.where(starts, -1, shot[:, :, 0] * SIDE + shot[:, :, 1]), SIDE * SIDE)
    episode = ops.cumsum(ops.cast(starts, "float32"), axis=1)
    seen = ops.tril(ops.cast(episode[:, :, None] == episode[:, None], "float32"))
    return ops.square(networks["q"].now()["q_values"] + ops.minimum(ops.matmul(seen, cell), 1))


def _of_every_cell(_: Any, networks: Any, batch: Any) -> Any:
    from keras import ops

    return ops.mean(_errors(networks, batch), axis=-1)


def _of_the_cell_taken(_: Any, networks: Any, batch: Any) -> Any:
    return batch.value_of(_errors(networks, batch), batch.action)


every_cell = dataclasses.replace(R2D2, losses={"q": _of_every_cell})
cell_taken = dataclasses.replace(R2D2, losses={"q": _of_the_cell_taken})
RUNS = {  # by title: the agent, and whether it has slots
    "labels for every cell": (f"{__file__}:every_cell", False),
    "a label for the cell that was shot at": (f"{__file__}:cell_taken", False),
    "the rewards": ("R2D2", False),
    "the rewards, with slots": ("R2D2", True),
}


def figures(agent: str, has_slots: bool, seed: int) -> tuple[str, str]:
    fewest = mock.patch.object(factory, "_FEWEST_FOR_SLOTS", 0 if has_slots else sys.maxsize)
    given = {"model_type": "Memory", "gamma": 0, "eval_episodes": 0, "quiet": True, "seed": seed}
    with tempfile.TemporaryDirectory() as folder, fewest:
        run = exarl_lite.train(agent=agent, env=ENV, total_steps=STEPS, output_dir=folder, **given)
        policy = exarl_lite.Policy.load(run.run_dir)
    env, total, clean = gymnasium.make(ENV), 0.0, 0
    for episode in range(EPISODES):
        (observation, _), reward, ended = env.reset(seed=episode), 0.0, [False]
        policy.reset()
        shots = []
        while not any(ended):
            action = policy.act(observation, reward)
            observation, reward, *ended, _ = env.step(action)
            shots.append(tuple(action))
            total += reward
            clean += len(set(shots)) == len(shots)
    return f"{clean / EPISODES:.0f}", f"{total / EPISODES:.2f}"


if __name__ == "__main__":
    lines = [(title, *figures(*run, seed=0)) for title, run in RUNS.items()]
    print(
        table(("trained on", "shots before the first repeat", "return"), lines),
        machine(),
        sep="\n\n",
    )
