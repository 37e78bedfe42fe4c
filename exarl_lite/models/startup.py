"""Imports Keras, in the few processes that need it, without TensorFlow's start-up chatter."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext


def start_keras(threads: int | None = None, *, use_gpu: bool = True) -> None:
    """The defaults leave TensorFlow as it is. Set TF_CPP_MIN_LOG_LEVEL=0 to see its messages."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    with output_held() if quiet else nullcontext():
        from exarl_lite.models import backend

        backend.configure(threads, use_gpu=use_gpu)


@contextmanager
def output_held() -> Iterator[None]:
    """Drop what compiled code writes to standard error, unless the block fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
