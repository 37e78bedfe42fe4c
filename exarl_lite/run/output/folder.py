"""A run's folder: `<output_dir>/EXP000/RUNnnn`, never an existing one, and locked."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE, write_config
from exarl_lite.config.settings import OutputSettings, Settings
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import Blueprint
from exarl_lite.models.summary import summarize
from exarl_lite.run.output.display import tell

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
METRICS = "metrics.csv"
INCIDENTS = "events.csv"
TENSORBOARD = "tensorboard"
SUMMARY = "summary.json"
PLOTS = "Plots"
_NUMBERED = re.compile(r"RUN(\d+)")


def check_usable(settings: OutputSettings) -> None:
    output_dir = settings.output_dir
    try:
        wanted = _experiment(settings)
        nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"output_dir {output_dir!r} cannot be used: {error}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"output_dir is {output_dir}, but {nearest} is not a writable folder.")
    name = settings.run_id
    if name is not None and not _NUMBERED.fullmatch(name) and not _is_free(wanted / name):
        raise _taken(wanted / name)


def claim(settings: OutputSettings) -> Path:
    name = settings.run_id or ""
    try:
        experiment = _experiment(settings)
        experiment.mkdir(parents=True, exist_ok=True)
        if numbered := _NUMBERED.fullmatch(name):
            return _first_free(experiment, int(numbered[1]))
        if name:
            (experiment / name).mkdir(exist_ok=True)  # the lock settles a race for it
            return experiment / name
        taken = (_NUMBERED.fullmatch(path.name) for path in experiment.iterdir())
        return _first_free(experiment, max((int(m[1]) + 1 for m in taken if m), default=0))
    except OSError as error:
        raise UsageError(f"Cannot write to output_dir {settings.output_dir}: {error}.") from None


def check_still_free(run_dir: Path) -> None:
    if not _is_free(run_dir):
        raise _taken(run_dir)


def find_run(path: Path) -> Path:
    run_dir = path.expanduser().resolve()
    if not any(map(os.path.exists, (run_dir / RUN_FILE, run_dir / "checkpoint"))):
        problem = f"holds no {RUN_FILE}" if os.path.isdir(run_dir) else "is not a folder"  # noqa: PTH112
        raise UsageError(
            f"Expected a run's folder, such as results/EXP000/RUN000, but {path} {problem}."
        )
    return run_dir


def describe(
    run_dir: Path, settings: Settings, blueprint: Blueprint, others: Mapping[str, Blueprint]
) -> None:
    write_config(run_dir / RUN_FILE, settings)
    text = (
        summarize(blueprint, others) if blueprint.weights else "No model: the actions are random."
    )
    with storage.replacing(run_dir / "model.txt") as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def _experiment(settings: OutputSettings) -> Path:
    return (Path(settings.output_dir).expanduser() / settings.experiment_id).resolve()


def _is_free(run_dir: Path) -> bool:
    """A run that was killed as it began leaves only hidden files."""
    return not run_dir.exists() or (run_dir.is_dir() and not any(run_dir.glob("[!.]*")))


def _taken(run_dir: Path) -> UsageError:
    return UsageError(f"{run_dir} exists already. Choose another run_id, or resume that run.")


def _first_free(experiment: Path, number: int) -> Path:
    while True:
        try:
            (run_dir := experiment / f"RUN{number:03d}").mkdir()
        except FileExistsError:
            number += 1
        else:
            return run_dir


_FILE = ".lock"
_held: set[Path] = set()  # the system's locks do not keep the threads of one process apart


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: it ends with its process, and no forked simulator keeps it alive."""
    path = folder.resolve() / _FILE
    if path in _held:
        raise _in_use(folder, "this process")
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        _take(descriptor, folder)
        _held.add(path)
        yield
    finally:
        _held.discard(path)
        os.close(descriptor)


def _take(descriptor: int, folder: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            raise _in_use(folder, holder or "another process") from None
        tell(f"This file system has no locks. Do not start a second run in {folder}.")
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())


def _in_use(folder: Path, holder: str) -> UsageError:
    return UsageError(f"{folder} is in use by another run ({holder}). Stop that one first.")
