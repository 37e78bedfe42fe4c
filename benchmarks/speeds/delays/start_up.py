"""From the command to the first update, in a second run, beside the previous release."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.reporting import ROOT, check_out, pin_to_one_core, publish, spread, table, verdict

RELEASE, PAIRS, TARGET = "1827fb7", 5, 0.5
RUNS = {
    "SAC, LSTM": "--agent SAC --model_type LSTM --env Pendulum-v1",
    "DQN, LSTM": "--agent DQN --model_type LSTM",
    "DQN, MLP": "--agent DQN",
}
_UNTIL_THE_FIRST_UPDATE = """
import os
from driver.main import run
from exarl_lite.workflows.learner_loop import LearnerLoop

def learn_and_exit(loop, learn=LearnerLoop._learn):
    learn(loop)
    if loop._learner.updates:
        os._exit(0)

LearnerLoop._learn = learn_and_exit
run()
os._exit(1)"""


def seconds(tree: Path, flags: str, folder: str) -> float:
    command = [sys.executable, "-c", _UNTIL_THE_FIRST_UPDATE, *flags.split(), "--quiet"]
    own = {"PYTHONPATH": str(tree), "TMPDIR": folder, "EXARL_LITE_CACHE": f"{folder}/cache"}
    started = time.perf_counter()
    subprocess.run([*command, "--output_dir", folder], cwd=tree, env=os.environ | own, check=True)
    return time.perf_counter() - started


def compare(title: str, backend: str, then: Path) -> tuple[str, ...]:
    flags = f"{RUNS[title]} --backend {backend}"
    with tempfile.TemporaryDirectory() as folder:
        first = seconds(ROOT, flags, folder)
        pairs = [[seconds(tree, flags, folder) for tree in (ROOT, then)] for _ in range(PAIRS)]
    ratios = [now / before for now, before in pairs]
    times = (f"{x:.1f}" for x in (first, *map(median, zip(*pairs, strict=True))))
    row = title, backend, *times, spread(ratios, ".2f")
    print(*row, f"At most {TARGET}: {verdict(median(ratios) <= TARGET)}", flush=True)
    return row


def main() -> None:
    pin_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        check_out(RELEASE, then := Path(folder))
        for tree in (ROOT, then):
            for package in ("exarl_lite", "driver"):
                compileall.compile_dir(tree / package, quiet=1)
        rows = [compare(x, backend, then) for x in RUNS for backend in ("tensorflow", "jax")]
    header = "agent", "backend", "first run, s", "later runs, s", f"{RELEASE}, s"
    publish("speed.md", "start-up", table((*header, f"later runs / {RELEASE}"), rows))


if __name__ == "__main__":
    main()
