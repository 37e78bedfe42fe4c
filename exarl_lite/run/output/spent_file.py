"""`spent.json`: an upper bound on the simulator steps that a run has taken.

The leader rewrites it every round, so it is newer than the checkpoint after a kill. The journal's
count is more exact, and this one is for when an actor cannot write there.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from exarl_lite import storage
from exarl_lite.errors import UsageError

FILE = "spent.json"
# The text has a fixed width, so one cheap write replaces all of it.
_FORM = b'{"format_version": %d, "simulator_steps": %19d, "eval_steps": %19d}\n'


def read(run_dir: Path) -> tuple[int, int]:
    """Return all steps, and those of evaluation. Both are 0 if the file cannot be read."""
    with contextlib.suppress(UsageError, KeyError, TypeError, ValueError):
        content = storage.read_json(run_dir / FILE)
        return int(content["simulator_steps"]), int(content["eval_steps"])
    return 0, 0


class SpentFile:
    def __init__(self, steps: int, eval_steps: int) -> None:
        self._spent, self._descriptor = (steps, eval_steps), -1

    def write(self, steps: int, eval_steps: int) -> None:
        self._spent = steps, eval_steps
        try:  # noqa: SIM105 (it is quicker)
            os.pwrite(self._descriptor, _FORM % (storage.FORMAT_VERSION, *self._spent), 0)
        except OSError:
            pass  # the checkpoints still count

    def sync(self) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)

    def open(self, run_dir: Path) -> None:
        """Opening the file again also makes a network file system send it to the server."""
        self.close()
        with storage.writing(run_dir / FILE):
            self._descriptor = os.open(run_dir / FILE, os.O_WRONLY | os.O_CREAT, 0o666)
            os.ftruncate(self._descriptor, len(_FORM % (0, 0, 0)))
        self.write(*self._spent)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1
