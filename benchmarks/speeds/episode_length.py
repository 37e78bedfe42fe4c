"""Time and memory for each step of data, when whole episodes have 100 steps and 1,000."""

from __future__ import annotations

import json
import subprocess
import sys
import time

from benchmarks.reporting import ROOT, pin_to_one_core, publish, table, verdict

MODELS, LENGTHS = ("LSTM", "LRU", "Memory"), (100, 1000)
STEPS_IN_AN_UPDATE, BLOCKS = 4000, 5


def measure(model: str, length: int) -> dict[str, float]:
    """Both lengths have as many steps in replay, and in an update."""
    from benchmarks.speeds.parts import learner_and_rollouts, replay_of
    from exarl_lite.agents.settings import STEPS_PER_SEQUENCE
    from exarl_lite.run.output.summary_file import peak_memory_mb

    batch_size = STEPS_IN_AN_UPDATE // STEPS_PER_SEQUENCE
    learner, rollouts = learner_and_rollouts(
        150,
        agent="R2D2",
        model_type=model,
        env="benchmarks.memory_envs:TMaze",
        env_kwargs={"length": length - 1},
        trajectory_length="auto",
        batch_size=batch_size,
        updates_per_step=0.05,
        min_replay_size=100_000,
    )
    for rollout in rollouts:
        learner.add(0, rollout)
    learner.learn()  # which only takes them in
    before, block = peak_memory_mb(), round(learner.settings.update_block / 0.05)
    replay_of(learner).earn(block)
    learner.learn()  # which compiles
    updates, started = learner.updates, time.process_time()
    replay_of(learner).earn(BLOCKS * block)
    learner.learn()
    seconds = (time.process_time() - started) / (learner.updates - updates)
    assert learner.chosen()["trajectory_length"] == length
    return {"time": 1e6 * seconds / STEPS_IN_AN_UPDATE, "memory": peak_memory_mb() - before}


def main() -> None:
    pin_to_one_core()
    rows = []
    for model in MODELS:
        commands = ([sys.executable, "-m", __spec__.name, model, str(x)] for x in LENGTHS)
        short, long = (json.loads(subprocess.check_output(x, cwd=ROOT)) for x in commands)
        cells = (f"{long[x]:.0f} / {short[x]:.0f} = **{long[x] / short[x]:.2f}**" for x in short)
        rows.append((f"`{model}`", *cells))
        print(f"{model}: at most twice: {verdict(all(long[x] <= 2 * short[x] for x in short))}")
    header = "core", "microseconds a step, at 1,000 / 100", "MB that learning adds"
    publish("speed.md", "episode length", table(header, rows))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        main()
