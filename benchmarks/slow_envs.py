"""CartPole with a step of a given cost. Run as a module, it trains each plan in a JSON list."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium

import exarl_lite


class Slow(gymnasium.Wrapper):
    """It sleeps, or keeps its core busy. With `log`, it leaves the time of each step there."""

    def __init__(
        self, seconds: float, busy: bool = False, log: str | None = None, never_falls: bool = False
    ) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self._seconds, self._busy, self._log = seconds, busy, log
        if never_falls:
            self.unwrapped.theta_threshold_radians = self.unwrapped.x_threshold = float("inf")
        self._times: list[float] = []

    def step(self, action: Any) -> Any:
        if self._busy:
            until = time.thread_time() + self._seconds
            while time.thread_time() < until:
                pass
        else:
            time.sleep(self._seconds)
        if self._log:
            self._times.append(time.monotonic())
        return self.env.step(action)

    def close(self) -> None:
        if self._log:
            Path(self._log, f"times-{os.getpid()}-{id(self)}.json").write_text(
                json.dumps(self._times)
            )


if __name__ == "__main__":
    for settings in json.loads(sys.argv[1]):
        exarl_lite.train(**settings)
