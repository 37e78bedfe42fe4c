"""`origin.json`: where a run was, and which of the user's files its env came from.

A run's config names files by absolute paths. This record lets those paths follow a project that is
moved or copied, and shows whether the env's code has changed.
"""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from exarl_lite import migration, paths, references, storage
from exarl_lite.config.sections import EnvSettings
from exarl_lite.config.settings import CODE_KEYS, MODEL_KEYS, PATH_KEYS, Settings
from exarl_lite.errors import UsageError

FILE = "origin.json"
_ENV_KEYS = ("env", "env_wrappers", "load_env_module", "reward_function")

Checksums = dict[str, int]  # the CRC-32 of each file, by its path


class Origin(NamedTuple):
    run_dir: str | None = None
    env_files: Checksums = {}  # noqa: RUF012
    module_folder: str | None = None  # where the run began, if its solver or a module may be there


def read(run_dir: Path) -> Origin:
    """A run can do without this file, so a missing or damaged one is no error."""
    try:
        return storage.read_record(run_dir / FILE, TypeAdapter(Origin))
    except UsageError:
        return Origin()


def write(run_dir: Path, settings: Settings, env_files: Checksums) -> None:
    start = paths.start_folder()
    modules = (x.partition(".")[0] for x in _sources(settings, CODE_KEYS) if not x.endswith(".py"))
    local = any((start / f"{x}.py").is_file() or (start / x).is_dir() for x in modules)
    local |= settings.env_layout.is_solver
    origin = Origin(str(run_dir), env_files, str(start) if local else None)
    storage.write_json(run_dir / FILE, storage.as_json(origin))


def env_files(
    settings: Settings, layers: Iterable[object], earlier: Container[str], programs: Iterable[Path]
) -> Checksums:
    """The user's files that name the env or define its `layers`, and those imported beside them.

    `earlier` are the modules that had been imported before the env was built. A solver's
    `programs` count too.
    """
    imported = references.users_files()
    sources = [*_sources(settings, _ENV_KEYS), *(type(layer).__module__ for layer in layers)]
    own, folders = set(programs), set()
    for source in sources:
        if (file := imported.get(source) or paths.absolute(source)) in imported.values():
            own.add(file)
            in_package = source in imported and not source.startswith(references.FILES)
            folders.add(file.parents[max(0, source.count(".") - 1) if in_package else 0])
    others = {imported.get(x) or paths.absolute(x) for x in _sources(settings, CODE_KEYS)}
    for name, file in imported.items():
        is_relative = name.startswith(references.FILES) and name not in earlier  # from ..x import
        is_near = is_relative or any(map(file.is_relative_to, folders))
        if is_near and file not in others and name not in ("__main__", "__mp_main__"):
            own.add(file)
    return {str(path): _checksum(path) for path in sorted(own)}


def code_checksum(reference: object, setting: str) -> int | None:
    """Covers the name and the file of the user's code. A Python object has no checksum."""
    if not isinstance(reference, str):
        return None
    source, _, name = reference.rpartition(":")
    module = sys.modules.get(getattr(references.load(reference, setting), "__module__", ""))
    files = {getattr(module, "__file__", None), references.users_files().get(source)}
    files.add(paths.absolute(source) if source.endswith(".py") else None)
    checksums = sorted({_checksum(Path(file)) for file in files if file})
    return zlib.crc32(f"{name} {checksums}".encode())


def changed_files(run_dir: Path) -> list[Path]:
    """The files of the run's env that have changed since it last used them."""
    origin = read(run_dir)
    files = {_moved(x, origin, run_dir): checksum for x, checksum in origin.env_files.items()}
    return [Path(x) for x, checksum in files.items() if _checksum(Path(x)) not in (checksum, -1)]


def change_notice(path: Path) -> str:
    return f"The env's file {paths.for_display(path)} has changed since the run last used it."


def relocated(values: Mapping[str, Any], run_dir: Path) -> dict[str, Any]:
    """A run's stored settings, with each path as it is now."""
    origin, moved = read(run_dir), dict(values)
    for key in values.keys() & CODE_KEYS:
        moved[key] = paths.map_files(values[key], lambda file: _moved(file, origin, run_dir))
    for key in values.keys() & MODEL_KEYS:
        moved[key] = paths.map_models(values[key], lambda file: _moved(file, origin, run_dir))
    for key in values.keys() & PATH_KEYS:
        if isinstance(values[key], str):
            moved[key] = _moved(values[key], origin, run_dir)
        elif isinstance(values[key], list):
            moved[key] = [_moved(str(x), origin, run_dir) for x in values[key]]
    if origin.module_folder and moved.get("load_env_path") is None:
        folder = Path(_moved(origin.module_folder, origin, run_dir))
        if folder.is_dir() and folder != paths.start_folder():
            moved["load_env_path"] = str(folder)
    return moved


def _moved(path: str, origin: Origin, run_dir: Path) -> str:
    """Finds `path` after a move, by its old position relative to the run's folder."""
    old, run_dir = Path(path), run_dir.resolve()
    if not old.is_absolute() or (origin.run_dir == str(run_dir) and os.path.exists(old)):  # noqa: PTH110
        return path
    with contextlib.suppress(OSError, ValueError):
        if old_run_dir := origin.run_dir or migration.original_run_dir(run_dir, old):
            alike = Path(os.path.normpath(run_dir / os.path.relpath(old, old_run_dir)))
            # A folder above the run always exists, so it counts only if the way down is the same.
            if alike.is_file() or (alike.is_dir() and _same_way(run_dir, alike, old_run_dir, old)):
                return str(alike)
        if old.exists():
            return path
        for old_root in reversed(old.parents):
            for root in run_dir.parents:
                if (new := root / old.relative_to(old_root)).exists():
                    return str(new)
    return path


def _same_way(run_dir: Path, folder: Path, old_run_dir: str, old: Path) -> bool:
    """Whether the path from the folder to the run still begins with the same name."""
    now, then = os.path.relpath(run_dir, folder), os.path.relpath(old_run_dir, old)
    return Path(now).parts[:1] == Path(then).parts[:1]


def _sources(settings: EnvSettings, keys: tuple[str, ...]) -> Iterator[str]:
    """The modules and files that these settings name."""
    for key in keys:
        value = getattr(settings, key)
        if key == "load_env_module":
            yield from [value] if value else []
            continue
        for code in [x["wrapper"] for x in value] if key == "env_wrappers" else [value or ""]:
            if source := references.name_of(code).rpartition(":")[0]:
                yield source


def _checksum(path: Path) -> int:
    try:
        return zlib.crc32(path.read_bytes())
    except OSError:
        return -1
