"""How training and evaluation speed up with the number of actors, on a slow env."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.reporting import ROOT, mpiexec, publish, table, verdict

ACTORS = (1, 8, 32)
SECONDS = {"A3C": 14, "R2D2": 26}  # of which the first are spent compiling
WINDOW = 8.0
EVALUATORS, EPISODES, STEPS, STEP_SECONDS = 8, 16, 25, 0.02


class Outcome(NamedTuple):
    rate: float  # over the last seconds of the run, as the envs saw it
    summary: dict[str, Any]


def run(
    actors: int, plans: dict[str, dict[str, Any]], env_kwargs: dict[str, Any]
) -> dict[str, Outcome]:
    with tempfile.TemporaryDirectory() as name:
        folders = {key: Path(name, key) for key in plans}
        common = {"env": "benchmarks.slow_envs:Slow", "workflow": "async", "quiet": True}
        common |= {"envs_per_actor": 1, "eval_episodes": 0}
        listed = [
            common
            | plan
            | {
                "output_dir": str(folders[key]),
                "env_kwargs": env_kwargs | {"log": str(folders[key])},
            }
            for key, plan in plans.items()
        ]
        program = sys.executable, "-m", "benchmarks.slow_envs", json.dumps(listed)
        subprocess.run([*mpiexec(actors + 1), *program], cwd=ROOT, check=True)
        return {key: _outcome(folder) for key, folder in folders.items()}


def _outcome(folder: Path) -> Outcome:
    summary = json.loads((folder / "EXP000/RUN000/summary.json").read_text())
    times = [t for path in folder.glob("times-*") for t in json.loads(path.read_text())]
    end = min(times) + summary["seconds"] - 0.5
    return Outcome(sum(end - WINDOW <= t < end for t in times) / WINDOW, summary)


def seconds_per_evaluation(actors: int) -> dict[str, float]:
    """By workflow: from the first step of the two closing evaluations to the last, halved."""
    common = {"agent": "A3C", "env": "benchmarks.slow_envs:Slow", "envs_per_actor": 1}
    common |= {"total_steps": 1, "eval_episodes": EPISODES, "n_steps": STEPS, "quiet": True}
    with tempfile.TemporaryDirectory() as name:
        folders = {workflow: Path(name, workflow) for workflow in ("sync", "async")}
        plans = [
            common
            | {"workflow": workflow, "output_dir": str(folder)}
            | {"env_kwargs": {"seconds": STEP_SECONDS, "log": str(folder), "never_falls": True}}
            for workflow, folder in folders.items()
        ]
        program = sys.executable, "-m", "benchmarks.slow_envs", json.dumps(plans)
        subprocess.run([*mpiexec(actors + 1), *program], cwd=ROOT, check=True)
        return {workflow: _span(folder) / 2 for workflow, folder in folders.items()}


def _span(folder: Path) -> float:
    by_process: dict[str, list[list[float]]] = {}
    for path in folder.glob("times-*"):
        by_process.setdefault(path.name.split("-")[1], []).append(json.loads(path.read_text()))
    times = [t for envs in by_process.values() for t in max(envs)]  # of the env that began last
    assert len(times) == 2 * EPISODES * STEPS
    return max(times) - min(times) + STEP_SECONDS


def time_evaluation() -> None:
    one, many = map(seconds_per_evaluation, (1, EVALUATORS))
    rows = [
        (
            f"`{x}`",
            f"{one[x]:.2f}",
            f"{many[x]:.2f}",
            f"**{many[x] / one[x]:.2f}**",
            verdict(many[x] <= one[x] / 4),
        )
        for x in one
    ]
    header = "workflow", "seconds on 1 actor", f"on {EVALUATORS}", "ratio", "at most 0.25"
    publish("speed.md", "evaluation", table(header, rows))


def main() -> None:
    time_evaluation()
    plans = {agent: {"agent": agent, "time_limit": seconds} for agent, seconds in SECONDS.items()}
    plans["R2D2"]["min_replay_size"] = 0  # or one actor would not get to learning in time
    runs = {actors: run(actors, plans, {"seconds": 0.02}) for actors in ACTORS}
    rows, shares = [], []
    for actors, outcomes in runs.items():
        cells = []
        for agent, outcome in outcomes.items():
            shares.append(outcome.rate / (actors * runs[1][agent].rate))
            cells.append(f"{outcome.rate:,.0f} ({shares[-1]:.0%})")
        rows.append((actors, *cells))
    ranks = [rank for run in runs.values() for x in run.values() for rank in x.summary["ranks"]]
    memory = max(rank["peak_memory_mb"] for rank in ranks if rank["role"] == "actor")
    most = runs[ACTORS[-1]]["A3C"].summary
    seconds, count = most["ranks"][0]["seconds"], most["updates"]
    updating = seconds["learning"] + seconds["sampling"]
    publish(
        "speed.md",
        "scaling",
        f"{table(('actors', *(f'{agent}: steps/s (of linear)' for agent in SECONDS)), rows)}\n\n"
        f"The target is 90% of linear: {verdict(min(shares) >= 0.9)}. The largest actor held "
        f"**{memory:.0f} MB** at its peak; the target is 100: {verdict(memory <= 100)}. With "
        f"{ACTORS[-1]} actors, A3C's learner spent {1000 * seconds['sending'] / count:.2f} ms per "
        f"rollout on messages, and {1000 * updating / count:.2f} "
        "ms on its update, compiling included.",
    )


if __name__ == "__main__":
    main()
