"""`train` and `resume`. Importing this loads no NumPy, so that its threads can still be set."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from exarl_lite import references
from exarl_lite.config.resolve import Request
from exarl_lite.run.output.callbacks import Callback, checked
from exarl_lite.run.process import process_state_restored, sharing_cores, stopping_on_signals
from exarl_lite.workflows.mpi.world import World, joined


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
    simulator_steps: int = 0  # all of them, evaluation and earlier starts included
    eval_steps: int = 0
    eval_crashes: int = 0  # among the episodes behind `eval_return`
    baseline_return: float | None = None
    runs: tuple[TrainResult, ...] = ()  # with `seeds`: of each. The rest are then sums or means


def result_from(summary: dict[str, Any]) -> TrainResult:
    values = {x.name: summary[x.name] for x in fields(TrainResult) if x.name != "runs"}
    runs = tuple(map(result_from, summary.get("runs", ())))
    return TrainResult(run_dir=Path(values.pop("run_dir")), runs=runs, **values)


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
def this_process() -> Iterator[tuple[World, Callable[[], bool]]]:
    """This process among its ranks, and a test of whether a signal has asked it to stop."""
    received: list[int] = []
    with (
        process_state_restored(),
        stopping_on_signals(received),
        joined() as world,
        stopping_on_signals(received) as interrupted,  # again, as MPI's UCX takes over SIGHUP
        sharing_cores(world),
    ):
        yield world, interrupted


def launch(request: Callable[[], Request], callbacks: Sequence[Callback] = ()) -> TrainResult:
    """`request` is a function so that a mistake in it is told once, and ends every rank."""
    with this_process() as (world, interrupted):
        from exarl_lite.run import seeds  # only now: NumPy sizes its thread pool on import

        return result_from(seeds.run(request, callbacks, world, interrupted))
