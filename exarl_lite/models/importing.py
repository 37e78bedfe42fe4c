"""Takes seconds off the import of Keras, which is most of a short run."""

from __future__ import annotations

import gc
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

# Keras imports these for its audio and plotting tools. They load when something uses them.
_DEFERRED = ("scipy.signal", "matplotlib.pyplot")


@contextmanager
def quickly(hidden: Set[str]) -> Iterator[None]:
    """Inside the block, the `hidden` packages cannot be found."""
    if "keras" in sys.modules:
        yield
        return
    finder, collecting = _Finder(hidden), gc.isenabled()
    sys.meta_path.insert(0, finder)
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()  # half a million objects that live for good need not be looked at again
        if collecting:
            gc.enable()


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, hidden: Set[str]) -> None:
        self._hidden = hidden

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname in self._hidden:
            raise ModuleNotFoundError(fullname, name=fullname)
        if fullname not in _DEFERRED:
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is not None and spec.loader is not None:
            spec.loader = importlib.util.LazyLoader(spec.loader)
        return spec
