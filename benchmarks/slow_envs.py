"""A task with a step of a given cost. Run as a module, it trains by the settings in its JSON."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium

import exarl_lite
from exarl_lite.workflows.learner_loop import LearnerLoop


class Slow(gymnasium.Wrapper):
    """It sleeps, or keeps its core busy. With `log`, it leaves its steps' times and its memory."""

    def __init__(
        self, seconds: float, busy: bool = False, log: str | None = None, task: str = "CartPole-v1"
    ) -> None:
        super().__init__(gymnasium.make(task, disable_env_checker=True))
        self._seconds, self._busy, self._log = seconds, busy, log
        self._times: list[float] = []

    def step(self, action: Any) -> Any:
        if self._log:
            self._times.append(time.monotonic())
        if self._busy:
            until = time.thread_time() + self._seconds
            while time.thread_time() < until:
                pass
        else:
            time.sleep(self._seconds)
        return self.env.step(action)

    def close(self) -> None:
        if self._log:
            Path(self._log, f"times-{os.getpid()}-{id(self)}.json").write_text(
                json.dumps(self._times)
            )
            memory = Path("/proc/self/smaps_rollup").read_text()
            Path(self._log, f"memory-{os.getpid()}").write_text(memory)


def _note_the_first_update(path: Path) -> None:
    """The logs have a row only every few seconds."""
    learn = LearnerLoop._learn

    def noting(loop: LearnerLoop) -> None:
        learn(loop)
        if loop._learner.updates:
            path.write_text(str(time.monotonic()))
            LearnerLoop._learn = learn

    LearnerLoop._learn = noting


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    _note_the_first_update(Path(settings["output_dir"], "first-update"))
    exarl_lite.train(**settings)
