"""Counts the simulator steps of a process. No env takes one that has not been counted."""

from __future__ import annotations

import math

from exarl_lite.envs.info import Totals


class OutOfSteps(BaseException):
    """A step would pass the limit. This is not an `Exception`, so it never counts as a crash."""


class Meter:
    """All the envs of an actor or a command share one meter. A step that fails counts too."""

    def __init__(self, limit: float | None = None) -> None:
        self.steps = 0
        self.limit = math.inf if limit is None else limit
        self.info: Totals = {}  # summed over the steps since it was last replaced

    @property
    def left(self) -> float:
        return self.limit - self.steps

    def allow(self, steps: int | None) -> None:
        self.limit = math.inf if steps is None else self.steps + steps
