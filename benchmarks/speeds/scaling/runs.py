"""Training on an env of a given cost, timed by the env's own record of its steps."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.reporting import ROOT, mpiexec


class Outcome(NamedTuple):
    """Times are in seconds from the first step of any env."""

    steps: list[list[list[float]]]  # by process and env: when each step began
    first_update: float | None  # when it ended
    summary: dict[str, Any]
    own_memory: float  # MB of the largest actor at its end, with shared pages divided among users

    @property
    def times(self) -> list[float]:
        return [t for process in self.steps for env in process for t in env]


def run(actors: int, env_kwargs: dict[str, Any], **settings: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        plan = {"env": "benchmarks.slow_envs:Slow", "envs_per_actor": 1, "quiet": True}
        plan |= {"output_dir": name, "env_kwargs": env_kwargs | {"log": name}} | settings
        program = sys.executable, "-m", "benchmarks.slow_envs", json.dumps(plan)
        subprocess.run([*mpiexec(actors + 1), *program], cwd=ROOT, check=True)
        return _outcome(Path(name))


def _outcome(folder: Path) -> Outcome:
    by_process: dict[str, list[list[float]]] = {}
    for path in folder.glob("times-*"):
        if times := json.loads(path.read_text()):
            by_process.setdefault(path.name.split("-")[1], []).append(times)
    start = min(env[0] for process in by_process.values() for env in process)
    steps = [[[t - start for t in env] for env in process] for process in by_process.values()]
    update = folder / "first-update"
    summary = json.loads((folder / "EXP000/RUN000/summary.json").read_text())
    first_update = float(update.read_text()) - start if update.exists() else None
    sizes = re.findall(r"^Pss: +(\d+)", "".join(map(Path.read_text, folder.glob("memory-*"))), re.M)
    return Outcome(steps, first_update, summary, max(map(int, sizes)) / 1024)
