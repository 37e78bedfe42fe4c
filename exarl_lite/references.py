"""The user's own code, named as `module:name` or `path/file.py:name`."""

from __future__ import annotations

import ast
import contextlib
import copy
import filecmp
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from exarl_lite import paths
from exarl_lite.console import tell
from exarl_lite.errors import UsageError

Reference = str | Callable[..., Any]
_PACKAGES = {  # what to install for a module
    "ale_py": "ale-py",
    "Box2D": "box2d",
    "cv2": "opencv-python-headless",
    "pygame": "pygame-ce",
    **{name: name for name in ("minigrid", "mujoco", "popgym", "scipy", "shimmy")},
}
FILES = "_exarl_lite_files"  # the package name that stands for the root folder
_FOR_WORKERS = str(Path(__file__).with_name("for_workers"))  # has a module named `FILES`
_searched: list[tuple[str, bool]] = []  # folders, and whether each was added to `sys.path`
_INSTALLED = tuple(
    f"{home}/"
    for home in (
        sysconfig.get_path("stdlib"),
        Path(__file__).parent,
        Path(__file__).parents[1] / "driver",
    )
)
_file_being_read: ContextVar[Path | None] = ContextVar("file_being_read", default=None)


def load(reference: Reference, setting: str) -> Any:
    """The object that `reference` names. `setting` is the key to blame when there is none."""
    if not isinstance(reference, str):
        return reference
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"{setting} is {reference!r}. Use module:name or path/file.py:name.")
    if "<" in name:
        raise UsageError(
            f"{setting} was a Python object with no importable name ({reference}). "
            f"Give {setting} again, as module:name or path/file.py:name."
        )
    found: Any = import_source(source, setting)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise UsageError(f"{setting} is {reference!r}, but {source} has no {name!r}.")
        found = getattr(found, attribute)
    return found


def import_source(source: str, setting: str) -> ModuleType:
    if source.endswith(".py"):
        return _import_file(paths.absolute(source).resolve(), setting)
    if not all(word.isidentifier() for word in source.split(".")):
        raise UsageError(f"{setting} names {source!r}, which is neither a module nor a .py file.")
    # `python -m driver` finds modules in the current folder; the other ways to start do so too.
    _search(str(paths.start_folder()))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise _missing_module(error, setting) from None


def _import_file(path: Path, setting: str) -> ModuleType:
    name = f"{_package_of(path.parent)}.{as_name(path.stem)}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"{setting} names the file {path}, which does not exist.")
    _search(str(path.parent))  # so that the file can import its neighbours
    _search(_FOR_WORKERS)  # a process that multiprocessing starts is given `sys.path`
    importlib.invalidate_caches()  # they may be new
    _check_neighbours(path, path.parent, setting, set())
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    token = _file_being_read.set(path)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, ModuleNotFoundError):
            raise _missing_module(error, setting) from None
        raise
    finally:
        _file_being_read.reset(token)
    return module


def _package_of(folder: Path) -> str:
    """Treat a folder as a package, so that relative imports work. No `__init__.py` runs."""
    name = f"{_package_of(folder.parent)}.{as_name(folder.name)}" if folder.name else FILES
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def as_name(text: str) -> str:
    return text if text.isidentifier() else "_" + os.fsencode(text).hex()


def _check_neighbours(path: Path, folder: Path, setting: str, seen: set[Path]) -> None:
    """Report an `import x` that finds another module than the `x` beside the user's file."""
    seen.add(path)
    for level, name in _imported_by(path):
        home = path.parents[min(level, len(path.parents)) - 1] if level else folder
        files = home / f"{name}.py", home / name / "__init__.py"
        if (own := next(filter(Path.is_file, files), None)) is None or own in seen:
            continue
        try:
            spec = None if level else importlib.util.find_spec(name)
        except ValueError:  # a module that was made by hand
            continue
        other = Path(spec.origin if spec and spec.origin else own)
        if other.is_file() and filecmp.cmp(own, other, shallow=False):
            if not is_installed(str(own)):
                _check_neighbours(own, folder, setting, seen)
            continue
        problem = (
            f"{setting}: {path} imports {name}, which is {other} and not {own}. For that one, "
            f"write `from . import {name}` or `from .{name} import ...`, or rename it."
        )
        if name == "driver" or (other.is_file() and not is_installed(str(other))):
            raise UsageError(problem)
        tell(problem)  # it may well mean the library


def _imported_by(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each import's number of leading dots, and its first name."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            for name in [module] if module else [alias.name for alias in node.names]:
                yield getattr(node, "level", 0), name.partition(".")[0]


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_INSTALLED)


