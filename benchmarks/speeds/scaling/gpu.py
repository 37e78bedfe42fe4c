"""What needs a GPU and 16 cores: many actors, a large update, and a whole run. Prints a table."""

from __future__ import annotations

import argparse
import tempfile
import time
from statistics import median

import exarl_lite
from benchmarks.reporting import fresh_score, machine, table, verdict
from benchmarks.speeds import scaling
from benchmarks.speeds.parts import wide_r2d2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tensorflow", choices=("tensorflow", "jax"))
    parser.add_argument("--actors", type=int, default=15)
    parser.add_argument("--updates", type=int, default=50, help="how many to time")
    options = parser.parse_args()
    backend = {"backend": options.backend}

    plan = {"PPO": {"agent": "PPO", "envs_per_actor": 8, "time_limit": 25, **backend}}
    one, many = (
        scaling.run(n, plan, {"seconds": 0.001, "busy": True})["PPO"].rate
        for n in (1, options.actors)
    )
    rows = [
        (
            f"{options.actors} actors over 1, at 1 ms a step",
            f"{many / one:.1f}",
            f"12: {verdict(many / one >= 12)}",
        )
    ]

    for mixed in (False, True):
        learner, rollout = wide_r2d2(120, 512, **backend, mixed_precision=mixed)
        times = []
        for _ in range(1 + options.updates):
            started = time.perf_counter()
            learner.add(0, rollout)
            learner.learn()  # which samples, transfers, updates and fetches the new weights
            times.append(1000 * (time.perf_counter() - started))
        title = f"R2D2 update of 64 x 120 x 512{', mixed precision' * mixed}, ms"
        rows.append((title, f"{median(times[1:]):.1f}", f"15: {verdict(median(times[1:]) <= 15)}"))

    with tempfile.TemporaryDirectory() as folder:
        stop = {"target_return": 495, "eval_episodes": 20, "total_steps": 100_000}
        run = exarl_lite.train(
            agent="R2D2", **backend, **stop, num_gpus=1, output_dir=folder, quiet=True
        )
        score = fresh_score(run.run_dir)
    rows.append(
        ("R2D2 on CartPole-v1, fresh score", f"{score:.0f}", f"475: {verdict(score >= 475)}")
    )

    from exarl_lite.backend.interface import gpu_name

    print(table(("work", "measured", "target"), rows))
    print(f"\n{machine()} Backend: {options.backend}. GPU: {gpu_name() or 'NONE'}.")


if __name__ == "__main__":
    main()
