"""Learns from logs alone, scores on the real plants, and rewrites a table in docs/learning.md."""

from __future__ import annotations

import argparse
import csv
import itertools
import os
import shutil
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import exarl_lite
from benchmarks.control.table import SEEDS, store, stored
from benchmarks.reporting import (
    FRESH_EPISODES,
    RESULTS,
    ROOT,
    processor,
    publish,
    table,
    verdict,
)
from benchmarks.workers import as_they_end, require

_TABLE, _STEPS, _DITHER = "logs", 3000, 0.05
_MOST_WITH_DITHER, _MOST_WITHOUT = 0.5, 1.2  # times the logged controller's cost


class Plant(NamedTuple):
    title: str
    source: str
    env: str
    controller: str


_OWN, _FLOW = "benchmarks.process_envs", "examples/kuramoto_sivashinsky.py"
PLANTS = {
    "reactor": Plant("the reactor, P", "examples/reactor.py", "Reactor", "p_controller"),
    "column": Plant("a column, P", _OWN, "Column", "ColumnP"),
    "vusse": Plant("Van de Vusse's reactor, P", _OWN, "VanDeVusse", "VanDeVusseP"),
    "cstr": Plant("PC-Gym's CSTR, tuned PI", "../shared/cases/process.py", "cstr", "CstrPI"),
    "flow": Plant("Kuramoto-Sivashinsky, P", _FLOW, "KuramotoSivashinsky", "p_controller"),
}
RUNS = [f"{name}{kind}" for kind in ("", "-no-dither") for name in PLANTS]


def write_log(path: Path, plant: Plant, dither: float, seed: int) -> dict[str, Any]:
    """Returns the settings that read it."""
    from examples.logs.record import dithered_steps
    from exarl_lite.references import load

    env, controller = (load(f"{plant.source}:{x}", "env") for x in (plant.env, plant.controller))
    env = env()
    columns = {
        key: [f"{key[0]}{i}" for i in range(space.shape[0])]
        for key, space in (("observation", env.observation_space), ("action", env.action_space))
    }
    others = "episode", "reward", "terminated"
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow([*others, *itertools.chain(*columns.values())])
        steps = itertools.islice(dithered_steps(env, controller, dither, seed), _STEPS)
        for episode, observation, action, reward, terminated, _ in steps:
            numbers = (f"{x:.7g}" for x in (*observation, *action))
            writer.writerow([episode, f"{reward:.7g}", int(terminated), *numbers])
    bounds = list(zip(env.action_space.low.tolist(), env.action_space.high.tolist(), strict=True))
    columns |= {x: x for x in others}
    return {"demonstrations": path, "log_columns": columns, "action_bounds": bounds}


def measured(name: str, seed: int) -> dict[str, Any]:
    from exarl_lite.storage import read_json  # NumPy must wait for a pinned core
    from exarl_lite.tools.evaluate import evaluate

    plant, folder = PLANTS[name.partition("-")[0]], RESULTS / _TABLE / name / f"seed-{seed}"
    require(plant.source)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log = write_log(folder / "log.csv", plant, _DITHER * (name in PLANTS), seed)
    run = exarl_lite.train(
        agent="ModelBased", env=None, seed=seed, output_dir=folder, quiet=True, **log
    )
    if run.stop_reason == "signal":
        raise KeyboardInterrupt

    def score(controller: str | None) -> float:
        env = {"env": f"{plant.source}:{plant.env}"}
        scores = evaluate(run.run_dir, FRESH_EPISODES, env, controller=controller, baseline=None)
        return fmean(x.episode_return for x in scores.episodes)

    figures = {
        "real": score(None),
        "controller": score(f"{plant.source}:{plant.controller}"),
        "estimate": run.estimated_return,
        "spread": run.estimated_return_spread,
    }
    copies = read_json(run.run_dir / "summary.json")["policy_imitates"]
    rounded = {x: float(f"{y:.4g}") for x, y in figures.items()}
    return rounded | {"copies": copies, "processor": processor()}


def _row(name: str) -> tuple[str, ...]:
    runs = [x for seed, x in sorted(stored(name, _TABLE).items()) if seed in SEEDS]
    costs = [x["real"] / x["controller"] for x in runs]
    within = sum(abs(x["real"] - x["estimate"]) <= x["spread"] for x in runs)
    if name in PLANTS:
        is_met = bool(runs) and median(costs) <= _MOST_WITH_DITHER and max(costs) <= 1
        is_met &= within >= 4
    else:
        is_met = bool(runs) and max(costs) <= _MOST_WITHOUT and all(x["copies"] for x in runs)
    return (
        PLANTS[name.partition("-")[0]].title,
        f"{_DITHER:.0%}" if name in PLANTS else "none",
        ", ".join(f"{x:.2f}" for x in costs) or "not measured",
        ", ".join(
            f"{x['real']:.3g} ({x['estimate']:.3g} ± {float(format(x['spread'], '.2g')):g})"
            for x in runs
        ),
        f"{within} of {len(runs)}",
        verdict(is_met) if len(runs) == len(SEEDS) else "-",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS, help="train only these")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--missing", action="store_true", help="train only what has no result yet")
    options = parser.parse_args()
    os.chdir(ROOT)

    jobs = [(x, seed) for x in options.runs for seed in options.seeds]
    jobs = [(x, seed) for x, seed in jobs if not (options.missing and seed in stored(x, _TABLE))]
    for name, seed, figures in as_they_end(measured, jobs):
        store(name, seed, figures, _TABLE)
        print(f"{name}, seed {seed}: {figures}", flush=True)

    header = (
        *("plant and controller", "dither", "cost over the controller's"),
        *("real return (estimate)", "within the spread", "outcome"),
    )
    processors = (x["processor"] for name in RUNS for x in stored(name, _TABLE).values())
    publish("learning.md", _TABLE, table(header, map(_row, RUNS)), processors)


if __name__ == "__main__":
    main()
