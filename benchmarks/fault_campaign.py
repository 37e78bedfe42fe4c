"""Kills ranks of real runs, and checks that nothing hangs, lingers or is lost.

Each run is killed several times, and resumed under mpiexec with a new layout each time. After every
kill a copy of its folder is also resumed to the end, in this process, and its logs are checked.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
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
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import exarl_lite
from benchmarks.reporting import publish, table

AGENTS = (("DQN", "MLP"), ("R2D2", "LSTM"), ("A3C", "GRU"), ("PPO", "MLP"))
LAYOUTS = ((2, 1), (3, 1), (4, 1), (4, 2))  # ranks, learners
MOMENTS = {"starting": 1, "training": 5, "writing a checkpoint": 4}  # with their weights
SETTINGS = {
    "dense": [16],
    "lstm_layers": [16],
    "envs_per_actor": 2,
    "xla": False,
    "min_replay_size": 64,
    "update_block": 4,
    "updates_per_step": 0.0625,
    "epochs": 2,
    "buffer_capacity": 2000,
    "eval_interval": 500,
    "eval_episodes": 2,
    "n_steps": 50,
    "checkpoint_interval": 0.15,
    "total_steps": 10**9,
    "quiet": True,
    "run_id": "run",
}
SECONDS_TO_END, SECONDS_TO_START, STEPS_TO_FINISH = 20, 180, 300
MARK = "FAULT_CAMPAIGN"  # in the environment of every process of a launch


class Kill(NamedTuple):
    agent: str
    workflow: str
    role: str
    moment: str
    mid_write: bool  # it left a checkpoint half done
    seconds_to_end: float


def campaign(kills: int, per_run: int, seed: int, folder: Path) -> Iterator[Kill]:
    rng = random.Random(seed)
    kinds = itertools.cycle(itertools.product(AGENTS, ("sync", "async")))
    for _ in range(seed % (2 * len(AGENTS))):
        next(kinds)
    for first in range(0, kills, per_run):
        (agent, model_type), workflow = next(kinds)
        place = folder / str(first)
        place.mkdir()
        kind = {"agent": agent, "model_type": model_type, "workflow": workflow, "seed": first}
        (place / "learner_cfg.json").write_text(json.dumps(SETTINGS | kind))
        run_dir = place / "results" / "EXP000" / "run"
        for _ in range(min(per_run, kills - first)):
            yield Kill(agent, workflow, *_launch_and_kill(place, run_dir, rng))
            copy = Path(shutil.copytree(run_dir, place / "copy"))
            exarl_lite.resume(copy, learner_procs=1, total_steps=(goal := _goal(copy)))
            _check_finished(copy, goal)
            shutil.rmtree(copy)
        ranks, learners = rng.choice(LAYOUTS)
        words = ("resume", run_dir, "--learner_procs", learners, "--total_steps", goal)
        with _launched(place, ranks, *words) as job:
            _require(job.wait(SECONDS_TO_START) == 0, "the last resume failed", place)
        _check_finished(run_dir, goal)


def _launch_and_kill(
    place: Path, run_dir: Path, rng: random.Random
) -> tuple[str, str, bool, float]:
    ranks, learners = rng.choice(LAYOUTS)
    (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
    victim, resumes = rng.randrange(ranks), run_dir.exists()
    if moment == "starting" and not resumes:  # there would be no run to resume
        moment = "training"
    if moment == "writing a checkpoint":
        victim = rng.randrange(learners)
    before = _manifest(run_dir)
    with _launched(
        place, ranks, *("resume", run_dir) * resumes, "--learner_procs", learners
    ) as job:

        def wait_until(condition: Callable[[], Any]) -> None:
            deadline = time.monotonic() + SECONDS_TO_START
            while not condition():
                _require(job.poll() is None, "the run ended by itself", place)
                _require(time.monotonic() < deadline, "the run made no progress", place)
                time.sleep(0.002)

        wait_until(lambda: time.sleep(0.05) or victim in _processes(place).values())
        (pid,) = (pid for pid, rank in _processes(place).items() if rank == victim)
        if moment == "starting":
            time.sleep(rng.uniform(0, 8))
        else:
            wait_until(lambda: time.sleep(0.05) or _updates(_manifest(run_dir)) > _updates(before))
            time.sleep(rng.uniform(0, 1))
        if moment == "writing a checkpoint":
            wait_until(lambda: _mid_write(run_dir))
            time.sleep(rng.uniform(0, 0.01))
        os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        _require(job.wait(SECONDS_TO_END) != 0, "the launcher reported success", place)
        while _processes(place):
            _require(time.monotonic() < killed + SECONDS_TO_END, "a process lives on", place)
            time.sleep(0.05)
        seconds = time.monotonic() - killed
    return "learner" if victim < learners else "actor", moment, _mid_write(run_dir), seconds


@contextlib.contextmanager
def _launched(place: Path, ranks: int, *words: object) -> Iterator[subprocess.Popen[bytes]]:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [str(word) for word in (mpiexec, "-n", ranks, sys.executable, "-m", "driver", *words)]
    variables = {**os.environ, MARK: str(place)}
    with (place / "output").open("ab") as output:
        job = subprocess.Popen(
            command,
            cwd=place,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield job
    finally:
        for pid in _processes(place):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.wait()


def _processes(place: Path) -> dict[int, int | None]:
    """Those that were launched in `place`, each with its rank if it is one."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            text = path.read_bytes().decode(errors="replace")
            variables = dict(line.partition("=")[::2] for line in text.split("\0"))
            if variables.get(MARK) == str(place):
                rank = variables.get("PMI_RANK")
                is_rank = rank is not None and b"driver" in path.with_name("cmdline").read_bytes()
                found[int(path.parent.name)] = int(variables["PMI_RANK"]) if is_rank else None
    return found


