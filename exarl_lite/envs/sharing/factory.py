"""Builds the instances of an env in this process, or each in its own if they would share state."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from exarl_lite import references
from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.adapter import EnvAdapter, cause_of
from exarl_lite.envs.loading import build_env, wrap_env
from exarl_lite.envs.sharing.detector import Reading, SharedStateDetector
from exarl_lite.envs.sharing.process import ProcessEnv, recipes
from exarl_lite.errors import RunError, UsageError

OWN_PROCESS = "own_process"  # the key of `metadata` by which an env says what it needs
_INSTANCES_WATCHED, _CALLS_WATCHED = 4, {"reset": 3, "step": 8}  # the first so many
ONE_INSTANCE = "set envs_per_actor to 1 and eval_episodes to 0"
_IF_MISTAKEN = (
    f'If the instances are independent, set the env\'s metadata["{OWN_PROCESS}"] to False.'
)
# Of all runs and commands in this process: each env that was built, with its plain arguments.
_built_here: set[str] = set()
# By env, a library with static variables. It stays loaded, and may end the process if reopened.
_libraries_here: dict[str, str | None] = {}


class EnvFactory:
    """`make` builds an instance here, with its wrappers. `kwargs` are those that it adds.

    Watching takes no reset or step of its own. An instance that has to move to a process of its
    own does so at its next call, and begins its episode again.
    """

    def __init__(
        self,
        settings: Settings,
        report: Callable[[str], None],
        *,
        make: Callable[[], Any] | None = None,
        several: bool = True,  # whether more than one is expected
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._settings, self._report = settings, report
        self._several, self._kwargs = several, kwargs or {}
        self._make = make or (lambda: wrap_env(build_env(settings, **self._kwargs), settings))
        self._evidence, self._declared = SharedStateDetector(), None
        self._guards: list[EnvAdapter] = []
        self._calls: Counter[tuple[int, str]] = Counter()
        self._left_behind: list[Any] = []
        self._reason: str | None = None  # for which new instances get processes
        self._to_move: list[EnvAdapter] = []
        self._recipes: list[bytes] | None = None
        self._built = self._most_open = 0
        self._failed_last = self._has_told = False
        plain = [x for x in settings.env_kwargs.values() if isinstance(x, str | int | float)]
        self._name = references.name_of(settings.env)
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
        others = self._open_now()
        try:
            env = self._make()
        except (Exception, SystemExit) as error:
            is_suspect = (
                0 < others >= self._most_open
                or (self._built and self._failed_last)
                or (self._was_built_earlier and not self._built)
            )
            self._failed_last = True
            if not is_suspect:
                raise
            return self._after_failure(error, "building another")
        self.adopt(env)
        return env

    def _open_now(self) -> int:
        return sum(guard.env is not None for guard in self._guards)

    def adopt(self, env: Any) -> None:
        """An instance that is open in this process, whether `build` or another has made it."""
        self._built, self._failed_last = self._built + 1, False
        self._most_open = max(self._most_open, self._open_now() + 1)
        layers = _layers(env)
        said = (x.get(OWN_PROCESS) for layer in layers if isinstance(x := _metadata(layer), dict))
        self._declared = next((x for x in said if x is not None), None)
        if self._declared is not None:
            if self._declared:
                self._evidence.reason = f'its metadata["{OWN_PROCESS}"] is True'
                self._evidence.is_strong = True
        else:
            self._evidence.add(layers)
            if self._built <= 2:
                self._evidence.search(layers)
        _built_here.add(self._key)
        _libraries_here[self._name] = self._evidence.library_with_variables
        if self._evidence.reason is not None:
            self._act_on_evidence(env, keeps_its_state=True)

    def _after_failure(self, error: BaseException, doing: str) -> ProcessEnv:
        """Some simulators open only once in a process. Raises `error` if this is no such case."""
        if isinstance(error, UsageError | RunError) or self._declared is False:
            raise error
        self._reason = f"{doing} in one process raised {cause_of(error)}"
        with contextlib.suppress(Exception, SystemExit):
            if self._can_move():
                return self._in_own_process()
        self._reason = None
        where = "name it as path/file.py:Class, or " * (not isinstance(self._settings.env, str))
        if not self._recipes or where:
            error.add_note(f"If a process can hold only one instance, {where}{ONE_INSTANCE}.")
        raise error

    def _can_move(self) -> bool:
        if self._recipes is None:
            on_ranks = self._settings.process_per_env > 1
            self._recipes = [] if on_ranks else list(recipes(self._settings, self._kwargs))
        return bool(self._recipes)

    def _in_own_process(self) -> ProcessEnv:
        assert self._recipes
        while True:
            try:
                env = ProcessEnv(self._recipes[0])
                break
            except (Exception, SystemExit) as error:
                if len(self._recipes) == 1:
                    error.add_note(f"The env needs a process of its own, as {self._reason}.")
                    raise
                del self._recipes[0]
        self._tell(f"further instances of the env get a process each, as {self._reason}")
        return env

    def _tell(self, notice: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._report(notice.rstrip(".") + ".")

    def watch(self, guard: EnvAdapter) -> EnvAdapter:
        """Takes the guard of an env that `build` has given."""
        if not isinstance(guard.env, ProcessEnv):
            is_watched = self._declared is None and len(self._guards) < _INSTANCES_WATCHED
            guard.watcher = self if is_watched else None
        elif self._guards:  # which knows what is inside the env
            first = self._guards[0].layout
            guard.layout = first._replace(rows=guard.layout.rows, copies=guard.layout.copies)
        self._guards.append(guard)
        return guard

    def must_move(self, guard: EnvAdapter) -> bool:
        return guard in self._to_move

    def move(self, guard: EnvAdapter) -> None:
        if not isinstance(guard.env, ProcessEnv):  # as it is after a restart
            env = self._in_own_process()
            self._left_behind.append(guard.env)  # closing it might close the common simulator
            guard.env = env
        self._to_move.remove(guard)
        guard.watcher = None

    def before(self, guard: EnvAdapter, call: str) -> Reading | None:
        calls = self._calls
        if calls[id(guard), call] < _CALLS_WATCHED[call]:
            calls[id(guard), call] += 1
            return self._evidence.read()
        if all(calls[id(guard), x] >= count for x, count in _CALLS_WATCHED.items()):
            guard.watcher = None
        return None

    def after(self, guard: EnvAdapter, call: str, before: Reading | None) -> None:
        if before is None or isinstance(guard.env, ProcessEnv):
            return
        if self._calls.total() == 1:  # a first reset may load the simulator
            self._evidence.search(_layers(guard.env))
            _libraries_here[self._name] = self._evidence.library_with_variables
        self._evidence.compare(before, call)
        if self._evidence.reason is not None:
            self._act_on_evidence(guard.env, keeps_its_state=call == "reset")

    def after_failed_reset(self, guard: EnvAdapter, error: BaseException) -> bool:
        """Whether the instance has moved, as a simulator that its reset opens was open already."""
        resets = [self._calls[id(x), "reset"] for x in self._guards]
        is_second = resets[1:2] == [1] and guard is self._guards[1]
        if not is_second or isinstance(guard.env, ProcessEnv):
            return False
        try:
            env = self._after_failure(error, "resetting another")
        except (Exception, SystemExit):
            return False
        self._left_behind.append(guard.env)
        guard.env, guard.watcher = env, None
        self._to_move += [x for x in self._guards[2:] if x not in self._to_move]
        return True

    def _act_on_evidence(self, env: Any, *, keeps_its_state: bool) -> None:
        """`keeps_its_state`: no other instance has touched the simulator in this one's episode."""
        copies = getattr(getattr(env, "unwrapped", env), "envs", None)
        if isinstance(copies, list) and len(copies) > 1:
            self._cannot_separate("The copies of the vector env", "Use an AsyncVectorEnv")
        if self._reason is not None:
            return
        if self._can_move():
            self._reason = self._evidence.reason
            here = [x for x in self._guards if x.env is not None]
            stays = keeps_its_state or len(here) == 1
            self._to_move = [x for x in here if not (stays and x.env is env)]
            for guard in self._to_move:
                guard.watcher = self
        elif self._several or len(self._guards) > 1:
            on_ranks = self._settings.process_per_env > 1
            cure = "An env on several ranks cannot have a process of its own, so" if on_ranks else (
                "It cannot be sent to a process of its own, as env, env_kwargs or env_wrappers "
                "cannot be pickled. Name its code as path/file.py:Class, or"
            )  # fmt: skip
            self._cannot_separate("The instances of the env", f"{cure} {ONE_INSTANCE}")

    def _cannot_separate(self, who: str, cure: str) -> None:
        rest = f"one simulator, as {self._evidence.reason}. {cure}. {_IF_MISTAKEN}"
        if self._evidence.is_strong:
            raise UsageError(f"{who} share {rest}")
        self._tell(f"{who} may share {rest}")

    def close(self) -> None:
        """After the guards have closed. The simulator that these shared may be closed by then."""
        while self._left_behind:
            with contextlib.suppress(Exception, SystemExit):
                self._left_behind.pop().close()


def _layers(env: Any) -> list[Any]:
    """With the copies of a vector env, and the part of an env that is on several ranks."""
    inner = getattr(env, "unwrapped", env)
    copies = getattr(inner, "envs", None)
    inside = [x for y in copies for x in interface.layers(y)] if isinstance(copies, list) else []
    return [*interface.layers(env), *inside, inner]


def _metadata(layer: Any) -> Any:
    return getattr(layer, "metadata", None)
