"""What needs a GPU and 16 cores: many actors, a large update, and whole runs. Prints a table."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import exarl_lite
from benchmarks.reporting import fresh_score, machine, mpiexec, table, verdict
from benchmarks.speeds.parts import wide_r2d2
from benchmarks.speeds.scaling.runs import run
from benchmarks.speeds.scaling.transports import pong
from benchmarks.workers import one_per_core
from exarl_lite.backend.startup import choose_backend, start_keras
from exarl_lite.config.cores import CORES

_SETTLED = 15  # the last seconds of a run, by which it has compiled
PONG = {"updates_per_step": 1 / 32, "batch_size": 128, "min_replay_size": 2000, "time_limit": 60}
_CARTPOLE = {"target_return": 495, "total_steps": 150_000}, 475
_PENDULUM = {"env": "Pendulum-v1", "target_return": -170, "total_steps": 20_000}, -200
_WITH_SLOTS = "benchmarks.choices.envs:Doors"
_DOORS = {"target_return": 1, "total_steps": 100_000}, 0.95
LEARNS = (
    *(({"agent": x}, _CARTPOLE) for x in ("DQN", "R2D2", "A3C", "PPO")),
    ({"agent": "R2D2", "model_type": "Memory"}, _CARTPOLE),
    ({"agent": "R2D2", "model_type": "Memory", "env": _WITH_SLOTS}, _DOORS),
    ({"agent": "R2D2", "mixed_precision": True}, _CARTPOLE),
    *(({"agent": x}, _PENDULUM) for x in ("SAC", "TD3", "DDPG", "ModelBased")),
)
BRIEF = {"ModelBased": {"env": "Pendulum-v1", "total_steps": 100}}
BRIEF |= {x: {"env": "Pendulum-v1", "total_steps": 700} for x in ("SAC", "TD3", "DDPG")}
BRIEF |= {x: {"total_steps": 1200} for x in ("DQN", "R2D2", "A3C", "PPO")}
_ON_GPU = {"num_gpus": 1, "quiet": True}
Rows = Iterator[tuple[str, str, str]]


def many_actors(options: argparse.Namespace) -> Rows:
    def rate(actors: int) -> float:
        settings = {"agent": "PPO", "workflow": "async", "envs_per_actor": 8, "eval_episodes": 0}
        env = {"seconds": 0.001, "busy": True}
        times = run(actors, env, **settings, time_limit=40, backend=options.backend).times
        since = max(times) - _SETTLED
        return sum(t > since for t in times) / _SETTLED

    ratio = rate(options.actors) / rate(1)
    title = f"PPO, {options.actors} actors over 1, at 1 ms a step"
    yield title, f"{ratio:.1f}", f"12: {verdict(ratio >= 12)}"


def atari(options: argparse.Namespace) -> Rows:
    """Whole runs, compiling included."""
    settings = PONG | {"workflow": "async", "backend": options.backend}
    runs = (pong(launcher, **settings) for launcher in ((), mpiexec(options.actors)))
    one, many = (x["env_steps"] / x["seconds"] for x in runs)
    title = f"Pong, {options.actors - 1} actors over one process, an update of 128 in 32 steps"
    yield title, f"{many:.0f} / {one:.0f} = {many / one:.1f}", f"4: {verdict(many / one >= 4)}"


def large_update(options: argparse.Namespace) -> Rows:
    for mixed in (False, True):
        learner, rollout = wide_r2d2(120, 512, backend=options.backend, mixed_precision=mixed)
        times = []
        for _ in range(1 + options.updates):
            started = time.perf_counter()
            learner.add(0, rollout)
            learner.learn()  # which samples, transfers, updates and fetches the new weights
            times.append(1000 * (time.perf_counter() - started))
        title = f"R2D2 update of 64 x 120 x 512{', mixed precision' * mixed}, ms"
        yield title, f"{median(times[1:]):.1f}", f"15: {verdict(median(times[1:]) <= 15)}"


def _fresh_score(settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        done = exarl_lite.train(**settings, output_dir=folder, eval_episodes=20, **_ON_GPU)
        return fresh_score(done.run_dir)


def learning(options: argparse.Namespace) -> Rows:
    runs = [task | own | {"backend": options.backend} for own, (task, _) in LEARNS]
    with one_per_core() as pool:
        for (own, (_, mark)), score in zip(LEARNS, pool.map(_fresh_score, runs), strict=True):
            yield f"{_title(own)}: fresh score", f"{score:.3g}", f"{mark}: {verdict(score >= mark)}"


def _failure(settings: dict[str, Any]) -> str | None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            done = exarl_lite.train(**settings, output_dir=folder, eval_episodes=0, **_ON_GPU)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if done.updates else "It made no update."


def every_model(options: argparse.Namespace) -> Rows:
    """XLA's faults on a GPU depend on the program, so each agent runs briefly with each model."""
    pairs = [{"agent": x, "model_type": y} for x in BRIEF for y in ("MLP", *CORES)]
    pairs.remove({"agent": "R2D2", "model_type": "MLP"})  # it needs memory
    pairs += [{"agent": x, "model_type": "Memory", "env": _WITH_SLOTS} for x in ("R2D2", "PPO")]
    runs = [BRIEF[x["agent"]] | x | {"backend": options.backend} for x in pairs]
    ran = 0
    with one_per_core() as pool:
        for pair, failure in zip(pairs, pool.map(_failure, runs), strict=True):
            if failure:
                print(f"{_title(pair)}: {failure}", file=sys.stderr, flush=True)
            ran += not failure
    yield (
        "pairs of agent and model that train",
        f"{ran}",
        f"{len(runs)}: {verdict(ran == len(runs))}",
    )


def _title(settings: dict[str, Any]) -> str:
    return ", ".join(x if y is True else y.rpartition(":")[2] for x, y in settings.items())


def main() -> None:
    parts = {x.__name__: x for x in (many_actors, atari, large_update, learning, every_model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backend", default="tensorflow", choices=("tensorflow", "jax"))
    parser.add_argument("--actors", type=int, default=15)
    parser.add_argument("--updates", type=int, default=50, help="how many to time")
    options = parser.parse_args()
    print(table(("work", "measured", "target"), []))
    for name in options.parts:
        for row in parts[name](options):
            print(f"| {' | '.join(row)} |", flush=True)

    choose_backend(options.backend)
    start_keras()
    from exarl_lite.backend.interface import gpu_name

    print(f"\n{machine()} Backend: {options.backend}. GPU: {gpu_name() or 'NONE'}.")


if __name__ == "__main__":
    main()
