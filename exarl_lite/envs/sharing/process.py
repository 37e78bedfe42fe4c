"""An env in a process of its own. `worker.py` is the other end."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
import pickle
import random
import signal
import subprocess
import sys
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import gymnasium

from exarl_lite import paths, references
from exarl_lite.config.settings import Settings
from exarl_lite.envs.loading import named_env
from exarl_lite.envs.solver.process import describe_exit
from exarl_lite.errors import EnvOutputError

# A scheduler sends these to every process of a job. Only the run acts on them, not the worker.
STOP_SIGNALS = [getattr(signal, f"SIG{x}") for x in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU")]
ABANDON = signal.SIGURG  # asks the worker to leave its call, and to close the env
_SECONDS_TO_END = 3.0
_KEYS = ("env", "env_kwargs", "env_ranges", "env_wrappers", "load_env_module", "load_env_path")
_KEYS_OF_SOLVERS = ("output_dir", "actor_timeout", "reward_function")  # and of FMUs
_LOCAL = frozenset({"env", "unwrapped"})  # what is inside the env stays in its process
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from exarl_lite.envs.sharing import worker; "
    "worker.serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), ctypes.CDLL):
            raise pickle.PicklingError("a loaded library cannot be sent to another process")
        return super().reducer_override(value)


def pickled_settings(settings: Settings, kwargs: dict[str, Any]) -> list[bytes]:
    """Return the pickles from which a worker may build the env, in the order to try them.

    A class from the user's script is first sent by value, and then by its name for import.
    """
    values = {key: getattr(settings, key) for key in (*_KEYS, *_KEYS_OF_SOLVERS)}
    env, specs, pickles = named_env(settings), [], []
    if isinstance(env, str) and ":" not in env:  # the script may have registered it
        specs = [x for x in gymnasium.registry.values() if env in (x.id, x.id.rpartition("-v")[0])]
    ways = [env]
    if getattr(env, "__module__", None) == "__main__" and "<" not in references.name_of(env):
        ways.append(references.name_of(env))
    for way in ways:
        with contextlib.suppress(Exception):
            _Pickler(file := io.BytesIO()).dump((values | {"env": way}, kwargs, specs))
            pickles.append(file.getvalue())
    return pickles


class ProcessEnv:
    """A proxy for an env of any kind, with its wrappers. Each call waits for its reply."""

    def __init__(self, pickled: bytes) -> None:
        self._pipe, its_end = Pipe()
        self._is_waiting = False
        folders = [entry or str(paths.start_folder()) for entry in sys.path]
        arguments = [str(its_end.fileno()), str(os.getpid()), *map(str, folders)]
        with its_end:
            # The worker inherits the mask, and lifts it once it has its handlers.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    stdin=subprocess.DEVNULL,
                    cwd=paths.start_folder(),
                    pass_fds=[its_end.fileno()],
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        try:
            self._ask("build", pickled, dict(os.environ), random.getrandbits(31))
        except BaseException:
            self._end()
            raise

    def reset(self, **arguments: Any) -> Any:
        return self._ask("reset", arguments)

    def step(self, action: Any) -> Any:
        return self._ask("step", action)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _LOCAL:
            raise AttributeError(name)
        is_method, value = self._ask("get", name)
        return functools.partial(self._ask, "call", name) if is_method else value

    def close(self) -> None:
        try:
            if not (self._is_waiting or self._pipe.closed):
                self._ask("close")
        finally:
            self._end()

    def _ask(self, *request: Any) -> Any:
        if self._is_waiting or self._pipe.closed:
            raise EnvOutputError("The env's process takes no more calls.", "exception")
        message, self._is_waiting = pickle.dumps(request), True
        try:
            self._pipe.send_bytes(message)
            answer = self._pipe.recv_bytes()
        except (EOFError, OSError):
            self._end()
            how = describe_exit(self._process.returncode)
            raise EnvOutputError(f"The env's process {how}.", "exception") from None
        self._is_waiting = False
        error, value = pickle.loads(answer)
        if error is not None:
            raise error
        return value

    def _end(self) -> None:
        self._pipe.close()
        if self._is_waiting:
            self._process.send_signal(ABANDON)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)
        finally:
            self._process.kill()
            self._process.wait()
