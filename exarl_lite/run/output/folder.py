"""A run's folder, `<output_dir>/EXP000/RUNnnn`, and its lock."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import socket
from pathlib import Path

from exarl_lite import forks, paths, storage
from exarl_lite.config.files import RUN_FILE
from exarl_lite.config.sections import OutputSettings
from exarl_lite.console import tell
from exarl_lite.errors import UsageError

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
METRICS = "metrics.csv"
INCIDENTS = "events.csv"
TENSORBOARD = "tensorboard"
SUMMARY = "summary.json"
PLOTS = "Plots"
ESTIMATE_PLOT = f"{PLOTS}/Estimate_plot.png"  # of a run that has no env
UNFINISHED = "UNFINISHED"
_NUMBERED = re.compile(r"RUN(\d+)")


def check_usable(settings: OutputSettings) -> None:
    output_dir = settings.output_dir
    try:
        wanted = experiment_of(settings)
        nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"output_dir {output_dir!r} cannot be used: {error}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"output_dir is {output_dir}, but {nearest} is not a writable folder.")
    if settings.run_id is not None and not _NUMBERED.fullmatch(settings.run_id):
        check_free(wanted / settings.run_id)


def create(settings: OutputSettings) -> Path:
    try:
        experiment = experiment_of(settings)
        experiment.mkdir(parents=True, exist_ok=True)
        name = settings.run_id or next_numbered(experiment).name
        if (numbered := _NUMBERED.fullmatch(name)) is None:
            (experiment / name).mkdir(exist_ok=True)  # the lock settles a race for it
            return experiment / name
        number = int(numbered[1])
        while True:
            with contextlib.suppress(FileExistsError):
                (run_dir := experiment / f"RUN{number:03d}").mkdir()
                return run_dir
            number += 1
    except OSError as error:
        raise UsageError(f"Cannot write to output_dir {settings.output_dir}: {error}.") from None


def next_numbered(experiment: Path) -> Path:
    taken = (_NUMBERED.fullmatch(path.name) for path in experiment.iterdir())
    return experiment / f"RUN{max((int(m[1]) + 1 for m in taken if m), default=0):03d}"


def check_free(run_dir: Path) -> None:
    if not _is_free(run_dir):
        raise UsageError(f"{run_dir} exists already. Choose another run_id, or resume that run.")


def find_run(path: Path) -> Path:
    run_dir = paths.absolute(path).resolve()
    if not any(map(os.path.exists, (run_dir / RUN_FILE, run_dir / "checkpoint"))):
        problem = f"holds no {RUN_FILE}" if os.path.isdir(run_dir) else "is not a folder"  # noqa: PTH112
        raise UsageError(
            f"Expected a run's folder, such as results/EXP000/RUN000, but {path} {problem}."
        )
    return run_dir


def experiment_of(settings: OutputSettings) -> Path:
    return (paths.absolute(settings.output_dir) / settings.experiment_id).resolve()


def _is_free(run_dir: Path) -> bool:
    """A run that was killed as it began leaves nothing of worth."""
    names = {path.name for path in run_dir.glob("[!.]*")}
    return not run_dir.exists() or (run_dir.is_dir() and names <= {UNFINISHED})


class RunFolder(contextlib.ExitStack):
    """A folder that this process has locked, and that it follows if the user renames it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path.resolve()
        self._lock()

    def follow(self) -> str | None:
        """Update `path` after a rename, or recreate a deleted folder. Say which happened."""
        if self._is_at(self.path):
            return None
        old, link = self.path, Path(f"/proc/self/fd/{self._folder}")
        if link.is_symlink() and self._is_at(new := link.readlink()):
            self.path = new
            return f"{old} was renamed. The run goes on in {new}."
        self.path = old if _is_free(old) else storage.next_free_path(old)
        with storage.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self.close()
        self._lock()
        return f"{old} was deleted, or moved to another disk. The run is saved anew in {self.path}."

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._folder))
        except OSError:
            return False

    def _lock(self) -> None:
        """Unlike a POSIX lock, `flock` holds when this process opens and closes the file again."""
        with contextlib.ExitStack() as held:
            try:
                self._folder = os.open(self.path, os.O_RDONLY)
                held.callback(os.close, self._folder)
                lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None
            file = held.enter_context(os.fdopen(lock, "r+b", buffering=0))
            held.enter_context(forks.undone_in_children(file.close))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    holder = os.read(lock, 200).decode(errors="replace").strip()
                    raise UsageError(
                        f"{self.path} is in use by another run ({holder or 'another process'}). "
                        "Stop that one first."
                    ) from None
                tell(f"This file system has no locks. Do not start a second run in {self.path}.")
            with contextlib.suppress(OSError):  # the name is only for that message
                os.ftruncate(lock, 0)
                os.write(lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            self.push(held.pop_all())
