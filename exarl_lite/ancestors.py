"""The MPI launcher that this process descends from."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

_LAUNCHERS = ("mpiexec", "mpirun", "hydra_", "pmi_proxy", "prte", "orte")


class Ancestor(NamedTuple):
    pid: int
    program: Path


def launcher_above() -> Ancestor | None:
    """Return the nearest one, which may be the launcher's daemon. It needs Linux."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            program = Path(f"/proc/{pid}/exe").readlink()
            if program.name.startswith(_LAUNCHERS):
                return Ancestor(pid, program)
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return None
