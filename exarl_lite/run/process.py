"""A run's threads, signal handlers and environment variables, restored when it ends."""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from exarl_lite import console, forks, paths, references
from exarl_lite.backend.startup import VARIABLES, gpu_memory_as_needed
from exarl_lite.variables import set_to
from exarl_lite.workflows.mpi.world import World, open_world
from exarl_lite.workflows.watchdog import stop_signals

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def this_process() -> Iterator[tuple[World, Callable[[], bool]]]:
    """Set the process up for a run. Yield its ranks, and a test for a stop signal."""
    received: list[int] = []
    with (
        set_to({name: os.environ.get(name) for name in VARIABLES}),  # only to restore them
        gpu_memory_as_needed(),
        paths.pinned_start_folder(),
        references.temporary_imports(),
        console.ignoring_stream_errors(),
        stopping_on_signals(received),
        open_world() as world,
        stopping_on_signals(received) as interrupted,  # again, as MPI's UCX takes over SIGHUP
        _sharing_cores(world),
    ):
        yield world, interrupted


@contextmanager
def _sharing_cores(world: World) -> Iterator[None]:
    """Keep each rank's thread pools to its share, unless the user has sized them."""
    if world.size == 1 or any(name in os.environ for name in _THREAD_VARIABLES):
        yield
        return
    for_later_imports = dict.fromkeys(_THREAD_VARIABLES, str(world.threads))
    with set_to(for_later_imports), threadpool_limits(world.threads):
        yield


@contextmanager
def stopping_on_signals(received: list[int] | None = None) -> Iterator[Callable[[], bool]]:
    """Yield a test of whether a stop signal has come. A second Ctrl-C interrupts at once."""
    received = [] if received is None else received

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with forks.handling(dict.fromkeys(stop_signals(), note)):
        yield functools.partial(bool, received)  # cheaper than a lambda, before every step
