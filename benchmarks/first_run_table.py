"""From the command to CartPole-v1's threshold, by the wall clock, one run at a time."""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.reporting import ROOT, fresh_score, publish, table

LIMIT = 120
LAYOUTS = {
    "one process": [],
    "3 ranks, `sync`": ["-n", "3", "--workflow", "sync"],
    "3 ranks, `async`": ["-n", "3", "--workflow", "async"],
}


def run(model: str, layout: list[str], seed: int) -> tuple[float, bool, float, float]:
    """Seconds, whether it reached the threshold, the summary's score and the loaded policy's."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(ROOT / "scripts/train"), *layout, "--agent", "DQN", "--model_type", model]
        command += ["--seed", str(seed), "--output_dir", folder, "--quiet"]
        started = time.monotonic()
        subprocess.run(command, cwd=ROOT, check=True)
        seconds = time.monotonic() - started
        run_dir = Path(folder, "EXP000", "RUN000")
        summary = json.loads((run_dir / "summary.json").read_text())
        reached = summary["stop_reason"] == "target_return" and seconds <= LIMIT
        return seconds, reached, summary["eval_return"], fresh_score(run_dir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    seeds = parser.parse_args().seeds
    rows = []
    for model, (name, layout) in itertools.product(("LSTM", "MLP"), LAYOUTS.items()):
        seconds, reached, said, scored = zip(*(run(model, layout, s) for s in seeds), strict=True)
        times = f"**{median(seconds):.0f}** ({', '.join(f'{s:.0f}' for s in seconds)})"
        scores = ", ".join(f"{a:.0f} / {b:.0f}" for a, b in zip(said, scored, strict=True))
        rows.append((model, name, f"{sum(reached)} of {len(seeds)}", times, scores))
        print(*rows[-1], sep="  ", flush=True)
    header = (
        "model",
        "layout",
        f"stopped at 475 within {LIMIT} s",
        f"seconds: median (seeds {', '.join(map(str, seeds))})",
        "`eval_return` / loaded policy on 100 episodes",
    )
    publish("speed.md", "first run", table(header, rows))


if __name__ == "__main__":
    main()
