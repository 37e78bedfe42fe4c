"""From the command to a good policy, beside the peers, on one core."""

from __future__ import annotations

import compileall
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.reporting import PEER_PYTHON, ROOT, pin_to_one_core, publish, table, verdict

SEEDS, FIRST_SEED = range(5), 100


class Race(NamedTuple):
    config: str  # ours, in examples/
    budget: int  # env steps
    peers: dict[str, tuple[str, ...]]  # by name: its module and arguments
    target: float  # our time over the fastest peer's
    beside: Mapping[str, float] = {}  # peers that are not among those, each with its own target


RACES = {
    "time to learn": Race(
        "no_velocity.json",
        100_000,
        {"RecurrentPPO": ("peer_work", "reach_475", "sb3_contrib")},
        1 / 3,
    ),
    "swing up": Race(
        "pendulum.json",
        20_000,
        {
            "SBX": ("peer_work", "swing_up", "sbx"),
            "Stable-Baselines3": ("peer_work", "swing_up", "stable_baselines3"),
            "RLtools": ("rltools_work",),
        },
        1 / 3,
        beside={"RLtools": 4},
    ),
}


def timed(*command: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - started, done.stdout


def ours(seed: int, race: Race = RACES["time to learn"]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--seed", seed, "--output_dir", folder, "--total_steps", race.budget
        config = f"examples/{race.config}"
        seconds, _ = timed(sys.executable, "-m", "driver", "--config", config, *flags)
        summary = json.loads(Path(folder, "EXP000/RUN000/summary.json").read_text())
    return seconds, summary["env_steps"]


def theirs(seed: int, module: str, *arguments: str) -> tuple[float, int]:
    seconds, printed = timed(PEER_PYTHON, "-m", f"benchmarks.speeds.{module}", *arguments, seed)
    return seconds, int(printed.split()[-1])


def compare(name: str) -> None:
    race = RACES[name]
    # Ours and RLtools keep what they compile, so each side has one run that is not counted.
    first, _ = ours(FIRST_SEED, race)
    for peer in race.peers.values():
        theirs(FIRST_SEED, *peer)
    by_seed = [[ours(x, race), *(theirs(x, *peer) for peer in race.peers.values())] for x in SEEDS]
    rows, medians = [], {}
    for side, runs in zip(("ours", *race.peers), zip(*by_seed, strict=True), strict=True):
        medians[side] = median(seconds if n < race.budget else math.inf for seconds, n in runs)
        times = ", ".join(f"{seconds:.1f}" for seconds, _ in runs)
        steps = (f"{n / 1000:.0f}k" if n < race.budget else "not reached" for _, n in runs)
        rows.append((side, f"**{medians[side]:.1f}**", times, ", ".join(steps)))
    fastest = min(race.peers.keys() - set(race.beside), key=medians.__getitem__)
    share = medians["ours"] / medians[fastest]
    header = "", "median seconds", "seeds 0, 1, 2, 3, 4", "their steps"
    note = f"Ours takes **{share:.2f}** of the time of {fastest}."
    for peer, target in race.beside.items():
        times_as_long = medians["ours"] / medians[peer]
        note += f" It takes **{times_as_long:.1f}** times as long as {peer}."
        print(f"At most {target} times {peer}: {verdict(times_as_long <= target)}")
    note += f" Our run before these, which had to compile, took {first:.0f} seconds."
    publish("speed.md", name, f"{table(header, rows)}\n\n{note}")
    print(f"At most {race.target:.2f} of the time: {verdict(share <= race.target)}")


if __name__ == "__main__":
    pin_to_one_core()
    compileall.compile_dir(ROOT / "exarl_lite", quiet=1)  # as pip has done for the peers
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EXARL_LITE_CACHE"] = cache
        for name in sys.argv[1:] or RACES:
            compare(name)
