"""How long an evaluation takes on eight actors, beside the same on one."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.reporting import ROOT, mpiexec, publish, table, verdict

ACTORS, EPISODES, STEPS, SECONDS = 8, 16, 25, 0.02


def seconds_per_evaluation(actors: int) -> dict[str, float]:
    """By workflow: from the first step of the two closing evaluations to the last, halved."""
    common = {"agent": "A3C", "env": "benchmarks.speeds.slow_envs:Slow", "envs_per_actor": 1}
    common |= {"total_steps": 1, "eval_episodes": EPISODES, "n_steps": STEPS, "quiet": True}
    with tempfile.TemporaryDirectory() as name:
        folders = {workflow: Path(name, workflow) for workflow in ("sync", "async")}
        plans = [
            common
            | {"workflow": workflow, "output_dir": str(folder)}
            | {"env_kwargs": {"seconds": SECONDS, "log": str(folder), "never_falls": True}}
            for workflow, folder in folders.items()
        ]
        program = sys.executable, "-m", "benchmarks.speeds.slow_envs", json.dumps(plans)
        subprocess.run([*mpiexec(actors + 1), *program], cwd=ROOT, check=True)
        return {workflow: _span(folder) / 2 for workflow, folder in folders.items()}


def _span(folder: Path) -> float:
    by_process: dict[str, list[list[float]]] = {}
    for path in folder.glob("times-*"):
        by_process.setdefault(path.name.split("-")[1], []).append(json.loads(path.read_text()))
    times = [t for envs in by_process.values() for t in max(envs)]  # of the env that began last
    assert len(times) == 2 * EPISODES * STEPS
    return max(times) - min(times) + SECONDS


def main() -> None:
    one, many = map(seconds_per_evaluation, (1, ACTORS))
    rows = [
        (
            f"`{x}`",
            f"{one[x]:.2f}",
            f"{many[x]:.2f}",
            f"**{many[x] / one[x]:.2f}**",
            verdict(many[x] <= one[x] / 4),
        )
        for x in one
    ]
    header = "workflow", "seconds on 1 actor", f"on {ACTORS}", "ratio", "at most 0.25"
    publish("speed.md", "evaluation", table(header, rows))


if __name__ == "__main__":
    main()
