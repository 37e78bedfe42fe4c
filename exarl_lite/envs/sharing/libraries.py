"""The static variables of the compiled libraries that an env uses, such as a Fortran module's."""

from __future__ import annotations

import contextlib
import ctypes
import re
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from exarl_lite import references
from exarl_lite.trajectory import Array

_RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|gomp|omp|System|python[\d.]*|mpi\w*)[.-]")
_EMPTY_SIZE = 16  # bytes of .data and .bss that a library has with no variables of its own
_MOST_BYTES = 1 << 22
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<IIQQQQ")  # name, type, flags, address, offset, size
_WANTED = (b".data\0", b".bss\0")


class Libraries:
    """A "plain" library is the user's own, and has a C or Fortran interface.

    Any of its static variables may point to the simulator's state. Extension modules and installed
    libraries always have static variables, so in those only the floats are compared.
    """

    def __init__(self) -> None:
        self.with_variables: str | None = None  # the first plain library that has any
        self._sections: dict[Path, list[tuple[int, int]]] = {}  # addresses and sizes
        self._plain: set[Path] = set()

    def search(self, modules: Iterable[ModuleType], loaded: Iterable[Any]) -> None:
        """`loaded` are the libraries of ctypes and cffi that the env reaches."""
        plain, prefixes = list[str](), list[str]()
        for library in loaded:
            name = vars(library).get("_name") if isinstance(library, ctypes.CDLL) else "of cffi"
            if name and not _RUNTIME.match(Path(name).name):
                (prefixes if references.is_installed(str(name)) else plain).append(str(name))
        for module in modules:
            file = str(vars(module).get("__file__"))
            if installed := re.match(r".*/(site|dist)-packages/[^/.]+", file):
                prefixes.append(installed[0])  # this also covers the package's bundled libraries
            elif file.endswith(".so") and not references.is_installed(file):
                (plain if "__f2py_numpy_version__" in vars(module) else prefixes).append(file)
        if not (plain or prefixes):
            return
        mapped, resolved = _mapped_libraries(), tuple(str(Path(x).resolve()) for x in prefixes)
        for path in (x for x in mapped if str(x).startswith(resolved)):
            self._sections[path] = _sections(path, mapped[path])
        for name in plain:
            file_name = Path(name).resolve().name  # a bare name may lack the version's digits
            paths = [x for x in mapped if x.name.startswith(file_name)]
            self._sections |= {path: _sections(path, mapped[path]) for path in paths}
            self._plain.update(paths)
            sizes = [size for path in paths for _, size in self._sections[path]]
            if not sizes or sum(sizes) > _EMPTY_SIZE:  # unreadable sections count as variables
                self.with_variables = self.with_variables or Path(name).name

    def checksums(self) -> dict[str, int]:
        return {path.name: zlib.crc32(self._bytes(path)) for path in sorted(self._plain)}

    def floats(self) -> dict[str, Array]:
        """Pointers and counts are tiny when they are read as floats, and are set to 0."""
        found = {}
        for path in (x for x in self._sections if x not in self._plain):
            words = np.frombuffer(self._bytes(path), np.float64)
            with np.errstate(invalid="ignore"):
                is_likely = (np.abs(words) > 1e-20) & (np.abs(words) < 1e20)
            found[path.name] = np.where(is_likely, words, 0.0)
        return found

    def _bytes(self, path: Path) -> bytes:
        """Sections are widened to whole 8-byte words, which never reaches another memory page."""
        spans = ((x - x % 8, min(size + x % 8, _MOST_BYTES)) for x, size in self._sections[path])
        return b"".join(ctypes.string_at(x, size + -size % 8) for x, size in spans)


def _mapped_libraries() -> dict[Path, int]:
    """Return the start address of each loaded library. This works only on Linux."""
    starts: dict[str, int] = {}
    writable = set()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            words = line.split(maxsplit=5)
            if len(words) == 6 and words[5].startswith("/") and not line.endswith("(deleted)"):
                addresses, permissions, offset, _, _, path = words
                if not int(offset, 16):
                    starts.setdefault(path, int(addresses.partition("-")[0], 16))
                if permissions == "rw-p":
                    writable.add(path)
    return {Path(path): start for path, start in starts.items() if path in writable}


def _sections(path: Path, start: int) -> list[tuple[int, int]]:
    """Return the address and size of .data and .bss, from the ELF file's table of sections."""
    with contextlib.suppress(OSError, struct.error, IndexError), path.open("rb") as file:
        header = file.read(64)
        if not header.startswith(_ELF_64_LITTLE_ENDIAN):
            return []
        (table,) = struct.unpack_from("<Q", header, 40)
        size, count, names_index = struct.unpack_from("<3H", header, 58)
        file.seek(table)
        raw = file.read(size * count)
        sections = [_SECTION.unpack_from(raw, size * i) for i in range(count)]
        file.seek(sections[names_index][4])
        names = file.read(sections[names_index][5])
        found = [(start + x[3], x[5]) for x in sections if names.startswith(_WANTED, x[0])]
        return [span for span in found if _is_readable(*span)]
    return []


def _is_readable(address: int, size: int) -> bool:
    """A library that was linked for a fixed address is not where its sections seem to be."""
    with (
        contextlib.suppress(OSError, OverflowError),
        Path("/proc/self/mem").open("rb", 0) as memory,
    ):
        memory.seek(address)
        return len(memory.read(wanted := min(size, _MOST_BYTES))) == wanted
    return False
