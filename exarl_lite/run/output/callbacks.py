"""How Python code watches a run, and stops it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exarl_lite.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Event:
    """`kind` is "episode", "evaluation", "metrics" or "checkpoint". More kinds may be added.

    `values` is the row that goes into that kind's log, by column. A checkpoint has none.
    """

    kind: str
    env_steps: int
    values: Mapping[str, float]
    run_dir: Path
    stop: Callable[[], None] = field(repr=False)  # ends the run as a stop rule would


Callback = Callable[[Event], object]


def checked(callbacks: Callback | Sequence[Callback]) -> Sequence[Callback]:
    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, listed)):
        raise UsageError(f"callbacks must be functions that take an Event, not {callbacks!r}.")
    return listed  # type: ignore[return-value]
