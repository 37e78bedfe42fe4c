"""`spent.json`: the most simulator steps that a run may have taken, as of its latest orders.

A checkpoint's count is as old as the checkpoint. This one outlives a kill. The journal's is closer
to the truth, so this one serves where an actor cannot write there.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from exarl_lite import storage
from exarl_lite.errors import UsageError

FILE = "spent.json"
# Of one width, so that a single write replaces it all. That is cheap enough for every round.
_FORM = b'{"format_version": %d, "simulator_steps": %19d, "eval_steps": %19d}\n'


def read(run_dir: Path) -> tuple[int, int]:
    """In all, and on evaluation. Both are 0 if the file is missing or damaged."""
    with contextlib.suppress(UsageError, KeyError, TypeError, ValueError):
        content = storage.read_json(run_dir / FILE)
        return int(content["simulator_steps"]), int(content["eval_steps"])
    return 0, 0


class SpentFile:
    def __init__(self, run_dir: Path, spent: tuple[int, int]) -> None:
        self._spent, self._descriptor = spent, -1
        self.follow(run_dir)

    def write(self, steps: int, eval_steps: int) -> None:
        self._spent = steps, eval_steps
        try:  # noqa: SIM105 (it is quicker)
            os.pwrite(self._descriptor, _FORM % (storage.FORMAT_VERSION, *self._spent), 0)
        except OSError:
            pass  # the checkpoints still count

    def sync(self) -> None:
        """So that it outlives a power cut."""
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)

    def follow(self, run_dir: Path) -> None:
        """Opening it anew also passes it on to a network file system."""
        self.close()
        with storage.writing(run_dir / FILE):
            self._descriptor = os.open(run_dir / FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            os.ftruncate(self._descriptor, len(_FORM % (0, 0, 0)))
        self.write(*self._spent)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1
