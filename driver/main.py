"""Picks the command, and turns its outcome into an exit status."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from driver import commands
from exarl_lite import __version__, console, paths
from exarl_lite.backend import startup
from exarl_lite.errors import UsageError, describe_failure
from exarl_lite.workflows.mpi.launchers import launcher_rank, without_launcher
from exarl_lite.workflows.mpi.world import exit_process

_SECONDS_FOR_THREADS = 2.0


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0 if done, 1 if the run failed, 2 if the input was wrong."""
    with (
        paths.pinned_start_folder(),
        console.ignoring_stream_errors(BrokenPipeError),
        startup.gpu_memory_as_needed(),
    ):
        return _main(arguments)


def _main(arguments: Sequence[str]) -> int:
    prints = launcher_rank() == 0
    try:
        if {"-h", "--help"} & set(arguments):
            from driver.help import help_text

            text = help_text(arguments[0], everything="all" in arguments)
            print(text if prints else "", end="")
        elif "--version" in arguments:
            print(f"exarl-lite {__version__}\n" if prints else "", end="")
        elif not arguments or arguments[0].startswith("-"):
            commands.train(arguments)
        elif arguments[0] in commands.ON_EVERY_RANK:
            commands.named(arguments[0])(arguments[1:])
        elif prints:
            with without_launcher():
                return commands.named(arguments[0])(arguments[1:]) or 0
    except UsageError as error:
        if prints:
            print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    except (Exception, SystemExit) as error:  # an env that calls sys.exit(0) has not succeeded
        print(describe_failure(error, launcher_rank()), file=sys.stderr)
        return 1
    return 0


def run() -> NoReturn:
    startup.owns_process = True
    status = main(sys.argv[1:])
    _end_children()
    mpi = sys.modules.get("mpi4py.MPI")
    among_ranks = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    # A normal exit would wait forever for an env's threads or for the other ranks.
    if _threads_linger() or (status and among_ranks):
        atexit._run_exitfuncs()
        if among_ranks:
            exit_process(status)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _end_children() -> None:
    """Ends the processes that an env has left running, which Python would wait for forever."""
    if (multiprocessing := sys.modules.get("multiprocessing")) is not None:
        deadline = time.monotonic() + _SECONDS_FOR_THREADS
        for child in multiprocessing.active_children():
            child.join(0 if child.daemon else max(0, deadline - time.monotonic()))
            child.terminate()


def _threads_linger() -> bool:
    """Whether an env has left a thread running."""
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    others = [t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]
    for thread in others:
        thread.join(max(0, deadline - time.monotonic()))
    return any(thread.is_alive() for thread in others)
