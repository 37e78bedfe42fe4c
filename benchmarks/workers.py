"""Runs a benchmark's jobs on every core."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class AbsentEnvError(Exception):
    """The run is left out, and keeps its stored result."""


def require(env: str) -> None:
    """The envs from outside the project are PC-Gym's, which no extra installs."""
    if env.startswith("../"):
        if not Path(file := env.partition(":")[0]).exists():
            raise AbsentEnvError(f"there is no {file}")
        if importlib.util.find_spec("pcgym") is None:
            raise AbsentEnvError(f"PC-Gym is not installed. {file} says how to install it")


def _start(cores: Any, parent: Connection) -> None:
    os.sched_setaffinity(0, {cores.get()})

    def end_with_parent() -> None:
        parent.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def one_per_core() -> Iterator[ProcessPoolExecutor]:
    """Each process is pinned to a core of its own. They end when this one fails or is killed."""
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free, (theirs, ours) = context.SimpleQueue(), context.Pipe(duplex=False)
    for core in cores:
        free.put(core)
    with theirs, ProcessPoolExecutor(len(cores), context, _start, (free, theirs)) as pool, ours:
        yield pool
        pool.shutdown()


def as_they_end(
    run: Callable[[Task, int], Result], jobs: Iterable[tuple[Task, int]]
) -> Iterator[tuple[Task, int, Result]]:
    """A job is a task and a seed. One that fails ends the program only after all the others."""
    failed = []
    with one_per_core() as pool:
        futures = {pool.submit(run, *job): job for job in jobs}
        for future in as_completed(futures):
            task, seed = futures[future]
            name = f"{getattr(task, 'name', task)}, seed {seed}"
            try:
                result = future.result()
            except AbsentEnvError as error:
                print(f"{name} is left out: {error}", flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                yield task, seed, result
    if failed:
        raise SystemExit(f"No table was written, as these runs failed: {'; '.join(failed)}.")
