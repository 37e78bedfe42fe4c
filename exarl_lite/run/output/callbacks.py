"""How Python code watches a run, and stops it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exarl_lite.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that has happened in a run, as it is passed to each of the `callbacks`."""

    kind: str  # "episode", "evaluation", "metrics" or "checkpoint"; a release may add more
    env_steps: int  # the run's env steps so far
    values: Mapping[str, float]  # the new row of that kind's log; empty for a checkpoint
    run_dir: Path  # the run's folder
    stop: Callable[[], None] = field(repr=False)  # call it to end the run, as a stop rule does


Callback = Callable[[Event], object]


def checked(callbacks: Callback | Sequence[Callback]) -> Sequence[Callback]:
    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, listed)):
        raise UsageError(f"callbacks must be functions that take an Event, not {callbacks!r}.")
    return listed  # type: ignore[return-value]
