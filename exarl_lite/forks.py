"""A process that an env forks must not inherit a run's signal handlers, or keep its lock alive."""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_undo: list[Callable[[], object]] = []
_forking = threading.local()


@contextmanager
def undone_in_children(undo: Callable[[], object]) -> Iterator[None]:
    _register()
    _undo.append(undo)
    try:
        yield
    finally:
        if undo in _undo:
            _undo.remove(undo)


@contextmanager
def handling(handlers: Mapping[int, Callable[[int, Any], object]]) -> Iterator[None]:
    """Use these signal handlers inside `with`, but not in forked children or other threads."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    try:
        with undone_in_children(restore):
            yield
    finally:
        restore()


@functools.cache
def _register() -> None:
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_clean_child)


def _block() -> None:
    """A signal that is sent to a new child must wait until the handlers are undone."""
    _forking.mask = signal.pthread_sigmask(
        signal.SIG_BLOCK, signal.valid_signals() if _undo else ()
    )


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _clean_child() -> None:
    while _undo:
        _undo.pop()()
    _unblock()
