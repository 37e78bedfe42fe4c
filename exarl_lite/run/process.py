"""What a run asks of its process: a fair share of threads, and notice of signals."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from exarl_lite.workflows.mpi.world import World

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def sharing_cores(world: World) -> Iterator[None]:
    """Keep each rank's thread pools to its share, unless the user has sized them."""
    if world.size == 1 or any(name in os.environ for name in _THREAD_VARIABLES):
        yield
        return
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(world.threads)))  # for later imports
    try:
        with threadpool_limits(world.threads):
            yield
    finally:
        for name in _THREAD_VARIABLES:
            os.environ.pop(name, None)


@contextmanager
def stopping_on_signals() -> Iterator[Callable[[], bool]]:
    """Yield a test of whether a signal has asked the run to stop. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers if may_handle}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
