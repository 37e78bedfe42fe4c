"""This project beside Stable-Baselines3: the same work on the same core, taking turns."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from statistics import median

from benchmarks.reporting import ROOT, publish, table

PEER_PYTHON = ROOT / "benchmarks/.venv/bin/python"
COMPARISONS = {
    "dqn": ("plain DQN, env steps per second", "Stable-Baselines3"),
    "act": ("one action from an LSTM of 64, per second", "sb3-contrib"),
}


def measure(work: str, folder: str) -> float:
    python = PEER_PYTHON if work.startswith("peer") else sys.executable
    command = [str(python), str(ROOT / "benchmarks/speed_work.py"), work, folder]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def spread(values: Sequence[float], form: str) -> str:
    return f"**{median(values):{form}}** ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the children inherit the one core

    rows, loads = [], []
    with tempfile.TemporaryDirectory() as folder:
        measure("our_policy", folder)
        for _ in rounds:
            started = time.perf_counter()
            measure("our_load", folder)
            loads.append(time.perf_counter() - started)
        for work, (title, peer) in COMPARISONS.items():
            pairs = [
                [measure(f"{side}_{work}", folder) for side in ("our", "peer")] for _ in rounds
            ]
            ours, theirs = zip(*pairs, strict=True)
            ratios = spread([a / b for a, b in pairs], ".1f")
            rows.append((title, spread(ours, ",.0f"), f"{peer}: {spread(theirs, ',.0f')}", ratios))
    peers = ", ".join((ROOT / "benchmarks/peers.txt").read_text().replace("==", " ").splitlines())
    publish(
        "speed.md",
        "peers",
        f"{table(('work', 'exarl_lite', 'peer', 'ratio'), rows)}\n\n"
        f"Seconds for a new process to start, load that policy, act once and exit: "
        f"{spread(loads, '.2f')}.\n\nMedians of {len(rounds)} rounds, with their range. "
        f"Peers: {peers}.",
    )


if __name__ == "__main__":
    main()
