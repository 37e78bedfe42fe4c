"""The time and memory in which a log of a million rows and 30 columns becomes demonstrations."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.reporting import pin_to_one_core, publish, spread, table, verdict
from benchmarks.speeds.log_reading import cases

MOST_SECONDS, MOST_BYTES = 20, 1e9
RUNS = 5


def main() -> None:
    pin_to_one_core()
    rows = []
    for name, case in cases.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            # A new process for each job, so that its peak of memory is its own.
            with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                path = pool.apply(cases.write, (Path(folder), case))
                runs = [pool.apply(cases.measure, (path, case)) for _ in range(RUNS)]
            size = f"{path.stat().st_size / 1e6:.0f}"
        walls, processors, peaks = zip(*runs, strict=True)
        seconds = spread(walls, ".1f"), f"{statistics.median(processors):.1f}"
        met = verdict(max(walls) < MOST_SECONDS and max(peaks) < MOST_BYTES)
        rows.append((name, size, *seconds, f"**{max(peaks) / 1e6:.0f}**", met))
    header = ("log", "file, MB", "seconds", "processor seconds", "peak memory, MB", "20 s and 1 GB")
    text = table(header, rows)
    if (load := os.getloadavg()[0]) > (os.cpu_count() or 1):
        text += (
            f"\n\nOther programs shared the machine (load average {load:.0f}), so much of the time "
            "on the clock was spent waiting for a core."
        )
    publish("log_files.md", "log reading", text)


if __name__ == "__main__":
    main()