def _manifest(run_dir: Path) -> dict[str, Any] | None:
    path = run_dir / "checkpoint" / "checkpoint.json"
    return json.loads(path.read_text()) if path.exists() else None


def _updates(manifest: dict[str, Any] | None) -> int:
    return manifest["counters"]["updates"] if manifest else 0


def _mid_write(run_dir: Path) -> bool:
    return len(list((run_dir / "checkpoint").glob("[0-9]*"))) > 1


def _goal(run_dir: Path) -> int:
    manifest = _manifest(run_dir)
    _require(manifest is not None, "there is no checkpoint", run_dir)
    return manifest["counters"]["env_steps"] + STEPS_TO_FINISH


def _check_finished(run_dir: Path, goal: int) -> None:
    summary = json.loads((run_dir / "summary.json").read_text())
    with (run_dir / "episodes.csv").open(newline="") as file:
        steps = [int(row["env_steps"]) for row in csv.DictReader(file)]
    _require(summary["stop_reason"] == "total_steps", "it stopped otherwise", run_dir)
    _require(summary["env_steps"] >= goal, "it stopped early", run_dir)
    _require(len(steps) == summary["episodes"], "episodes are missing or extra", run_dir)
    _require(steps == sorted(set(steps)), "episodes are repeated", run_dir)
    _require(not _mid_write(run_dir), "a half-written checkpoint is left", run_dir)
    exarl_lite.Policy.load(run_dir).act([0.0] * 4)


def _require(condition: bool, problem: str, place: Path) -> None:
    if not condition:
        output = (place / "output").read_text() if (place / "output").exists() else ""
        raise AssertionError(f"In {place}, {problem}.\n{output[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-run", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kills = []
    folder = Path(tempfile.mkdtemp(prefix="faults-"))  # kept if a check fails
    for kill in campaign(options.kills, options.per_run, options.seed, folder):
        kills.append(kill)
        print(len(kills), *kill, file=sys.stderr, flush=True)
    shutil.rmtree(folder)

    def tally(field: str) -> str:
        counts = Counter(getattr(kill, field) for kill in kills)
        return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))

    rows = [
        *((field, tally(field)) for field in ("agent", "workflow", "role", "moment")),
        ("left a checkpoint half written", sum(kill.mid_write for kill in kills)),
        (
            "longest from a kill until no process was left",
            f"{max(k.seconds_to_end for k in kills):.1f} s",
        ),
    ]
    verdict = "None hung or left a process behind, and every resume opened and finished."
    publish(
        "cluster.md",
        "faults",
        f"{table((f'{len(kills)} kills, seed {options.seed}', ''), rows)}\n\n{verdict}",
    )


if __name__ == "__main__":
    main()
