"""Starts a run on this process: alone, as the learner, or as an actor."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from exarl_lite import references
from exarl_lite.run.process import sharing_cores, stopping_on_signals
from exarl_lite.run.result import TrainResult, result_from
from exarl_lite.workflows.world import joined

# The config to read, if any, and the settings that override it. It is a function so that a
# mistake in it is handled like any other: told once, and ending every rank.
Request = Callable[[], tuple[Path | None, Mapping[str, Any]]]


def train(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> TrainResult:
    """Train an agent. `settings` are those of the command line, and win over the `config` file.

    Wrong settings raise `UsageError`. Under `mpiexec`, call it on every rank: each gets the result.
    """
    references.refuse_training_on_import()
    return launch(lambda: (None if config is None else Path(config), settings))


def launch(request: Request) -> TrainResult:
    with joined() as world, sharing_cores(world), stopping_on_signals() as interrupted:
        from exarl_lite.run import roles  # only now: NumPy sizes its thread pool on import

        return result_from(roles.play(world, request, interrupted))
