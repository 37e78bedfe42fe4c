"""The speed that `check` predicts, beside that of the very command that it prints."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.reporting import ROOT, mpiexec, publish, table, verdict

STEPS = {0.1: 30_000, 1: 10_000, 10: 1600}  # by the milliseconds of a step


def compare(milliseconds: float, ranks: int, folder: str) -> tuple[float, float]:
    env = {"seconds": milliseconds / 1000, "busy": milliseconds < 10}
    flags = ["--env", "benchmarks.slow_envs:Slow", "--env_kwargs", json.dumps(env)]
    flags += [
        "--total_steps",
        str(STEPS[milliseconds]),
        "--eval_episodes",
        "0",
        "--output_dir",
        folder,
    ]
    flags += ["--workflow", "async", "--quiet"]
    driver = [sys.executable, "-m", "driver"]
    asked = [*driver, "check", *flags, "--ranks", str(ranks), "--seconds", "2"]
    subprocess.run(asked, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    report = json.loads(Path(folder, "check.json").read_text())
    words = shlex.split(report["command"])
    launcher = mpiexec(ranks) if ranks > 1 else []
    subprocess.run([*launcher, *driver, *words[words.index("driver") + 1 :]], cwd=ROOT, check=True)
    summary = json.loads(Path(folder, "EXP000/RUN000/summary.json").read_text())
    return report["forecast_on_this_machine"]["steps_per_second"], summary["steps_per_second"]


def main() -> None:
    rows = []
    for milliseconds in STEPS:
        for ranks in (1, 3):
            with tempfile.TemporaryDirectory() as folder:
                predicted, measured = compare(milliseconds, ranks, folder)
            error = predicted / measured - 1
            speeds = f"{predicted:,.0f}", f"{measured:,.0f}"
            rows.append((f"{milliseconds} ms", ranks, *speeds, f"{error:+.0%}"))
            print(f"{milliseconds} ms, {ranks} ranks: within 25%: {verdict(abs(error) <= 0.25)}")
    header = "env step", "ranks", "predicted steps/s", "measured", "error"
    publish("check.md", "forecasts", table(header, rows))


if __name__ == "__main__":
    main()
