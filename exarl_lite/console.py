"""Standard output and error. A failure to print never ends a run."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


def program() -> str:
    """The command that the user typed to start this program."""
    return "exarl-lite" if Path(sys.argv[0]).name == "exarl-lite" else "python -m driver"


def tell(notice: str) -> None:
    print(f"Notice: {notice}", file=sys.stderr, flush=True)


@contextmanager
def ignoring_stream_errors(of: type[OSError] = OSError) -> Iterator[None]:
    """This holds for the user's code too."""
    with (
        contextlib.redirect_stdout(_Stream(sys.stdout or _devnull(), of)),
        contextlib.redirect_stderr(_Stream(sys.stderr or _devnull(), of)),
    ):
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def _devnull() -> TextIO:
    """This takes a closed stream's descriptor, so that no log file gets it."""
    return open(os.devnull, "w")  # noqa: PTH123


class _Stream:
    """Drops all text once its reader has gone, and escapes what its encoding lacks."""

    def __init__(self, stream: TextIO, tolerated: type[OSError]) -> None:
        self._stream, self._tolerated = stream, tolerated

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except UnicodeEncodeError:
            encoding = self._stream.encoding
            self.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except self._tolerated:
            self._drop()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except self._tolerated:
            self._drop()

    def close(self) -> None:
        """Do nothing. TensorFlow's logging closes this at exit, taking it for a log file."""

    def _drop(self) -> None:
        """Redirect the descriptor itself, so that compiled code's output is dropped too."""
        with contextlib.suppress(OSError), _devnull() as devnull:
            os.dup2(devnull.fileno(), self._stream.fileno())
