"""What a rank costs while it waits. Actors wait in lockstep for one whose step takes long."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium

from benchmarks.reporting import ROOT, mpiexec, publish, verdict

RANKS, SETTLING, SECONDS = 8, 5, 20


class OneIsSlow(gymnasium.Wrapper):
    """The first to take a step stays in it until the measurement is over."""

    def __init__(self, folder: str) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._folder = Path(folder)

    def step(self, action):
        try:
            (self._folder / "slow").mkdir()
        except FileExistsError:
            return self.env.step(action)
        time.sleep(SETTLING + SECONDS + 1)
        return self.env.step(action)


def _seconds_by_rank(folder: str) -> dict[int, float]:
    """Of the processor, in all threads of each rank of the run that writes to `folder`."""
    used = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            words = (process / "cmdline").read_text().split("\0")
            if folder in words and words[0] == sys.executable:
                stats = (x.read_text() for x in process.glob("task/*/schedstat"))
                used[int(process.name)] = sum(int(x.split()[0]) for x in stats) / 1e9
    return used


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = (
            *(*mpiexec(RANKS), sys.executable, "-m", "driver", "--agent", "A3C", "--quiet"),
            *("--env", "benchmarks.speeds.scaling.waiting:OneIsSlow", "--total_steps", "1"),
            *("--env_kwargs", json.dumps({"folder": folder}), "--eval_episodes", "0"),
        )
        with subprocess.Popen([*command, "--output_dir", folder], cwd=ROOT) as job:
            while not Path(folder, "slow").exists() and job.poll() is None:
                time.sleep(0.2)
            time.sleep(SETTLING)
            before = _seconds_by_rank(folder)
            time.sleep(SECONDS)
            after = _seconds_by_rank(folder)
    assert len(before) == RANKS
    learner, *actors = ((after[x] - before[x]) / SECONDS for x in sorted(before))
    print(f"At most 0.3% of a core: {verdict(max(learner, *actors) <= 0.003)}")
    text = f"A waiting actor takes at most **{max(actors):.2%}** of a core"
    publish("speed.md", "waiting", f"{text}, and a waiting learner **{learner:.2%}**.")


if __name__ == "__main__":
    main()
