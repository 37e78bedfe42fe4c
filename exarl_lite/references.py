"""The user's own code, named as `module:name` or `path/file.py:name`."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from exarl_lite.errors import UsageError

Reference = str | Callable[..., Any]
_PACKAGES = {  # of the modules that envs often need
    "ale_py": "ale-py",
    "Box2D": "box2d",
    "cv2": "opencv-python-headless",
    "pygame": "pygame-ce",
    **{name: name for name in ("minigrid", "mujoco", "popgym", "scipy", "shimmy")},
}
_FILE_MODULE = "_exarl_lite_file_"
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
        return _import_file(Path(source).expanduser().resolve(), setting)
    if not all(word.isidentifier() for word in source.split(".")):
        raise UsageError(f"{setting} names {source!r}, which is neither a module nor a .py file.")
    # `python -m driver` finds modules in the current folder; the other ways to start do so too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise _missing_module(error, setting) from None


def _import_file(path: Path, setting: str) -> ModuleType:
    name = _FILE_MODULE + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"{setting} names the file {path}, which does not exist.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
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


def search_also(folder: str, setting: str) -> None:
    if not os.path.isdir(folder):  # noqa: PTH112
        raise UsageError(f"{setting} is {folder!r}, which is not a folder.")
    if folder not in sys.path:
        sys.path.append(folder)


def check_call(function: Any, setting: str, *args: Any, **kwargs: Any) -> None:
    """Refuse arguments that `function` does not take, before any of its code runs."""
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
    if module == "__main__" or module.startswith(_FILE_MODULE):
        file = getattr(sys.modules.get(module), "__file__", None)
        return f"{Path(file).resolve()}:{name}" if file else f"{module}:<{name}>"
    return f"{module}:{name}"


def anchored_folder(value: Any, *folders: Path) -> Any:
    """A folder's path made absolute, from the first of `folders` that holds it."""
    if isinstance(value, str | Path) and str(value):
        for folder in folders:
            if os.path.isdir(path := folder / os.path.expanduser(value)):  # noqa: PTH111, PTH112
                return str(path.resolve())
    return value


def anchored(value: Any, *folders: Path) -> Any:
    """`file.py:name` with the path made absolute, from the first folder that holds the file."""
    if isinstance(value, list | tuple):
        return [anchored(item, *folders) for item in value]
    if isinstance(value, Mapping) and "wrapper" in value:
        return {**value, "wrapper": anchored(value["wrapper"], *folders)}
    if isinstance(value, str) and ".py:" in value and "\0" not in value:
        file, _, name = value.rpartition(":")
        for folder in folders:
            if os.path.isfile(folder / file):  # noqa: PTH113 (it never raises)
                return f"{(folder / file).resolve()}:{name}"
    return value
