"""Imports Keras on the right backend and device, without its start-up messages."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from exarl_lite.backend.imports import fast_keras_import
from exarl_lite.errors import UsageError
from exarl_lite.variables import set_to

_BACKENDS = ("tensorflow", "jax")
# Without these, the first process to use a GPU takes most of its memory.
_MEMORY_AS_NEEDED = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
VARIABLES = ("KERAS_BACKEND", "TF_CPP_MIN_LOG_LEVEL", *_MEMORY_AS_NEEDED)  # a run restores them
owns_process = False  # true on the command line; a library must not call gc.freeze()


def gpu_memory_as_needed() -> AbstractContextManager[None]:
    """Enter it before any of the user's code is loaded: a simulator may use JAX or TensorFlow."""
    return set_to(_unset_memory_variables())


def _unset_memory_variables() -> dict[str, str]:
    return {name: value for name, value in _MEMORY_AS_NEEDED.items() if name not in os.environ}


def choose_backend(name: str, *, verbose: bool = False) -> None:
    """Call before any of the user's code, which may import Keras, is loaded."""
    if "keras" in sys.modules:
        if (loaded := sys.modules["keras"].backend.backend()) != name:
            raise UsageError(
                f"backend is {name}, but this process has imported Keras on {loaded}, and Keras "
                f"cannot switch. Start a new process, with KERAS_BACKEND={name} if you import "
                "Keras yourself."
            )
    elif importlib.util.find_spec(name) is None:
        extra = "[jax]" if name == "jax" else ""
        raise UsageError(f'backend is {name}, which is not installed: pip install ".{extra}".')
    os.environ["KERAS_BACKEND"] = name
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if verbose else "3")


def start_keras(threads: int | None = None, *, use_gpu: bool = True) -> None:
    """Use the chosen backend, or else any that is installed."""
    if "keras" in sys.modules:
        name = sys.modules["keras"].backend.backend()
    else:
        name = os.environ.get("KERAS_BACKEND")
    if name not in _BACKENDS:
        name = next(filter(importlib.util.find_spec, _BACKENDS), _BACKENDS[0])
    choose_backend(name)
    os.environ.update(_unset_memory_variables())
    # XLA sizes its thread pools by NPROC.
    sized = name == "jax" and threads is not None and "NPROC" not in os.environ
    quiet = os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3"
    with (
        stderr_captured() if quiet else nullcontext(),
        fast_keras_import(hidden={*_BACKENDS} - {name}, owns_process=owns_process),
        set_to({"NPROC": str(threads)} if sized else {}),
    ):
        from exarl_lite.backend import interface as backend

        if name == "jax" and owns_process:
            backend.keras_finds_tensorflow()  # while it is hidden; its import takes seconds
        backend.configure(threads, use_gpu=use_gpu)
        backend.gpu_name()  # which starts the devices, and their messages


@contextmanager
def stderr_captured() -> Iterator[None]:
    """Drop what compiled code writes to standard error, unless the `with` fails."""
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
