"""Lets a command that plays episodes keep the finished ones after a signal or a failure."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from exarl_lite import forks
from exarl_lite.run.process import stopping_on_signals
from exarl_lite.workflows.stepping import Episodes
from exarl_lite.workflows.watchdog import Signalled, Watchdog, stop_signals


class StopHandler:
    """`failure` is what ended the episodes. The command raises it after writing its results.

    A signal takes effect between two steps, or a second into a slow step. It never interrupts code
    outside `caught`, so it cannot cut a file short.
    """

    def __init__(self, watchdog: Watchdog, signalled: Callable[[], bool]) -> None:
        self._watchdog, self._signalled = watchdog, signalled
        self.failure: BaseException | None = None

    @contextlib.contextmanager
    def caught(self, save: Callable[[], object] | None = None) -> Iterator[None]:
        """Runs the user's code. If that hangs in a compiled call, another thread calls `save`."""

        def rescue(_: str) -> bool:
            if save is not None:
                save()
            return False  # so that the process ends with status 1

        self._watchdog.emergency_save = save and rescue
        try:
            with self._watchdog:
                yield
        except Signalled:
            self.failure = self.failure or KeyboardInterrupt()
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self.failure = self.failure or error

    def episodes(
        self, *args: Any, watch: Callable[[], None] = lambda: None, **kwargs: Any
    ) -> Episodes:
        """Makes `Episodes` that stop at a signal. Play them inside `caught`."""
        known = 0

        def after_step() -> None:
            nonlocal known
            if self._signalled():
                # A scheduler signals the simulator's processes too. That is no crash of the env.
                for position in list(played.finished)[known:]:
                    if played.finished[position].crash is not None:
                        del played.finished[position]
                raise Signalled
            known = len(played.finished)
            watch()

        played = Episodes(*args, watch=after_step, **kwargs)
        return played


@contextlib.contextmanager
def stoppable() -> Iterator[tuple[StopHandler, contextlib.ExitStack]]:
    """Also yields a stack for the envs. A failure to close them is caught like any other."""
    watchdog = Watchdog()
    with stopping_on_signals() as signalled, watchdog.running(None):
        stop, stack = StopHandler(watchdog, signalled), contextlib.ExitStack()
        try:
            yield stop, stack
        finally:
            with stop.caught():
                stack.close()


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Inside `with`, every signal that stops a run raises `KeyboardInterrupt`, as Ctrl-C does."""
    with forks.handling(dict.fromkeys(stop_signals(), signal.default_int_handler)):
        yield
