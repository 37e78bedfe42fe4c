"""An exchange with a solver beside a bare pipe's, and the C policy beside `Policy.act`."""

from __future__ import annotations

import os
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.reporting import ROOT, pin_to_one_core, publish, spread, table, verdict

ROUNDS, CALLS = 9, 10_000
ASKED, ANSWERED = 4 + 2 * 8, 16 + 8 + 8 * 8  # bytes


def build(program: Path, *words: str | Path) -> Path:
    source, include = Path(__file__).with_suffix(".c"), ROOT / "exarl_lite" / "include"
    subprocess.run(["cc", "-O2", "-I", include, source, *words, "-o", program, "-lm"], check=True)
    return program


def seconds(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=CALLS) / CALLS


def exchanges(folder: Path) -> list[tuple[float, float]]:
    import numpy as np

    from exarl_lite import Solver

    program, action, asked = build(folder / "solver"), np.zeros(2), bytes(ASKED)
    with (
        Solver([program], logs=folder) as env,
        subprocess.Popen([program, "echo"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as echo,
    ):
        assert echo.stdin and echo.stdout
        to_echo, from_echo = echo.stdin.fileno(), echo.stdout.fileno()
        env.reset(seed=1)

        def bare() -> None:
            os.write(to_echo, asked)
            os.read(from_echo, ANSWERED)

        return [(seconds(lambda: env.step(action)), seconds(bare)) for _ in range(ROUNDS)]


def actions(folder: Path) -> list[tuple[float, float]]:
    import numpy as np

    import exarl_lite
    from exarl_lite.tools.export.command import export_run

    model = {"model_type": "LSTM", "dense": [64], "lstm_layers": [64], "head_dense": [64]}
    run = exarl_lite.train(agent="PPO", **model, total_steps=1, output_dir=folder, quiet=True)
    export_run(run.run_dir, "c", folder)
    program = build(folder / "policy", "-DPOLICY", "-I", folder, folder / "policy.c")
    policy, observation = exarl_lite.Policy.load(run.run_dir), np.ones(4, np.float32)
    return [
        (seconds(lambda: policy.act(observation)), float(subprocess.check_output([program])))
        for _ in range(ROUNDS)
    ]


def main() -> None:
    pin_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        measured = {
            "`Solver.step` / a bare pipe": exchanges(Path(folder)),
            "`Policy.act` / `policy_act` in C": actions(Path(folder)),
        }
    ratios = [[first / second for first, second in pairs] for pairs in measured.values()]
    lines = [
        (name, " / ".join(f"{1e6 * median(x):.1f}" for x in zip(*pairs)), spread(own, ".1f"))  # noqa: B905
        for (name, pairs), own in zip(measured.items(), ratios, strict=True)
    ]
    publish("speed.md", "native", table(("work", "microseconds", "ratio"), lines))
    print(f"An exchange costs at most 3 times a bare pipe's: {verdict(median(ratios[0]) <= 3)}.")
    print(f"The C policy is at least 5 times as fast: {verdict(median(ratios[1]) >= 5)}.")


if __name__ == "__main__":
    main()
