"""What `train` returns."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The run's folder, and the main figures of its `summary.json`."""

    run_dir: Path
    env_steps: int
    episodes: int
    updates: int
    seconds: float
    steps_per_second: float
    eval_return: float | None  # None with evaluation off, or after a stop by signal
    stop_reason: str
    world_size: int


def result_from(summary: dict[str, Any]) -> TrainResult:
    values = {field.name: summary[field.name] for field in fields(TrainResult)}
    return TrainResult(run_dir=Path(values.pop("run_dir")), **values)
