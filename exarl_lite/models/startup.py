"""Imports Keras, in the few processes that need it, on the right device and without chatter."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from exarl_lite.errors import UsageError
from exarl_lite.models.importing import quickly

_BACKENDS = ("tensorflow", "jax")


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
    """On the backend that was chosen, or else on any. The defaults leave its devices alone."""
    if "keras" in sys.modules:
        name = sys.modules["keras"].backend.backend()
    else:
        name = os.environ.get("KERAS_BACKEND")
    if name not in _BACKENDS:
        name = next(filter(importlib.util.find_spec, _BACKENDS), _BACKENDS[0])
    choose_backend(name)
    # Memory is taken as it is needed, so that learners can share a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    variables = {"JAX_PLATFORMS": "cpu"} if name == "jax" and not use_gpu else {}
    if name == "jax" and threads is not None:
        variables["NPROC"] = str(threads)  # XLA sizes its thread pools by it
    quiet = os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3"
    with (
        output_held() if quiet else nullcontext(),
        quickly(hidden={*_BACKENDS} - {name}),
        _set(variables),
    ):
        from exarl_lite.models import backend

        backend.configure(threads, use_gpu=use_gpu)
        backend.gpu_name()  # which starts the devices, and their messages


@contextmanager
def _set(variables: dict[str, str]) -> Iterator[None]:
    added = variables.keys() - os.environ.keys()
    os.environ.update({key: variables[key] for key in added})
    try:
        yield
    finally:
        for key in added:
            del os.environ[key]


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
