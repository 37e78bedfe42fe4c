"""Steps per second beside the peers: the same work on the same core, taking turns."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from statistics import median
from typing import NamedTuple

from benchmarks.reporting import PEER_PYTHON, ROOT, pin_to_one_core, publish, spread, table, verdict

ROUNDS = 15
PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX", "sb3_contrib": "sb3-contrib"}


class Comparison(NamedTuple):
    title: str
    peers: tuple[str, ...]  # the ratio is to the fastest of these
    target: float


COMPARISONS = {
    "dqn_64": Comparison("DQN, 64 updates every 64 steps", ("sbx", "stable_baselines3"), 3),
    "dqn_1": Comparison("DQN, 1 update every step", ("sbx", "stable_baselines3"), 3),
    "a2c": Comparison("A2C", ("stable_baselines3",), 3),
    "ppo": Comparison("PPO", ("sbx", "stable_baselines3"), 3),
    "ppo_lstm": Comparison("PPO with an LSTM of 64", ("sb3_contrib",), 12),
    "ppo_copies": Comparison("PPO on 256 copies in NumPy", ("sbx", "stable_baselines3"), 3),
    "sac_64": Comparison("SAC, 64-64, batches of 64", ("sbx", "stable_baselines3"), 2),
    "sac_256": Comparison("SAC, 256-256, batches of 256", ("sbx", "stable_baselines3"), 2),
    "act": Comparison("one action from an LSTM of 64", ("sb3_contrib",), 10),
}


def take_turns(
    commands: dict[str, list[str]], rounds: int = ROUNDS
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each side's seconds of warm-up, and its rate in each round."""
    with contextlib.ExitStack() as stack:
        workers, warm_ups = {}, {}
        for name, command in commands.items():
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "text": True,
                "bufsize": 1,
            }
            workers[name] = stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
            warm_ups[name] = float(workers[name].stdout.readline())
        rates: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                worker.stdin.write("go\n")
                rates[name].append(float(worker.stdout.readline()))
    return warm_ups, rates


def compare(work: str, folder: str) -> tuple[str, ...]:
    title, peers, target = COMPARISONS[work]
    backends = ("tensorflow",) if work == "act" else ("tensorflow", "jax")
    ours = {
        b: [sys.executable, "-m", "benchmarks.speeds.our_work", work, b, folder] for b in backends
    }
    theirs = {p: [str(PEER_PYTHON), "-m", "benchmarks.speeds.peer_work", work, p] for p in peers}
    warm_ups, rates = take_turns(ours | theirs)
    fastest = max(peers, key=lambda peer: median(rates[peer]))
    ratios = {b: [a / b for a, b in zip(rates[b], rates[fastest], strict=True)] for b in backends}
    row = (
        title,
        spread(rates["tensorflow"], ",.0f"),
        "; ".join(f"{PEERS[peer]} {spread(rates[peer], ',.0f')}" for peer in peers),
        spread(ratios["tensorflow"], ".1f"),
        spread(ratios["jax"], ".1f") if "jax" in ratios else "-",
        "-" if work == "act" else f"{warm_ups['tensorflow']:.1f} / {warm_ups[fastest]:.1f}",
    )
    print(*row, f"At least {target:g} times: {verdict(median(ratios['tensorflow']) >= target)}")
    return row


def main() -> None:
    """With names of COMPARISONS as arguments, it only prints those."""
    pin_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(work, folder) for work in sys.argv[1:] or COMPARISONS]
    if sys.argv[1:]:
        return
    header = "work", "ours, per second", "peers", "ratio to the faster"
    header += "ratio on JAX", "first 2,000 steps, s: ours / peer"
    versions = ", ".join(
        (ROOT / "benchmarks/peers.txt").read_text().replace("==", " ").splitlines()
    )
    note = f"Medians of {ROUNDS} rounds, with their range. Peers: {versions}."
    publish("speed.md", "peers", f"{table(header, rows)}\n\n{note}")


if __name__ == "__main__":
    main()
