"""From the command to 475 on CartPole without velocities, beside sb3-contrib's RecurrentPPO."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.reporting import PEER_PYTHON, ROOT, pin_to_one_core, publish, table, verdict

SEEDS = range(5)
BUDGET = 100_000


def timed(*command: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - started, done.stdout


def ours(seed: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--seed", seed, "--output_dir", folder, "--total_steps", BUDGET
        seconds, _ = timed(
            sys.executable, "-m", "driver", "--config", "examples/no_velocity.json", *flags
        )
        return seconds, json.loads(Path(folder, "EXP000/RUN000/summary.json").read_text())[
            "env_steps"
        ]


def theirs(seed: int) -> tuple[float, int]:
    seconds, steps = timed(
        PEER_PYTHON, "-m", "benchmarks.speeds.peer_work", "reach_475", "sb3_contrib", seed
    )
    return seconds, int(steps)


def main() -> None:
    pin_to_one_core()
    pairs = [(ours(seed), theirs(seed)) for seed in SEEDS]
    rows, medians = [], []
    for name, runs in zip(("ours", "RecurrentPPO"), zip(*pairs, strict=True), strict=True):
        medians.append(median(seconds if n < BUDGET else math.inf for seconds, n in runs))
        times = ", ".join(f"{seconds:.0f}" for seconds, _ in runs)
        steps = ", ".join(f"{n / 1000:.0f}k" if n < BUDGET else "not reached" for _, n in runs)
        rows.append((name, f"**{medians[-1]:.1f}**", times, steps))
    share = medians[0] / medians[1]
    note = (
        f"Ours takes **{share:.2f}** of the time. The target is a third: {verdict(share <= 1 / 3)}."
    )
    header = "", "median seconds", "seeds 0, 1, 2, 3, 4", "their steps"
    publish("speed.md", "time to learn", f"{table(header, rows)}\n\n{note}")


if __name__ == "__main__":
    main()
