"""Recreates, in a new process, the package where `references` puts files named by their path.

A worker that starts by `spawn` or `forkserver` imports this when it unpickles a class or function
of such a file. The worker has its parent's `sys.path`, which holds the folder of each named file.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

from exarl_lite.references import FILES, as_name

__path__ = ["/"]


class _Finder:
    """Finds the folders that lead to a named file, and files whose names are no identifiers."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        if not (name.startswith(f"{FILES}.") and path):
            return None
        parent, last = Path(next(iter(path))), name.rpartition(".")[2]
        searched = [Path(entry) for entry in sys.path]
        for folder in (x for entry in searched for x in (entry, *entry.parents)):
            if folder.parent == parent and as_name(folder.name) == last:
                spec = ModuleSpec(name, None, is_package=True)  # so that no __init__.py runs
                spec.submodule_search_locations = [str(folder)]
                return spec
        for file in parent.glob("*.py"):
            if file.stem != last and as_name(file.stem) == last:
                return importlib.util.spec_from_file_location(name, file)
        return None


if __name__ == FILES:
    sys.meta_path.insert(0, _Finder())
