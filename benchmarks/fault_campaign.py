"""Interrupts real runs, and checks that nothing hangs, lingers or is lost.

Each run is interrupted several times, and resumed with a new layout each time. After every
interruption a copy of its folder is also resumed to the end, in this process, and is checked.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import math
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
from benchmarks.reporting import RESULTS, ROOT, publish, table
from exarl_lite.policy import policy_files

DISCRETE = (("DQN", "MLP"), ("R2D2", "LSTM"), ("A3C", "GRU"), ("PPO", "MLP"), ("R2D2", "Memory"))
CONTINUOUS = (("SAC", "LSTM"), ("TD3", "MLP"), ("DDPG", "MLP"), ("PPO", "LSTM"), ("A3C", "MLP"))
_COPIES = {"env": "gymnasium:make_vec", "env_kwargs": {"id": "CartPole-v1", "num_envs": 3}}
_ROD = {"env": f"{ROOT}/examples/heat_rod.py:HeatRod", "process_per_env": 2}
ENVS: dict[str, tuple[dict[str, Any], Any]] = {  # each with its agents
    "Gymnasium": ({"envs_per_actor": 2}, DISCRETE),
    "solver": ({"env": "exarl_lite:Solver"}, CONTINUOUS),
    "vector": (_COPIES, DISCRETE),
    "PettingZoo": ({"env": f"{ROOT}/examples/ring.py:Ring"}, CONTINUOUS),
    "on 2 ranks": (_ROD | {"envs_per_actor": 1}, DISCRETE),
}
LAYOUTS = ((0, 1), (1, 1), (2, 1), (3, 1), (2, 2))  # actors and learners; with none, one process
CLOSED = "closed output"
WAYS = {"SIGKILL": 4, "SIGTERM": 1, "SIGHUP": 1, "SIGUSR2": 1, CLOSED: 1}  # with their weights
MOMENTS = {"starting": 1, "training": 5, "writing a checkpoint": 4}  # with their weights
SETTINGS = {
    "dense": [16],
    "lstm_layers": [16],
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
    "run_id": "run",
}
SECONDS_TO_END, SECONDS_TO_START, SECONDS_TO_PRINT = 40, 180, 6
STEPS_TO_FINISH = 300
PASSED = RESULTS / "faults"  # a file for each run that has passed all its checks
MARK = "FAULT_CAMPAIGN"  # in the environment of every process of a launch


class Interruption(NamedTuple):
    agent: str
    env: str
    workflow: str
    way: str
    role: str
    moment: str
    mid_write: bool  # it left a checkpoint half done
    seconds_to_end: float


def interrupted_run(number: int, count: int, place: Path) -> Iterator[Interruption]:
    """Its number seeds it, and chooses its agent, env and workflow."""
    rng = random.Random(number)
    turn, index = divmod(number, len(ENVS))
    env, (own, agents) = list(ENVS.items())[index]
    agent, model_type = agents[(turn + index) % len(agents)]
    workflow, group = ("sync", "async")[number % 2], own.get("process_per_env", 1)
    kind = {"agent": agent, "model_type": model_type, "workflow": workflow, "seed": number}
    settings = SETTINGS | own | kind
    if env == "solver":
        settings["env_kwargs"] = {"command": [_built_solver(place)]}
    (place / "learner_cfg.json").write_text(json.dumps(settings))
    run_dir = place / "results" / "EXP000" / "run"
    for _ in range(count):
        yield Interruption(agent, env, workflow, *_interrupt(place, run_dir, group, rng))
        copy = Path(shutil.copytree(run_dir, run_dir.with_name("copy")))
        goal, best = _goal(copy), _score(copy)
        exarl_lite.resume(copy, learner_procs=1, process_per_env=1, total_steps=goal, quiet=True)
        _check_finished(copy, goal, best)
        shutil.rmtree(copy)
    ranks, learners = _layout(group, rng)
    words = ("resume", run_dir, "--learner_procs", learners, "--total_steps", goal)
    with _launched(place, ranks, *words) as job:
        _require(job.wait(SECONDS_TO_START) == 0, "the last resume failed", place)
    _check_finished(run_dir, goal, best)


def _built_solver(folder: Path) -> str:
    source, include = ROOT / "examples/solvers/reactor.c", ROOT / "exarl_lite/include"
    program = str(folder / "reactor")
    subprocess.run(["cc", "-DTRAIN", "-I", include, source, "-o", program, "-lm"], check=True)
    return program


def _layout(group: int, rng: random.Random) -> tuple[int, int]:
    """Ranks, and how many of them learn."""
    actors, learners = rng.choice(LAYOUTS[group > 1 :])
    return learners + actors * group, learners


def _interrupt(
    place: Path, run_dir: Path, group: int, rng: random.Random
) -> tuple[str, str, str, bool, float]:
    ranks, learners = _layout(group, rng)
    moment, way = (rng.choices(list(x), list(x.values()))[0] for x in (MOMENTS, WAYS))
    victim, resumes = rng.randrange(ranks), run_dir.exists()
    if moment == "starting" and not resumes:  # there would be no run to resume
        moment = "training"
    if moment == "writing a checkpoint":
        victim = rng.randrange(learners)
    before, words = (
        _manifest(run_dir),
        (*("resume", run_dir) * resumes, "--learner_procs", learners),
    )
    with _launched(place, ranks, *words, piped=way == CLOSED) as job:

        def wait_until(condition: Callable[[], Any]) -> None:
            deadline = time.monotonic() + SECONDS_TO_START
            while not condition():
                _require(job.poll() is None, "the run ended by itself", place)
                _require(time.monotonic() < deadline, "the run made no progress", place)
                time.sleep(0.002)

        pid = job.pid
        if ranks > 1:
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
        best = _score(run_dir)
        if way == CLOSED:
            _close_output(job, place, alone=ranks == 1)
        with contextlib.suppress(ProcessLookupError):  # a launcher may not outlive its output
            os.kill(pid, signal.SIGTERM if way == CLOSED else signal.Signals[way])
        sent = time.monotonic()
        status = job.wait(SECONDS_TO_END)
        while _processes(place):
            _require(time.monotonic() < sent + SECONDS_TO_END, "a process lives on", place)
            time.sleep(0.05)
        seconds = time.monotonic() - sent
    if way == "SIGKILL":
        _require(status != 0, "the launcher reported success", place)
    elif moment != "starting" and (way != CLOSED or ranks == 1):
        _require(status == 0, f"{way} gave the status {status}", place)
        _check_saved(run_dir, place)
    _require(_score(run_dir) >= best, "the best policy is lost", place)
    role = "the only process" if ranks == 1 else "learner" if victim < learners else "actor"
    return way, role, moment, _mid_write(run_dir), seconds


def _close_output(job: subprocess.Popen[bytes], place: Path, *, alone: bool) -> None:
    """Waits until the run has tried to print. One process must go on."""
    assert job.stdout is not None
    job.stdout.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(SECONDS_TO_PRINT)
        _require(not alone, "a closed output ended the run", place)


@contextlib.contextmanager
def _launched(
    place: Path, ranks: int, *words: object, piped: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    launcher: list[object] = ["env", "--default-signal=HUP"]  # which nohup would have it ignore
    launcher += [Path(sys.executable).with_name("mpiexec"), "-n", ranks] * (ranks > 1)
    with (place / "output").open("ab") as output:
        job = subprocess.Popen(
            [str(word) for word in (*launcher, sys.executable, "-m", "driver", *words)],
            cwd=place,
            env={**os.environ, MARK: str(place)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else output,
            stderr=subprocess.STDOUT,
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


def _score(run_dir: Path) -> float:
    """Of the saved policy. Training goes on meanwhile, so it may be about to be replaced."""
    try:
        return policy_files.load_notes(run_dir / policy_files.FOLDER).get("score", -math.inf)
    except FileNotFoundError:
        return -math.inf


def _check_saved(run_dir: Path, place: Path) -> None:
    summary, steps = json.loads((run_dir / "summary.json").read_text()), _goal(run_dir)
    _require(summary["stop_reason"] == "signal", "it did not stop for the signal", place)
    _require(summary["env_steps"] + STEPS_TO_FINISH == steps, "its last steps are unsaved", place)


def _check_finished(run_dir: Path, goal: int, best: float) -> None:
    summary = json.loads((run_dir / "summary.json").read_text())
    with (run_dir / "episodes.csv").open(newline="") as file:
        steps = [int(row["env_steps"]) for row in csv.DictReader(file)]
    _require(summary["stop_reason"] == "total_steps", "it stopped otherwise", run_dir)
    _require(summary["env_steps"] >= goal, "it stopped early", run_dir)
    _require(len(steps) == summary["episodes"], "episodes are missing or extra", run_dir)
    _require(steps == sorted(steps), "episodes are repeated", run_dir)
    _require(not _mid_write(run_dir), "a half-written checkpoint is left", run_dir)
    _require(_score(run_dir) >= best, "the resume has lost the best policy", run_dir)
    exarl_lite.Policy.load(run_dir)


def _require(condition: bool, problem: str, place: Path) -> None:
    if not condition:
        output = (place / "output").read_text() if (place / "output").exists() else ""
        raise AssertionError(f"In {place}, {problem}.\n{output[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--per-run", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--missing", action="store_true", help="skip the runs that have passed")
    options = parser.parse_args()
    PASSED.mkdir(parents=True, exist_ok=True)
    done = []
    for number, first in enumerate(range(0, options.count, options.per_run), options.seed):
        count = min(options.per_run, options.count - first)
        record = PASSED / f"{number}-{count}.json"
        if not (options.missing and record.exists()):
            place = Path(tempfile.mkdtemp(prefix="faults-"))  # kept if a check fails
            passed = []
            for interruption in interrupted_run(number, count, place):
                passed.append(interruption)
                print(first + len(passed), *interruption, file=sys.stderr, flush=True)
            record.write_text(json.dumps(passed))
            shutil.rmtree(place)
        done += [Interruption(*fields) for fields in json.loads(record.read_text())]

    def counted(field: str) -> str:
        counts = Counter(getattr(x, field) for x in done)
        return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))

    longest = max(x.seconds_to_end for x in done)
    rows = [
        *((field, counted(field)) for field in Interruption._fields[:-2]),
        ("left a checkpoint half written", sum(x.mid_write for x in done)),
        ("longest until no process was left", f"{longest:.1f} s"),
    ]
    text = table((f"{len(done)} interruptions, seed {options.seed}", ""), rows)
    outcome = "None hung, left a process or lost the best policy, and every resume finished."
    publish("cluster.md", "faults", f"{text}\n\n{outcome}")


if __name__ == "__main__":
    main()
