"""A run in one process with a solver of 100 ms a step, beside the time of that solver alone."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import exarl_lite
from benchmarks.reporting import ROOT, publish, spread, table, verdict

PAIRS, TARGET = 5, 1.05
STEPS, START_UP, ALONE = (
    300,
    100,
    40,
)  # of a run; those of its steps that are left out; of the solver
AGENTS = {
    "ModelBased": {"agent": "ModelBased"},
    "SAC, LSTM": {"agent": "SAC", "model_type": "LSTM", "min_replay_size": 48},
}


def seconds_a_step(times: Path, first: int) -> float:
    ends = np.loadtxt(times)[first:]
    times.unlink()
    return float(np.diff(ends).mean())


def alone(program: Path, times: Path) -> float:
    with exarl_lite.Solver([program, times], logs=program.parent) as env:
        env.reset(seed=0)
        for _ in range(ALONE):
            env.step(np.zeros(1))
    return seconds_a_step(times, 0)


def training(program: Path, times: Path, title: str, seed: int) -> float:
    """There is no evaluation, whose steps would make the learner's share look smaller."""
    exarl_lite.train(
        **AGENTS[title],
        env="exarl_lite:Solver",
        env_kwargs={"command": [str(program), str(times)]},
        seed=seed,
        total_steps=STEPS,
        eval_episodes=0,
        output_dir=program.parent,
        quiet=True,
    )
    return seconds_a_step(times, START_UP)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        program, times = Path(folder, "solver"), Path(folder, "times.txt")
        source, include = Path(__file__).with_suffix(".c"), ROOT / "exarl_lite" / "include"
        subprocess.run(["cc", "-O2", "-I", include, source, "-o", program], check=True)
        for title in AGENTS:
            ratios = [
                training(program, times, title, seed) / alone(program, times)
                for seed in range(PAIRS)
            ]
            rows.append((title, spread(ratios, ".3f")))
            print(*rows[-1], f"At most {TARGET}: {verdict(median(ratios) <= TARGET)}", flush=True)
    publish("speed.md", "slow solver", table(("agent", "time of a step / the solver's own"), rows))


if __name__ == "__main__":
    main()
