"""What a SIGKILL costs a run with default settings, on an env that takes 50 ms a step.

The env keeps its own count of steps, in files outside the run. A table that is interrupted goes on
where it stopped.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from benchmarks.reporting import RESULTS, ROOT, mpiexec, publish, table, verdict
from exarl_lite.run import checkpoints

SECONDS_PER_STEP, BUDGET, TIMEOUT = 0.05, 3000, 3600
TASKS = {"SAC": "Pendulum-v1", "R2D2": "CartPole-v1", "PPO": "CartPole-v1"}
KINDS = list(itertools.product(TASKS, (1, 3)))  # each agent on so many ranks
DONE = RESULTS / "kills"


class Counted(gymnasium.Wrapper):
    """Before each step it adds a byte to its process's file: t in training, and e in evaluation."""

    def __init__(self, task: str, counts: str) -> None:
        super().__init__(gymnasium.make(task))
        self._path = Path(counts, str(os.getpid()))

    def step(self, action: Any) -> Any:
        trains = any(frame.f_code.co_name == "collect" for frame, _ in traceback.walk_stack(None))
        with self._path.open("ab") as file:
            file.write(b"t" if trains else b"e")
        time.sleep(SECONDS_PER_STEP)
        return self.env.step(action)


class Outcome(NamedTuple):
    """In steps, over all actors."""

    killed_at: int
    missing: int  # taken in training, and never given to the learner
    overcharged: int
    beyond_budget: int
    episodes_lost: int


def kill_and_resume(number: int) -> Outcome:
    """Its number seeds it, and chooses its agent and ranks."""
    rng, (agent, ranks) = random.Random(number), KINDS[number % len(KINDS)]
    place = Path(tempfile.mkdtemp(prefix="kills-"))  # kept if the run fails
    (counts := place / "counts").mkdir()
    run_dir, moment = place / "EXP000/RUN000", rng.randrange(1, int(0.95 * BUDGET))

    def steps() -> bytes:
        return b"".join(path.read_bytes() for path in counts.iterdir())

    driver = [*(mpiexec(ranks) if ranks > 1 else ()), sys.executable, "-m", "driver"]
    flags = {"agent": agent, "env": "benchmarks.kill_table:Counted", "step_budget": BUDGET}
    flags["env_kwargs"] = json.dumps({"task": TASKS[agent], "counts": str(counts)})
    words = [f"--{x}={y}" for x, y in (flags | {"seed": number, "output_dir": place}).items()]
    with (place / "output").open("ab") as output:
        files: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen([*driver, *words], cwd=ROOT, **files) as job:
            while len(steps()) < moment:
                if job.poll() is not None:
                    raise RuntimeError(f"The run in {place} ended by itself.")
                time.sleep(0.02)
            time.sleep(rng.uniform(0, SECONDS_PER_STEP))
            leader = (run_dir / ".lock").read_text().split()[1]
            victims = sorted({leader, *(path.name for path in counts.iterdir())})
            os.kill(int(rng.choice(victims)), signal.SIGKILL)
            job.wait(TIMEOUT)
        killed_at, before = len(steps()), (run_dir / "episodes.csv").read_text().splitlines()
        subprocess.run([*driver, "resume", run_dir], cwd=ROOT, timeout=TIMEOUT, check=True, **files)
    manifest = checkpoints.read_manifest(run_dir)
    assert manifest is not None
    learned = int(checkpoints.read_part(run_dir, manifest, checkpoints.LEARNER)["env_steps"])
    charged = json.loads((run_dir / "summary.json").read_text())["simulator_steps"]
    after, taken = (run_dir / "episodes.csv").read_text().splitlines(), steps()
    shutil.rmtree(place)
    lost = len(set(before[1:]) - set(after))
    beyond = max(0, len(taken) - BUDGET)
    return Outcome(killed_at, taken.count(b"t") - learned, charged - len(taken), beyond, lost)


def outcome(number: int) -> Outcome:
    if not (record := DONE / f"{number}.json").exists():
        record.write_text(json.dumps(kill_and_resume(number)))
    result = Outcome(*json.loads(record.read_text()))
    print(number, *KINDS[number % len(KINDS)], result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--at-once", type=int, default=3, help="the runs mostly sleep")
    options = parser.parse_args()
    DONE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.at_once) as pool:
        outcomes = list(pool.map(outcome, range(options.count)))
    rows = []
    for index, (agent, ranks) in enumerate(KINDS):
        own = outcomes[index :: len(KINDS)]
        _, missing, overcharged, beyond, lost = zip(*own, strict=True)
        a_second = max(1, ranks - 1) / SECONDS_PER_STEP
        met = all(0 <= x <= a_second for x in missing + overcharged) and not any(beyond + lost)
        worst = map(max, (missing, overcharged, beyond, lost))
        rows.append((agent, ranks, len(own), *worst, verdict(met)))
    columns = "steps missing", "charged but not taken", "beyond the budget", "episodes lost"
    header = "agent", "ranks", "kills", *columns, "within a second for each actor"
    publish("cluster.md", "kills", table(header, rows))


if __name__ == "__main__":
    main()
