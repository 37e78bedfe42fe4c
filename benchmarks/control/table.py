"""Trains with limits, set points and the like, and rewrites their table in docs/learning.md."""

from __future__ import annotations

import argparse
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import exarl_lite
from benchmarks.reporting import (
    OUTCOMES,
    RESULTS,
    ROOT,
    processor,
    publish,
    table,
    verdict,
)
from benchmarks.workers import as_they_end, require

SEEDS = range(5)


def _four_of_five(values: Sequence[float]) -> float:
    return sorted(values)[len(values) - 1 - len(values) // 5]


_JUDGED: dict[str, Callable[[Sequence[float]], float]] = {"median": median, "every seed": max}
_JUDGED["4 seeds of 5"] = _four_of_five


class Line(NamedTuple):
    task: str
    figure: str
    title: str
    most: float | None = None  # None: it is only reported
    judged: str = "median"
    form: str = ".2f"
    over: str | None = None  # the task by whose figure this one's is divided, seed by seed


def _limit(task: str) -> Iterator[Line]:
    yield Line(task, "broken", "steps that break the limit", 0.01, "4 seeds of 5", ".1%")
    yield Line(task, "cost", "cost", 1)
    most = None if task.endswith("SAC") else 0.03
    yield Line(task, "in_training", "steps of training that break it", most, form=".1%")


def _smoothing(task: str) -> Iterator[Line]:
    yield Line(task, "change", "change of action when settled", 1.5)
    yield Line(f"{task}-rough", "change", "the same without smoothing")
    yield Line(task, "cost", "cost, over that without smoothing", 1.05, over=f"{task}-rough")


LINES = (
    Line(
        "cstr", "runaways", "runaways of 20 at `UA` 0.8, with the fall-back", 2, "every seed", "g"
    ),
    Line("cstr", "alone", "the same without it", form="g"),
    Line("cstr", "pi_runaways", "the same for the PI alone", form="g"),
    Line("cstr", "unfamiliar", "unfamiliar steps on the plant as trained", 0.005, form=".1%"),
    Line("cstr", "missed_dead", "readings of 0 K that pass as familiar", 0, "every seed", ".0%"),
    Line("ranges", "runaways", "runaways of 80 at the four corners", 0, form="g"),
    Line("ranges", "pi_runaways", "the same for the PI", form="g"),
    Line("ranges", "avoidable", "runaways that full cooling would have avoided", form="g"),
    Line("ranges", "cost", "cost at the worst corner", 1.05),
    *(x for task in ("limited", "limited-SAC", "furnace", "furnace-SAC") for x in _limit(task)),
    *_limit("trips-SAC"),
    Line("set-points", "cost", "cost", 1),
    Line("set-points", "offset", "offset", 2),
    Line("set-points", "under_load", "last error under a load, over the step", 0.01, form=".2%"),
    Line("set-points", "pi_under_load", "the same for the PI", form=".2%"),
    Line("residual", "trips", "training episodes that trip", 0, "every seed", "g"),
    Line("residual", "cost", "cost, over the teacher's", 0.6),
    *(x for task in ("reactor", "cstr", "tanks") for x in _smoothing(task)),
)


def measured(name: str, seed: int, *, trains: bool) -> dict[str, Any]:
    from benchmarks.control.tasks import TASKS  # NumPy must wait for a pinned core

    (plant, measure, settings), folder = TASKS[name], RESULTS / "limits" / name / f"seed-{seed}"
    run_dir, env = folder / "EXP000" / "RUN000", f"{plant.source}:{plant.env}"
    require(env)
    if trains:
        shutil.rmtree(folder, ignore_errors=True)
        run = exarl_lite.train(env=env, seed=seed, output_dir=folder, quiet=True, **settings)
        if run.stop_reason == "signal":
            raise KeyboardInterrupt
    figures = measure(plant, exarl_lite.Policy.load(run_dir), run_dir)
    return {x: float(f"{y:.4g}") for x, y in figures.items()} | {"processor": processor()}


def stored(name: str, table: str = "limits") -> dict[int, dict[str, Any]]:
    """By seed."""
    path = OUTCOMES / f"{table}-{name}.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {line.pop("seed"): line for line in lines}


def store(name: str, seed: int, figures: dict[str, Any], table: str = "limits") -> None:
    outcomes = sorted((stored(name, table) | {seed: figures}).items())
    text = "".join(json.dumps({"seed": x} | y) + "\n" for x, y in outcomes)
    (OUTCOMES / f"{table}-{name}.jsonl").write_text(text)


def _row(line: Line) -> tuple[str, ...]:
    own, divisors = stored(line.task), stored(line.over) if line.over else None
    values = [
        own[x][line.figure] / (1 if divisors is None else divisors[x][line.figure])
        for x in SEEDS
        if x in own and (divisors is None or x in divisors)
    ]
    mark = "-" if line.most is None else f"{line.most:{line.form}}, {line.judged}"
    each = ", ".join(f"{x:{line.form}}" for x in values) or "not measured"
    if line.most is None or len(values) < len(SEEDS):
        return line.task, line.title, mark, each, "-"
    return line.task, line.title, mark, each, verdict(_JUDGED[line.judged](values) <= line.most)


def main() -> None:
    names = list(dict.fromkeys(line.task for line in LINES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=names, default=names, help="train only these")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--missing", action="store_true", help="train only what has no result yet")
    parser.add_argument("--rescore", action="store_true", help="score the last policies again")
    options = parser.parse_args()
    os.chdir(ROOT)

    jobs = [(x, seed) for x in options.runs for seed in options.seeds]
    jobs = [(x, seed) for x, seed in jobs if not (options.missing and seed in stored(x))]
    for name, seed, figures in as_they_end(partial(measured, trains=not options.rescore), jobs):
        store(name, seed, figures)
        print(f"{name}, seed {seed}: {figures}", flush=True)

    header = "run", "figure", "at most", "from seed 0 up", "outcome"
    processors = (x["processor"] for name in names for x in stored(name).values())
    publish("learning.md", "limits", table(header, map(_row, LINES)), processors)


if __name__ == "__main__":
    main()
