"""Whether a run that goes on ten times as long takes more memory, or slows down."""

from __future__ import annotations

import tempfile
import time
from statistics import median

import exarl_lite
from benchmarks.reporting import pin_to_one_core, publish, table
from exarl_lite.run.output.summary_file import peak_memory_mb

TENTH, CAPACITY = 15_000, 5000


def yardstick() -> float:
    """Seconds for fixed work, by which the machine's own drift is divided out."""
    started = time.perf_counter()
    sum(str(number) < "5" for number in range(100_000))
    return time.perf_counter() - started


def main() -> None:
    pin_to_one_core()
    samples, last = [], [0, 0.0]

    def sample(event: exarl_lite.Event) -> None:
        if event.kind == "metrics":
            rate = (event.env_steps - last[0]) / (time.perf_counter() - last[1])
            samples.append((event.env_steps, peak_memory_mb(), rate, rate * yardstick()))
            last[:] = event.env_steps, time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        run = {"total_steps": 10 * TENTH, "buffer_capacity": CAPACITY, "checkpoint_interval": 2}
        exarl_lite.train(
            **run, eval_episodes=1, n_steps=100, output_dir=folder, quiet=True, callbacks=sample
        )
    spans = {
        f"{CAPACITY:,} to {TENTH:,}": (CAPACITY, TENTH),
        f"{9 * TENTH:,} to {10 * TENTH:,}": (9 * TENTH, 10 * TENTH),
    }
    rows, first = [], None
    for name, (start, end) in spans.items():
        _, memory, rates, steady = zip(*(x for x in samples if start < x[0] <= end), strict=True)
        first = first or median(steady)
        rows.append(
            (name, f"{max(memory):,.1f}", f"{median(rates):,.0f}", f"{median(steady) / first:.2f}")
        )
    header = (
        "steps",
        "peak memory so far, MB",
        "steps/s",
        "speed, corrected for the machine's drift",
    )
    publish("speed.md", "long run", table(header, rows))


if __name__ == "__main__":
    main()
