"""Shortens the import of Keras and TensorFlow, which load much that a run never uses."""

from __future__ import annotations

import gc
import importlib.abc
import importlib.machinery
import re
import sys
import threading
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# These load when something uses them. Keras imports them for audio, plots and the web.
_DEFERRED = r"scipy\.signal|matplotlib\.(pyplot|patches)|requests"
# TensorFlow's namespaces, such as `tf.lite` and `tf.compat.v1`, take a third of its import.
_DEFERRED_IN_OWN_PROCESS = r"tensorflow\._api\.v2\..+|keras\.(_tf_keras|applications|datasets)"
_loading = threading.RLock()


@contextmanager
def fast_keras_import(hidden: Set[str], *, owns_process: bool) -> Iterator[None]:
    """Inside `with`, the `hidden` packages cannot be found."""
    if "keras" in sys.modules:
        yield
        return
    deferred = f"{_DEFERRED}|{_DEFERRED_IN_OWN_PROCESS}" if owns_process else _DEFERRED
    finder, collecting = _Finder(hidden, re.compile(deferred)), gc.isenabled()
    sys.meta_path.insert(0, finder)
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if owns_process:
            # One namespace imports many others when it loads.
            sys.meta_path.insert(0, _Finder(frozenset(), re.compile(_DEFERRED_IN_OWN_PROCESS)))
            gc.freeze()  # half a million objects that live for good need not be looked at again
        if collecting:
            gc.enable()


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, hidden: Set[str], deferred: re.Pattern[str]) -> None:
        self._hidden, self._deferred = hidden, deferred

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname in self._hidden:
            raise ModuleNotFoundError(fullname, name=fullname)
        if not self._deferred.fullmatch(fullname):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _DeferringLoader(spec.loader)
        return spec


class _DeferringLoader(importlib.abc.Loader):
    """Python's own `LazyLoader` loads a module as soon as it is imported a second time."""

    def __init__(self, loader: importlib.abc.Loader) -> None:
        self._loader, self._has_begun = loader, False

    def exec_module(self, module: ModuleType) -> None:
        def load_and_get(name: str) -> Any:
            with _loading:  # another thread waits here until the module is whole
                if not self._has_begun:
                    self._has_begun = True
                    vars(module).update(withheld)
                    self._loader.exec_module(module)
            if vars(module)["__getattr__"] is not load_and_get:  # the module has one of its own
                return getattr(module, name)
            return object.__getattribute__(module, name)

        # Importing a submodule asks for `__path__`, and so loads its package first, as is usual.
        # TensorFlow's namespaces only list names, so they can load in any order.
        loads_first = "__path__" in vars(module) and not module.__name__.startswith("tensorflow.")
        withheld = {"__path__": vars(module).pop("__path__")} if loads_first else {}
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        vars(module)["__getattr__"] = load_and_get
