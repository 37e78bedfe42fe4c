"""The process that holds one env for a `ProcessEnv`. It ends with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium

from exarl_lite import forks, paths
from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.loading import build_env, whole_env
from exarl_lite.envs.many import vector_interface
from exarl_lite.envs.sharing.process import ABANDON, STOP_SIGNALS
from exarl_lite.errors import RunError, UsageError
from exarl_lite.seeding import seed_global_generators

_PR_SET_PDEATHSIG = 1


class _Abandoned(BaseException):
    """The parent has stopped waiting for the call under way."""


class _EnvServer:
    """Its methods are the requests of a `ProcessEnv`."""

    env: Any = None

    def build(self, pickled: bytes, variables: Mapping[str, str], seed: int) -> None:
        for name in variables.keys() - os.environ.keys():  # the parent hides these from children
            os.environ[name] = variables[name]
            os.unsetenv(name)
        values, kwargs, specs = pickle.loads(pickled)
        gymnasium.registry.update({spec.id: spec for spec in specs})
        seed_global_generators(seed)
        settings = Settings.model_construct(**values)
        self.env = env = whole_env(settings, functools.partial(build_env, settings), **kwargs)
        self._is_vector = hasattr(env, "single_action_space")
        vector_interface.keep_fractional_durations(env)

    def reset(self, arguments: dict[str, Any]) -> Any:
        if arguments.get("seed") is not None:
            seed_global_generators(arguments["seed"])
        answer = self.env.reset(**arguments)
        if self._is_vector:
            vector_interface.cancel_autoreset(self.env)
        return answer

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def get(self, name: str) -> tuple[bool, Any]:
        """Return (True, None) for a method, and (False, its value) for any other attribute."""
        if name == "action_masks":
            self._masks = (vector_interface if self._is_vector else interface).mask_method(self.env)
            return self._masks is not None, None
        if name == "autoreset_mode":
            return False, interface.autoreset_mode(self.env)
        value = getattr(self.env, name)
        return (True, None) if callable(value) else (False, value)

    def call(self, name: str, *arguments: Any) -> Any:
        method: Any = self._masks if name == "action_masks" else getattr(self.env, name)
        return method(*arguments)

    def close(self) -> None:
        env, self.env = self.env, None
        if hasattr(env, "close"):
            env.close()


def serve(descriptor: int, parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    pipe, server = Connection(descriptor), _EnvServer()

    def abandon(*_: object) -> None:
        if server.env is not None:
            raise _Abandoned

    handlers = dict.fromkeys(STOP_SIGNALS, lambda *_: None) | {ABANDON: abandon}
    with (
        forks.handling(handlers),
        forks.undone_in_children(pipe.close),
        paths.pinned_start_folder(),
    ):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with contextlib.suppress(EOFError, OSError, _Abandoned):
            while True:
                pipe.send_bytes(_reply(server, *pickle.loads(pipe.recv_bytes())))
        with contextlib.suppress(Exception, _Abandoned):  # nobody is left to tell
            server.close()


def _reply(server: _EnvServer, request: str, *arguments: Any) -> bytes:
    try:
        value = getattr(server, request)(*arguments)
        try:
            return pickle.dumps((None, value), pickle.HIGHEST_PROTOCOL)
        except Exception:
            return cloudpickle.dumps((None, _sendable(value)))
    except (Exception, SystemExit) as error:
        return cloudpickle.dumps((_sendable_error(error), None))


def _sendable(value: Any) -> Any:
    """Replace whatever cannot be pickled, such as a handle in `info`, with None."""
    if type(value) in (tuple, list):
        return type(value)(map(_sendable, value))
    if isinstance(value, Mapping):
        return {key: _sendable(item) for key, item in value.items()}
    return value if _survives_pickling(value) else None


def _sendable_error(error: BaseException) -> BaseException:
    """A traceback cannot be pickled, so a note says where the error was raised."""
    *_, place = traceback.extract_tb(error.__traceback__)
    if not _survives_pickling(error):
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, UsageError | RunError):
        error.add_note(f"In the env's own process, at {place.filename}, line {place.lineno}.")
    return error


def _survives_pickling(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True
