"""Trains every row of the learning tables on every seed, then writes the tables and curves."""

from __future__ import annotations

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import exarl_lite
from benchmarks import learning_report
from benchmarks.learning_report import Outcome
from benchmarks.learning_tasks import HEATER, RECORDED_EPISODES, TABLES, Row
from benchmarks.reporting import OUTCOMES, RESULTS, ROOT, fresh_score, processor
from benchmarks.workers import as_they_end, require

_ROLLOUT = 64  # steps of a replay agent's, to which total_steps is rounded up


def train(row: Row, seed: int) -> Outcome:
    require(row.task.env)
    folder = RESULTS / "learning" / row.name / f"seed-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    steps = row.budget if row.counts_evaluation else row.budget // _ROLLOUT * _ROLLOUT
    given = {
        "agent": row.agent,
        "model_type": row.model_type,
        "config": row.config and f"examples/{row.config}",
        "env": row.task.env,
        "workflow": row.workflow,
        "seed": seed,
        "step_budget" if row.counts_evaluation else "total_steps": steps,
        "target_return": row.task.stop_at,
        "eval_episodes": row.task.eval_episodes,
        "output_dir": str(folder),
        "quiet": True,
        "teacher": row.task.controller if row.start == "teacher" else None,
        "demonstrations": record(row, seed, folder) if row.start == "demonstrations" else None,
        **dict(row.flags),
    }
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    started = _processor_seconds()
    if row.ranks == 1:
        exarl_lite.train(**settings)
    else:
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(row.ranks)]
        flags = [f"--{key}={value}" for key, value in settings.items()]
        subprocess.run([*mpiexec, sys.executable, "-m", "driver", *flags], check=True)
    seconds = round(_processor_seconds() - started)

    run_dir = folder / "EXP000" / "RUN000"
    summary = json.loads((run_dir / "summary.json").read_text())
    if summary["stop_reason"] == "signal":
        raise KeyboardInterrupt
    with (run_dir / "evaluations.csv").open(newline="") as file:
        curve = [(int(x["env_steps"]), round(float(x["return"]), 3)) for x in csv.DictReader(file)]
    with (run_dir / "episodes.csv").open(newline="") as file:
        returns = sorted(float(x["return"]) for x in csv.DictReader(file))
    baseline = row.task.controller or json.loads((run_dir / "config.json").read_text())["baseline"]
    line = baseline and fresh_score(run_dir, baseline)
    teacher = line if row.start and row.task.rival else None
    if row.task.rival not in (None, baseline):
        line = fresh_score(run_dir, row.task.rival)
    decile = returns[len(returns) // 10] if row.start else None
    steps, score = summary["policy_env_steps"], fresh_score(run_dir, None, row.task.fresh_episodes)
    return Outcome(steps, seconds, score, line, curve, decile, processor(), teacher)


def _processor_seconds() -> float:
    """With those of finished children. Unlike the clock's, they leave out other programs."""
    return sum(os.times()[:4])


def record(row: Row, seed: int, folder: Path) -> str:
    """Its seed is none of the runs', so that these are not the episodes of the fresh score."""
    from exarl_lite.tools.evaluate import Files, evaluate  # NumPy must wait for a pinned core

    path, env = folder / "recorded.npz", {"env": row.task.env, "seed": 1000 + seed}
    evaluate(None, RECORDED_EPISODES, env, Files(record=path), row.task.controller)
    return str(path)


def stored(row: Row) -> dict[int, Outcome]:
    """By seed."""
    path = OUTCOMES / f"{row.name}.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {line.pop("seed"): Outcome(**line) for line in lines}


def store(row: Row, seed: int, outcome: Outcome) -> None:
    outcomes = sorted((stored(row) | {seed: outcome}).items())
    lines = (json.dumps({"seed": x} | run._asdict(), separators=(",", ":")) for x, run in outcomes)
    (OUTCOMES / f"{row.name}.jsonl").write_text("".join(f"{line}\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", help="train only these of a row's seeds")
    parser.add_argument(
        "--rows", nargs="*", help="train only these, as 3 or 3-PPO-LSTM; keep the others"
    )
    parser.add_argument("--missing", action="store_true", help="train only what has no result yet")
    options = parser.parse_args()
    os.chdir(ROOT)

    jobs = [
        (row, seed)
        for rows in TABLES.values()
        for row in rows
        if options.rows is None or {str(row.number), row.name} & set(options.rows)
        for seed in range(row.seeds)
        if options.seeds is None or seed in options.seeds
        if not (options.missing and seed in stored(row))
    ]
    if any(row.task is HEATER for row, _ in jobs):
        subprocess.run([sys.executable, "examples/fmu/build.py"], check=True)
    for row, seed, run in as_they_end(train, jobs):
        store(row, seed, run)
        figures = f"{run.score:.4g} at {run.steps:,} steps, in {run.seconds} s"
        print(f"{row.name}, seed {seed}: {figures}", flush=True)

    for name, rows in TABLES.items():
        outcomes = {row: dict(sorted(stored(row).items())) for row in rows}
        if lacking := sorted({row.number for row in rows if not outcomes[row]}):
            print(f"The table {name} is unchanged: rows {lacking} have no results.")
        else:
            learning_report.write(name, outcomes)


if __name__ == "__main__":
    main()
