"""Standard output and error. Whatever becomes of them, printing never ends a run."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


def program() -> str:
    """As the user would type it."""
    return "exarl-lite" if Path(sys.argv[0]).name == "exarl-lite" else "python -m driver"


def tell(notice: str) -> None:
    print(f"Notice: {notice}", file=sys.stderr, flush=True)


@contextmanager
def ignoring_stream_errors(of: type[OSError] = OSError) -> Iterator[None]:
    """Inside `with`, such an error of either stream is not raised, in the user's code too."""
    with (
        contextlib.redirect_stdout(_Stream(sys.stdout or _nowhere(), of)),
        contextlib.redirect_stderr(_Stream(sys.stderr or _nowhere(), of)),
    ):
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def _nowhere() -> TextIO:
    """For a stream that was closed at the start, whose number no log may take."""
    return open(os.devnull, "w")  # noqa: PTH123


class _Stream:
    """Once its reader has gone it drops all text. It escapes what its encoding lacks."""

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
        """The stream stays open. At the exit, TensorFlow's logging takes this for a log file."""

    def _drop(self) -> None:
        """At the level of the descriptor, so that it holds for compiled code, and at the exit."""
        with contextlib.suppress(OSError), _nowhere() as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