def users_files() -> dict[str, Path]:
    files = {name: _file_of(module) for name, module in list(sys.modules.items())}
    return {name: Path(x) for name, x in files.items() if x.endswith(".py") and not is_installed(x)}


def _search(folder: str, *, before: str | None = None) -> None:
    entries = [entry or str(paths.start_folder()) for entry in sys.path]
    place = entries.index(before) if before in entries and before != folder else len(entries)
    is_new = folder not in entries[:place]
    if is_new:
        sys.path.insert(place, folder)
    _searched.append((folder, is_new))


@contextmanager
def temporary_imports() -> Iterator[None]:
    """Afterwards, unload the user's modules, so that the next run reads them again."""
    before, count = set(sys.modules), len(_searched)
    try:
        yield
    finally:
        searched, _searched[count:] = _searched[count:], []
        for folder, is_new in searched:
            if is_new and folder in sys.path:
                sys.path.remove(folder)
        folders = {folder for folder, _ in searched}
        new = {name: sys.modules[name] for name in set(sys.modules) - before}
        roots = {FILES} | {
            name
            for name, module in new.items()
            if "." not in name and _folder_of(module) in folders
        }
        # Compiled code cannot be loaded twice.
        roots -= {x.partition(".")[0] for x in new if "." in x and _file_of(new[x]).endswith(".so")}
        for name in new:
            if name.partition(".")[0] in roots:
                del sys.modules[name]


def _file_of(module: object) -> str:
    """Read the module's dict, as asking a lazy module for an attribute may load it."""
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) else ""


def _folder_of(module: object) -> str | None:
    if (file := _file_of(module)).endswith(".py") and not is_installed(file):
        return str(Path(file).parents[Path(file).name == "__init__.py"])
    if not file and type(module) is ModuleType:  # a folder with no `__init__.py`
        return next((str(Path(x).parent) for x in vars(module).get("__path__", ())), None)
    return None


def refuse_training_on_import() -> None:
    """A script that defines an env and trains on it would train again whenever it is named."""
    if (path := _file_being_read.get()) is not None:
        raise UsageError(
            f"{path} calls train() when it is imported for its env or model. "
            'Put that call under `if __name__ == "__main__":`.'
        )


def _missing_module(error: ModuleNotFoundError, setting: str) -> UsageError:
    return UsageError(
        f"{setting} needs the module {error.name!r}, which cannot be found. "
        f"Check its spelling, or install the package that holds it{install_hint(error.name)}."
    )


def install_hint(module: str | None) -> str:
    package = _PACKAGES.get((module or "").partition(".")[0])
    return f" (pip install {package})" if package else ""


def add_search_folder(folder: str, setting: str) -> None:
    if not os.path.isdir(path := paths.absolute(folder)):  # noqa: PTH112
        raise UsageError(f"{setting} is {folder!r}, which is not a folder.")
    _search(str(path), before=str(paths.start_folder()))


def check_call(function: Any, setting: str, *args: Any, **kwargs: Any) -> None:
    """Check the arguments before any of the function's code runs."""
    if not callable(function):
        raise UsageError(f"{setting} must be a class or function, not {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled code need not have a signature
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(function, "__name__", "it")
        raise UsageError(f"{setting}: cannot call {name}{signature}: {error}.") from None


def copy_arguments(value: Any) -> Any:
    """Copy containers and writable arrays, which the user's code may change. Share the rest."""
    if isinstance(value, dict | list):
        with contextlib.suppress(TypeError, AttributeError, KeyError):  # a subclass may be frozen
            copied = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                copied[key] = copy_arguments(item)
            return copied
    if type(value) is tuple:
        return tuple(map(copy_arguments, value))
    is_array = type(value).__name__ == "ndarray" and value.flags.writeable
    return copy.copy(value) if is_array or type(value) in (set, deque) else value


def takes_keyword(function: Any, name: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # compiled code need not have a signature
        pass
    return True


def name_of(reference: Reference) -> str:
    """Text that `load` turns back into the same object, or refuses with a reason."""
    if isinstance(reference, str):
        return reference
    module = getattr(reference, "__module__", None) or "python"
    name = getattr(reference, "__qualname__", f"<{type(reference).__name__}>")
    if module == "__main__" or module.startswith(FILES):
        file = getattr(sys.modules.get(module), "__file__", None)
        return f"{paths.absolute(file).resolve()}:{name}" if file else f"{module}:<{name}>"
    return f"{module}:{name}"
