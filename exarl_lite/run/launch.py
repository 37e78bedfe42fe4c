"""Starts a run on this process: alone, as a learner, as an actor, or as part of an env."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import references
from exarl_lite.run.callbacks import Callback, checked
from exarl_lite.run.process import sharing_cores, stopping_on_signals
from exarl_lite.run.result import TrainResult, result_from
from exarl_lite.workflows.world import World, joined


class Request(NamedTuple):
    config: Path | None
    overrides: Mapping[str, Any]
    resume: Path | None = None  # a run's folder, in place of a config


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    **settings: Any,
) -> TrainResult:
    """Train an agent. `settings` are those of the command line, and win over the `config` file.

    Each of `callbacks` is called with every `Event` of the run, on rank 0.
    Wrong settings raise `UsageError`. Under `mpiexec`, call it on every rank: each gets the result.
    """
    references.refuse_training_on_import()
    request = Request(None if config is None else Path(config), settings)
    return launch(lambda: request, checked(callbacks))


def resume(
    run: str | os.PathLike[str],
    /,
    *,
    callbacks: Callback | Sequence[Callback] = (),
    **settings: Any,
) -> TrainResult:
    """Go on with a run from its checkpoint, in its own folder. `settings` change the run's."""
    references.refuse_training_on_import()
    return launch(lambda: Request(None, settings, Path(run)), checked(callbacks))


@contextmanager
def in_place() -> Iterator[tuple[World, Callable[[], bool]]]:
    """This process among its ranks, and a test of whether a signal has asked it to stop."""
    with stopping_on_signals() as interrupted, joined() as world, sharing_cores(world):
        yield world, interrupted


def launch(request: Callable[[], Request], callbacks: Sequence[Callback] = ()) -> TrainResult:
    """`request` is a function so that a mistake in it is told once, and ends every rank."""
    with in_place() as (world, interrupted):
        from exarl_lite.run import roles  # only now: NumPy sizes its thread pool on import

        return result_from(roles.play(roles.Job(world, request, interrupted, callbacks)))
