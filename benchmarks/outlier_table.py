"""Learning in the face of rare values. It goes on where it stopped, and rewrites its table."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

import exarl_lite
from benchmarks.outlier_envs import Glitch, RareCost, RareCue
from benchmarks.reporting import RESULTS, publish, table, verdict
from benchmarks.workers import one_per_core

AGENTS = {"DQN": 4, "PPO": 8}  # with their envs, of which one has the fault
WHEN = {"early": 100, "late": 2400}  # in steps of the run; the first evaluation is at 2,500
FAULTS = list(itertools.product(("reward", "observation"), (-1e6, 1e6), WHEN))
BUDGET = 100_000


def steps_to_threshold(agent: str, fault: tuple[Any, ...], **run: Any) -> float:
    where, size, when = fault or (None, 0, "early")
    Glitch.copies, kwargs = 0, {"where": where, "size": size, "step": WHEN[when] // AGENTS[agent]}
    stop = {"target_return": 475, "total_steps": BUDGET}
    result = exarl_lite.train(agent=agent, env=Glitch, env_kwargs=kwargs, **stop, **run)
    assert ("outlier" in (result.run_dir / "events.csv").read_text()) == bool(fault)
    return result.env_steps if result.stop_reason == "target_return" else math.inf


def cue_named(**run: Any) -> float:
    """The share of the two readings that the saved policy names."""
    policy = exarl_lite.Policy.load(
        exarl_lite.train(env=RareCue, total_steps=30_000, **run).run_dir
    )
    return fmean(policy.act([4 + answer, 0, 0]) == answer for answer in (0, 1))


def cost_avoided(agent: str, noise: float, **run: Any) -> float:
    """The share of safe actions of the last policy. Choosing the best would reward luck."""
    run["env_kwargs"] = {"noise": noise}
    result = exarl_lite.train(agent=agent, env=RareCost, total_steps=30_000, eval_episodes=0, **run)
    policy = exarl_lite.Policy.load(result.run_dir)
    return fmean(
        policy.act(x) == 0 for x in np.random.default_rng(0).uniform(-noise, noise, (500, 2))
    )


def measured(row: tuple[Any, ...], seed: int) -> float:
    function, *arguments = row
    path = RESULTS / "outliers" / f"{function.__name__} {arguments} {seed}.json"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            value = function(*arguments, seed=seed, output_dir=folder, quiet=True)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))
        print(path.stem, value, flush=True)
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    seeds = parser.parse_args().seeds
    rows = [(cue_named,), *((cost_avoided, agent, noise) for noise in (0, 1) for agent in AGENTS)]
    rows += [(steps_to_threshold, agent, fault) for agent in AGENTS for fault in ((), *FAULTS)]
    with one_per_core() as pool:
        futures = {row: [pool.submit(measured, row, seed) for seed in seeds] for row in rows}
        results = {row: [future.result() for future in own] for row, own in futures.items()}

    lines = []
    for (function, *arguments), values in results.items():
        if function is steps_to_threshold:
            agent, fault = arguments
            ratio = median(values) / median(results[function, agent, ()])
            task = "CartPole-v1" + (", one {} of {:+.0e}, {}".format(*fault) if fault else "")
            each = ", ".join("-" if math.isinf(x) else f"{x / 1000:.0f}k" for x in values)
            if fault:
                print(f"{task}, {agent}: at most twice the usual steps: {verdict(ratio <= 2)}")
            outcome = f"{ratio:.2f} of the usual steps" if fault else f"{median(values) / 1e3:.0f}k"
            lines.append((task, agent, each, outcome))
        else:
            task = (
                "a rare cue: readings named"
                if function is cue_named
                else "a rare cost: safe actions"
            )
            task += ", with inputs of noise" * any(arguments[1:])
            outcome = f"{median(values):.0%}"
            print(f"{task} {arguments}: at least 95%: {verdict(median(values) >= 0.95)}")
            lines.append(
                (task, *(arguments[:1] or ["DQN"]), ", ".join(f"{x:.0%}" for x in values), outcome)
            )
    header = "task", "agent", f"seeds {', '.join(map(str, seeds))}", "median"
    publish("learning.md", "outliers", table(header, lines))


if __name__ == "__main__":
    main()
