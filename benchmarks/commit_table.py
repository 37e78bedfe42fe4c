"""Each row of the speed page in this tree, as a ratio to an earlier commit. Prints a table.

Both sides run their own copy of the benchmarks, taking turns on one core.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.reporting import ROOT, check_out, machine, pin_to_one_core, spread, table, verdict
from benchmarks.speeds import our_work, replay, throughput

LEAST_RATIO, _LEAST_WITH_SLOTS = 0.97, 1 / 1.3
_TURNS = "from benchmarks.speeds.turns import Turns\nturns, done = Turns(), 0\n"
_TRAIN = (
    _TURNS
    + """
import exarl_lite
def note(event):
    if event.kind == "metrics" and event.env_steps >= 5000:
        turns(event.env_steps)
exarl_lite.train(**{}, total_steps=10**9, eval_episodes=0, quiet=True, callbacks=note)"""
)
_MATMUL = (
    _TURNS
    + """
from benchmarks.speeds import matmul, parts
learner, rollout = parts.wide_r2d2(matmul.STEPS, matmul.UNITS)
while True:
    learner.add(0, rollout)
    learner.learn()
    turns(done := done + 1)"""
)
_REPLAY = (
    _TURNS
    + """
from benchmarks.speeds import replay
learner, _ = replay.full_learner(10**6, {})
while True:
    replay.seconds_to_sample(learner)
    turns(done := done + 1)"""
)
_MEMORY = (
    _TURNS
    + """
import itertools
from benchmarks.speeds import parts
env = "popgym:popgym-{}Easy-v0"
learner, rollouts = parts.learner_and_rollouts(50, agent="R2D2", model_type="Memory", env=env)
for rollout in itertools.cycle(rollouts):
    learner.add(0, rollout)
    learner.learn()
    if learner.updates > 200:
        turns(learner.updates)"""
)
# A whole run, which prints one rate.
_TIME_TO_LEARN = """
from benchmarks.speeds import time_to_learn
print(1 / time_to_learn.ours({})[0])"""


def in_turns(folder: str, then: Path) -> dict[str, list[str]]:
    """By row, Python's arguments for a worker. The tree `then` may lack the newer rows."""
    known = (then / "benchmarks/speeds/our_work.py").read_text()
    works = [work for work in our_work.WORK if f'"{work}"' in known]
    module = ["-m", "benchmarks.speeds.our_work"]
    rows = {"act": [*module, "act", "tensorflow", folder]}
    for backend in ("tensorflow", "jax"):
        rows |= {f"{work}, {backend}": [*module, work, backend, folder] for work in works}
    for agent in ("DQN", "R2D2"):
        rows[f"defaults, {agent}"] = ["-c", _TRAIN.format({"agent": agent, "output_dir": folder})]
    for task in ("Battleship", "Concentration", "MineSweeper", "RepeatPrevious"):
        rows[f"Memory's update, {task}"] = ["-c", _MEMORY.format(task)]
    rows["matmul"] = ["-c", _MATMUL]
    return rows | {f"replay, {name}": ["-c", _REPLAY.format(x)] for name, x in replay.KINDS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="only rows that start like this")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    pin_to_one_core()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        (then := Path(folder, "then")).mkdir()
        check_out(options.commit, then)
        pythons = {
            x: ["env", "-C", str(x), f"PYTHONPATH={x}", sys.executable] for x in (ROOT, then)
        }
        workers = in_turns(folder, then)
        runs = {"time_to_learn": [_TIME_TO_LEARN.format(seed) for seed in range(5)]}
        for row in (x for x in (*workers, *runs) if x.startswith(tuple(options.rows or [""]))):
            if row in workers:
                commands = {str(tree): python + workers[row] for tree, python in pythons.items()}
                pairs = zip(
                    *throughput.take_turns(commands, options.rounds)[1].values(), strict=True
                )
            else:
                pairs = (
                    [float(subprocess.check_output([*x, "-c", code])) for x in pythons.values()]
                    for code in runs[row]
                )
            ratios = [now / before for now, before in pairs]
            least = _LEAST_WITH_SLOTS if row.startswith("Memory") else LEAST_RATIO
            lines.append(
                (row, spread(ratios, ".2f"), f"{least:.2f}", verdict(median(ratios) >= least))
            )
            print(*lines[-1], file=sys.stderr, flush=True)
    print(table(("row", f"speed / that of {options.commit}", "at least", ""), lines))
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
