"""Builds the instances of an env in this process, or each in its own if they would share state."""

from __future__ import annotations

import contextlib
import functools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

from exarl_lite import references
from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.loading import build_env, named_env, whole_env
from exarl_lite.envs.restarts import cause_of
from exarl_lite.envs.sharing.detector import SharedStateDetector
from exarl_lite.envs.sharing.process import ProcessEnv, pickled_settings
from exarl_lite.envs.solver.copies import numbered_with_children
from exarl_lite.errors import RunError, UsageError

OWN_PROCESS = "own_process"  # the key in `metadata` by which an env says whether it needs one
_INSTANCES_WATCHED, _CALLS_WATCHED = 4, {"reset": 3, "step": 8}
ONE_INSTANCE = "set envs_per_actor to 1 and eval_episodes to 0"
_IF_MISTAKEN = (
    f'If the instances are independent, set the env\'s metadata["{OWN_PROCESS}"] to False.'
)
# These outlive a run, because a library stays loaded and may end the process if it is reopened.
_built_here: set[str] = set()  # each env's name, with its plain arguments
_libraries_here: dict[str, str | None] = {}  # by env's name: its library with static variables


class EnvFactory:
    """Builds instances with `make`, or else from the settings and `kwargs`.

    It watches the first resets and steps of the first instances, and makes no calls of its own.
    An instance that must move to its own process does so at its next call, and starts a new
    episode. `several` says whether more than one instance is expected.
    """

    def __init__(
        self,
        settings: Settings,
        report: Callable[[str], None],
        *,
        make: Callable[[], Any] | None = None,
        several: bool = True,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._settings, self._report = settings, report
        self._several, self._kwargs = several, kwargs or {}
        build = functools.partial(build_env, settings)
        self._make = make or (lambda: whole_env(settings, build, **self._kwargs))
        self._detector, self._declared = SharedStateDetector(), None
        self._adapters: list[EnvAdapter] = []
        self._calls: Counter[tuple[EnvAdapter, str]] = Counter()
        self._left_behind: list[Any] = []  # closing these early might close the shared simulator
        self._reason: str | None = None  # why new instances get their own processes
        self._to_move: list[EnvAdapter] = []
        self._pickles: list[bytes] | None = None
        self._built = self._most_open = 0
        self._failed_last = self._has_told = self._is_watched_call = False
        plain = [x for x in settings.env_kwargs.values() if isinstance(x, str | int | float)]
        self._name = references.name_of(named_env(settings))
        self._key = f"{self._name} {plain}"
        self._was_built_earlier = self._key in _built_here

    def build(self) -> Any:
        library = _libraries_here.get(self._name) if self._several and not self._built else None
        if library is not None and self._reason is None and self._can_move():
            self._reason = f"this process has used its library {library} before"
            if isinstance(source := self._settings.env, str) and ":" in source:
                with contextlib.suppress(UsageError):  # so that the run knows the env's files
                    references.import_source(source.rpartition(":")[0], "env")
        if self._reason is not None:
            return self._in_own_process()
        try:
            env = self._make()
        except (Exception, SystemExit) as error:
            may_be_open = (
                0 < len(self._open_adapters()) >= self._most_open
                or (self._failed_last if self._built else self._was_built_earlier)
            )  # fmt: skip
            self._failed_last = True
            if not may_be_open or (env := self._retry_elsewhere(error, "building")) is None:
                raise
        else:
            self.adopt(env)
        return env

    def _open_adapters(self) -> list[EnvAdapter]:
        return [adapter for adapter in self._adapters if adapter.env is not None]

    def adopt(self, env: Any) -> None:
        """Take note of an instance that is open in this process, whoever has built it."""
        self._built, self._failed_last = self._built + 1, False
        self._most_open = max(self._most_open, len(self._open_adapters()) + 1)
        layers = _layers(env)
        metadata = (getattr(layer, "metadata", None) for layer in layers)
        declared = (x.get(OWN_PROCESS) for x in metadata if isinstance(x, dict))
        self._declared = next((x for x in declared if x is not None), None)
        if self._declared:
            self._detector.reason = f'its metadata["{OWN_PROCESS}"] is True'
            self._detector.is_sure = True
        elif self._declared is None:
            self._detector.instances += layers
            if self._built <= 2:
                self._detector.search(layers)
        _built_here.add(self._key)
        _libraries_here[self._name] = self._detector.libraries.with_variables
        self._separate_if_shared(env, keeps_its_state=True)

    def _retry_elsewhere(self, error: BaseException, doing: str) -> ProcessEnv | None:
        """Some simulators open only once in a process. Return None if a new one does not help."""
        if isinstance(error, UsageError | RunError) or self._declared is False:
            return None
        self._reason = f"{doing} another in one process raised {cause_of(error)}"
        with contextlib.suppress(Exception, SystemExit):
            if self._can_move():
                return self._in_own_process()
        self._reason = None
        where = "name it as path/file.py:Class, or " * (not isinstance(self._settings.env, str))
        if not self._pickles or where:
            error.add_note(f"If a process can hold only one instance, {where}{ONE_INSTANCE}.")
        return None

    def _can_move(self) -> bool:
        if self._pickles is None:
            on_ranks = self._settings.process_per_env > 1
            self._pickles = [] if on_ranks else pickled_settings(self._settings, self._kwargs)
        return bool(self._pickles)

    def _in_own_process(self) -> ProcessEnv:
        assert self._pickles
        while True:
            try:
                with numbered_with_children():
                    env = ProcessEnv(self._pickles[0])
                break
            except (Exception, SystemExit) as error:
                if len(self._pickles) == 1:
                    error.add_note(f"The env needs a process of its own, as {self._reason}.")
                    raise
                del self._pickles[0]
        self._tell(f"further instances of the env get a process each, as {self._reason}")
        return env

    def _tell(self, notice: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._report(notice.rstrip(".") + ".")

    def watch(self, adapter: EnvAdapter) -> EnvAdapter:
        """Call this with the adapter of each env that `build` has returned."""
        if not isinstance(adapter.env, ProcessEnv):
            is_watched = self._declared is None and len(self._adapters) < _INSTANCES_WATCHED
            adapter.watcher = self if is_watched else None
        elif self._adapters:  # only the first adapter can see inside its env
            own = adapter.layout
            adapter.layout = self._adapters[0].layout._replace(rows=own.rows, copies=own.copies)
        self._adapters.append(adapter)
        return adapter

    def must_move(self, adapter: EnvAdapter) -> bool:
        return adapter in self._to_move

    def reset(self, adapter: EnvAdapter, reset: Callable[..., None], seed: int | None) -> None:
        is_here = not isinstance(adapter.env, ProcessEnv)
        if self.must_move(adapter):
            if is_here:  # a restart may have moved it already
                self._replace_env(adapter, self._in_own_process())
            self._to_move.remove(adapter)
            adapter.watcher = None
            return reset(random.getrandbits(31) if seed is None else seed)
        self.before(adapter, "reset")
        try:
            reset(seed)
        except (Exception, SystemExit) as error:
            # If `reset` opens the simulator, the second instance's first reset finds it open.
            may_be_open = adapter in self._adapters[1:2] and self._calls[adapter, "reset"] == 1
            env = self._retry_elsewhere(error, "resetting") if is_here and may_be_open else None
            if env is None:
                raise
            self._replace_env(adapter, env)
            self._to_move += [x for x in self._adapters[2:] if x not in self._to_move]
            return reset(seed)
        return self.after(adapter, "reset")

    def _replace_env(self, adapter: EnvAdapter, env: ProcessEnv) -> None:
        self._left_behind.append(adapter.env)
        adapter.env, adapter.watcher = env, None

    def before(self, adapter: EnvAdapter, call: str) -> None:
        self._is_watched_call = self._calls[adapter, call] < _CALLS_WATCHED[call]
        if self._is_watched_call:
            self._calls[adapter, call] += 1
            self._detector.before_call()
        elif all(self._calls[adapter, x] >= count for x, count in _CALLS_WATCHED.items()):
            adapter.watcher = None

    def after(self, adapter: EnvAdapter, call: str) -> None:
        if not self._is_watched_call or isinstance(adapter.env, ProcessEnv):
            return
        if self._calls.total() == 1:  # a first reset may load the simulator
            self._detector.search(_layers(adapter.env))
            _libraries_here[self._name] = self._detector.libraries.with_variables
        self._detector.after_call(call)
        self._separate_if_shared(adapter.env, keeps_its_state=call == "reset")

    def _separate_if_shared(self, env: Any, *, keeps_its_state: bool) -> None:
        """`keeps_its_state` says that no other instance has used the simulator in this episode."""
        if self._detector.reason is None:
            return
        if len(interface.copies_in(env)) > 1:
            self._cannot_separate("The copies of the vector env", "Use an AsyncVectorEnv")
        if self._reason is not None:
            return
        if self._can_move():
            self._reason, here = self._detector.reason, self._open_adapters()
            stays = keeps_its_state or len(here) == 1
            self._to_move = [x for x in here if not (stays and x.env is env)]
            for adapter in self._to_move:
                adapter.watcher = self
        elif self._several or len(self._adapters) > 1:
            on_ranks = self._settings.process_per_env > 1
            cure = "An env on several ranks cannot have a process of its own, so" if on_ranks else (
                "It cannot be sent to a process of its own, as env, env_kwargs or env_wrappers "
                "cannot be pickled. Name its code as path/file.py:Class, or"
            )  # fmt: skip
            self._cannot_separate("The instances of the env", f"{cure} {ONE_INSTANCE}")

    def _cannot_separate(self, who: str, cure: str) -> None:
        rest = f"one simulator, as {self._detector.reason}. {cure}. {_IF_MISTAKEN}"
        if self._detector.is_sure:
            raise UsageError(f"{who} share {rest}")
        self._tell(f"{who} may share {rest}")

    def close(self) -> None:
        """Call this after closing the adapters. The shared simulator may be closed by then."""
        while self._left_behind:
            with contextlib.suppress(Exception, SystemExit):
                self._left_behind.pop().close()


def _layers(env: Any) -> list[Any]:
    """These include a vector env's copies, and the local part of an env on several ranks."""
    inside = [layer for copy in interface.copies_in(env) for layer in interface.layers(copy)]
    return [*interface.layers(env), *inside, interface.unwrapped(env)]
