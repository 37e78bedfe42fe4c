"""What belongs to one copy of a solver: its number, its log, its folder and its cores.

Among N actors, the copies of actor i have the numbers i, i + N, i + 2N and so on. So the ranks need
not talk, and the copies for training, which an actor opens first, have the lowest numbers.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from exarl_lite import forks, variables
from exarl_lite.envs.solver.cores import Reservation
from exarl_lite.envs.solver.logs import close_log, new_log
from exarl_lite.errors import UsageError

# An actor's envs may have processes of their own. This variable tells those whose they are.
_ACTOR = "EXARL_ACTOR"
_THIS_PROCESS = os.urandom(8).hex()
_taken: set[str] = set()
_set_aside: ContextVar[list[Copy] | None] = ContextVar("set_aside", default=None)


def numbered_for(actor: int, actors: int) -> contextlib.AbstractContextManager[None]:
    """The copies that open inside `with`, here or in a child process, belong to this actor."""
    return variables.set_to({_ACTOR: f"{actor} {actors} {_THIS_PROCESS}"})


def numbered_with_children() -> contextlib.AbstractContextManager[None]:
    """A process that is started inside `with` gives its copies other numbers than this one does."""
    return contextlib.nullcontext() if _ACTOR in os.environ else numbered_for(0, 1)


@contextlib.contextmanager
def handed_over() -> Iterator[None]:
    """A `Solver` that is built inside `with` goes on as the copy that was closed there."""
    token = _set_aside.set(copies := list[Copy]())
    try:
        yield
    finally:
        _set_aside.reset(token)
        for copy in copies:
            copy.close()


def open_copy(logs: Path) -> Copy:
    if copies := _set_aside.get():
        copies.remove(copy := min(copies, key=lambda x: x.number))
        if copy.log.parent == logs:
            return copy
        copy.release()
    return Copy(logs)


class Copy:
    def __init__(self, logs: Path) -> None:
        actor, actors, owner = os.environ.get(_ACTOR, f"0 1 {_THIS_PROCESS}").split()
        self.actors, self.cores = int(actors), Reservation()
        self.parameters: frozenset[str] | None = None  # the names that it first started with
        self._folders: dict[Path | None, Path] = {}
        with contextlib.ExitStack() as held:
            place = next(x for x in itertools.count() if _takes(f"{owner}-{x}", held))
            self.number = int(actor) + place * self.actors
            self.log = new_log(logs, f"copy{self.number}")
            self._held = held.pop_all()
        self._held.callback(self.cores.release)
        self._held.enter_context(forks.undone_in_children(self._held.close))

    def folder(self, original: Path | None) -> Path:
        """Its own folder, which starts as a copy of any `original`. Nothing ever removes it."""
        if original not in self._folders:
            # `env_ranges` may choose among several cases.
            suffix = f".{len(self._folders) + 1}" if self._folders else ""
            folder = self.log.with_suffix(suffix)
            if original is not None and folder.resolve().is_relative_to(original.resolve()):
                raise UsageError(
                    f"own_folder would copy {original} into itself. Keep the case apart."
                )
            shutil.copytree(original, folder) if original else folder.mkdir()
            self._folders[original] = folder
        return self._folders[original]

    def close(self) -> None:
        copies = _set_aside.get()
        self.release() if copies is None else copies.append(self)

    def release(self) -> None:
        self._held.close()
        close_log(self.log)


def _takes(name: str, until: contextlib.ExitStack) -> bool:
    """On Linux the name is held against other processes too, in the way that a core is."""
    if name in _taken:
        return False
    if sys.platform == "linux":
        with contextlib.ExitStack() as attempt:
            try:
                holder = attempt.enter_context(socket.socket(socket.AF_UNIX))
                holder.bind(f"\0exarl_lite-copy-{name}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return False
            until.enter_context(attempt.pop_all())
    _taken.add(name)
    until.callback(_taken.discard, name)
    return True
