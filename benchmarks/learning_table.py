"""Trains every row of the learning table on every seed, then writes the table and its curves."""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import exarl_lite
from benchmarks import learning_report
from benchmarks.learning_tasks import ROWS, Row
from benchmarks.reporting import RESULTS, ROOT, fresh_score


def folder_of(row: Row, seed: int) -> Path:
    name = f"{row.number}-{row.label}".replace(", ", "-").replace(" ", "-")
    return RESULTS / "learning" / name / f"seed-{seed}"


def train(row: Row, seed: int) -> None:
    folder = folder_of(row, seed)
    shutil.rmtree(folder, ignore_errors=True)
    settings: dict[str, Any] = {
        "agent": row.agent,
        "env": row.task.env,
        "workflow": row.workflow,
        "seed": seed,
        "total_steps": row.budget,
        "target_return": row.task.stop_at,
        "eval_episodes": row.task.eval_episodes,
        "output_dir": str(folder),
        "quiet": True,
    }
    if row.model_type:
        settings["model_type"] = row.model_type
    if row.config:
        settings["config"] = f"examples/{row.config}"
    if row.ranks == 1:
        exarl_lite.train(**settings)
    else:
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(row.ranks)]
        flags = [f"--{key}={value}" for key, value in settings.items()]
        subprocess.run([*mpiexec, sys.executable, "-m", "driver", *flags], check=True)

    run_dir = folder / "EXP000" / "RUN000"
    summary = json.loads((run_dir / "summary.json").read_text())
    if summary["stop_reason"] == "signal":
        raise KeyboardInterrupt
    with (run_dir / "evaluations.csv").open(newline="") as file:
        curve = [(int(line["env_steps"]), float(line["return"])) for line in csv.DictReader(file)]
    outcome = learning_report.Outcome(
        summary["policy_env_steps"], summary["policy_seconds"], fresh_score(run_dir), curve
    )
    (folder / "outcome.json").write_text(json.dumps(outcome._asdict()))
    print(
        f"{row.number:2} {row.label}, seed {seed}: {outcome.score:.4g} at {outcome.steps:,}",
        flush=True,
    )


def take_a_core(cores: Any) -> None:
    os.sched_setaffinity(0, {cores.get()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--rows", type=int, nargs="*", help="train only these; keep the others")
    parser.add_argument("--missing", action="store_true", help="train only what has no result yet")
    options = parser.parse_args()
    os.chdir(ROOT)

    def outcome_file(row: Row, seed: int) -> Path:
        return folder_of(row, seed) / "outcome.json"

    jobs = [
        (row, seed)
        for row in ROWS
        for seed in options.seeds
        if options.rows is None or row.number in options.rows
        if not (options.missing and outcome_file(row, seed).exists())
    ]
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free = context.SimpleQueue()
    for core in cores:
        free.put(core)
    with ProcessPoolExecutor(len(cores), context, take_a_core, (free,)) as pool:
        for future in [pool.submit(train, *job) for job in jobs]:
            future.result()

    files = {
        row: list(itertools.takewhile(Path.exists, (outcome_file(row, x) for x in options.seeds)))
        for row in ROWS
    }
    if lacking := sorted({row.number for row in ROWS if 2 * len(files[row]) <= len(options.seeds)}):
        raise SystemExit(f"The docs are unchanged: rows {lacking} lack results for most seeds.")
    outcomes = {
        row: [learning_report.Outcome(**json.loads(path.read_text())) for path in paths]
        for row, paths in files.items()
    }
    learning_report.write(outcomes, options.seeds)


if __name__ == "__main__":
    main()
