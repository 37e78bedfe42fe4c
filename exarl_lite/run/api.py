"""`train` and `resume`. NumPy is imported later, once its thread count has been set."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from exarl_lite import references
from exarl_lite.config.resolve import Request
from exarl_lite.run.output.callbacks import Callback, checked
from exarl_lite.run.process import this_process


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """What `train` and `resume` return. With `seeds`, counts are sums and scores are means."""

    run_dir: Path  # the run's folder
    env_steps: int  # the steps that the agent trained on
    episodes: int  # the training episodes that ended
    updates: int  # how often the weights were updated
    seconds: float  # from the first step to the last
    steps_per_second: float  # `env_steps` divided by `seconds`
    eval_return: float | None  # the saved policy's mean return; None if it was not evaluated
    stop_reason: str  # the stop rule that ended the run, such as "total_steps" or "signal"
    world_size: int  # the number of MPI ranks
    simulator_steps: int  # all steps of the simulator, including evaluation
    eval_steps: int  # the simulator steps that evaluation took, unless the agent learned from them
    eval_crashes: int  # how many of the episodes of `eval_return` crashed
    baseline_return: float | None  # the baseline's mean return on those episodes
    estimated_return: float | None  # in place of `eval_return`, for a run from logs alone
    estimated_return_spread: float | None  # the real return is expected to be within this of it
    log_return: float | None  # of the logs themselves
    runs: tuple[TrainResult, ...]  # with `seeds`, the result of each run


def _result(summary: dict[str, Any]) -> TrainResult:
    names = (x.name for x in fields(TrainResult) if x.name != "runs")
    values: dict[str, Any] = {name: summary.get(name) for name in names}
    runs = tuple(map(_result, summary.get("runs", ())))
    return TrainResult(run_dir=Path(values.pop("run_dir")), runs=runs, **values)


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    **settings: Any,
) -> TrainResult:
    """Train an agent in a new run folder, until a stop rule holds.

    `settings` are the command line's keys, such as `agent="SAC"`. They override the `config` file.
    Each function in `callbacks` is called on rank 0 with every `Event` of the run.
    Under `mpiexec`, call `train` on every rank. Every rank gets the result.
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
    """Continue the run in the folder `run` from its checkpoint. `settings` override its own."""
    references.refuse_training_on_import()
    return launch(lambda: Request(None, settings, Path(run)), checked(callbacks))


def launch(request: Callable[[], Request], callbacks: Sequence[Callback] = ()) -> TrainResult:
    """`request` is a function, so that an error in it is reported once and ends every rank."""
    with this_process() as (world, interrupted):
        from exarl_lite.run import seeds  # only now: NumPy sizes its thread pool on import

        return _result(seeds.run(request, callbacks, world, interrupted))
