"""Pong's warm-up, with its large weights and rollouts, on 3 ranks beside one process."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.reporting import ROOT, mpiexec, publish, spread, table, verdict

ROUNDS, STEPS = 3, 6000
# With these flags Open MPI moves a large message in pieces, as it does over TCP.
_OPEN_MPI = (
    *(str(Path(sys.prefix, "openmpi/bin/mpiexec")), "--allow-run-as-root", "--oversubscribe"),
    *("--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
    *("--mca", "smsc", "^cma", "-n", "3"),
)
_NAMESPACES = 'source scripts/checks/namespaces.sh; across "$a_address:1,$b_address:2" 3 "$@"'


def pong(launcher: Sequence[str], **settings: object) -> dict[str, float]:
    """The summary of a run of `examples/pong.json`."""
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"config": "examples/pong.json", "output_dir": folder, "eval_episodes": 0}
        flags = [x for key, value in settings.items() for x in (f"--{key}", str(value))]
        command = *launcher, sys.executable, "-m", "driver", *flags, "--quiet"
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "EXP000/RUN000/summary.json").read_text())


def _rate(launcher: Sequence[str], workflow: str = "sync") -> float:
    summary = pong(launcher, workflow=workflow, total_steps=STEPS)
    return summary["env_steps"] / summary["seconds"]


def main() -> None:
    launchers = {"MPICH": mpiexec(3), "Open MPI, in pieces": _OPEN_MPI}
    if os.geteuid() == 0 and shutil.which("ip"):
        launchers["MPICH over TCP, between two namespaces"] = "bash", "-c", _NAMESPACES, "bash"
    else:
        print("TCP between two namespaces is left out: it needs root and iproute2.")
    alone, ratios = [], {name: [] for name in launchers}
    for _ in range(ROUNDS):
        alone.append(_rate(()))
        for name, launcher in launchers.items():
            ratios[name].append(_rate(launcher) / alone[-1])
    for name, values in ratios.items():
        print(f"{name}: at least 1.3 times one process: {verdict(median(values) >= 1.3)}")
    rows = [(name, spread(values, ".2f")) for name, values in ratios.items()]
    text = f"One process takes {spread(alone, ',.0f')} steps a second."
    publish("speed.md", "transports", f"{table(('3 ranks', 'times one process'), rows)}\n\n{text}")


if __name__ == "__main__":
    main()
