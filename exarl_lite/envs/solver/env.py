"""`Solver`: the messages of `exarl.h`, as a Gymnasium env."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from exarl_lite import paths
from exarl_lite.console import tell
from exarl_lite.envs.observations import FEW_VALUES, LARGEST_FLOAT32
from exarl_lite.envs.solver.command import COPY, FOLDER, HOST, Command, with_programs_found
from exarl_lite.envs.solver.copies import Copy, numbered_with_children, open_copy
from exarl_lite.envs.solver.hosts import first_of, hosts_of, is_this_host
from exarl_lite.envs.solver.process import EndedError, SolverProcess
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

_HEADER, _NUMBER, _ANSWER = struct.Struct("=4i"), struct.Struct("=d"), struct.Struct("=i")
_MARK = 0x31525845
_OPEN, _OPEN_DISCRETE, _READY, _EXCHANGE, _INFO = range(1, 6)
_CALLS = {
    **dict.fromkeys((_OPEN, _OPEN_DISCRETE), "exarl_open"),
    _READY: "exarl_next_episode",
    _EXCHANGE: "exarl_exchange",
    _INFO: "exarl_info",
}
_RUNNING, _TERMINATED, _TRUNCATED = range(3)
_GO_ON, _STOP = _ANSWER.pack(1), _ANSWER.pack(0)
_MOST_VALUES, _LONGEST_KEY, _MOST_INFOS = 1 << 24, 1000, 10_000
_LARGEST_SEED = 2**31 - 1
_SHARE_OF_ACTOR_TIMEOUT = 0.8  # so that the solver is found stuck before its actor is

_defaults: ContextVar[tuple[str, float | None, str | None]] = ContextVar(
    "solvers", default=("solvers", None, None)
)
_told: set[str] = set()


@contextlib.contextmanager
def defaults_of_a_run(logs: str, actor_timeout: float | None, home: str | None) -> Iterator[None]:
    """Set the defaults of every `Solver` that is built inside `with`, even by the user's code.

    Its program and folder are looked for in `home` first, and then where the command began.
    """
    token = _defaults.set((logs, actor_timeout and _SHARE_OF_ACTOR_TIMEOUT * actor_timeout, home))
    try:
        with numbered_with_children():  # a vector env may start processes
            yield
    finally:
        _defaults.reset(token)


class Solver(gymnasium.Env[Any, Any]):
    """A Gymnasium env that runs your program, which makes the calls of `exarl.h` or `exarl.f90`.

    `command` is the program and its arguments, as a list. `folder` is its working folder.
    With `own_folder`, each instance works in a new folder, which starts as a copy of any `folder`.
    The program's output goes to a file in the folder `logs`.
    A program that does not answer within `timeout` seconds counts as hung.

    In the command, `{copy}` stands for the instance's number, `{folder}` for its own folder,
    `{host}` for its host, and `{name}` for the entry of `parameters` with that name.
    `hosts` is a list with a host for each instance, or the number of a Slurm job's nodes for each.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        folder: str | os.PathLike[str] | None = None,
        own_folder: bool = False,
        logs: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        hosts: Sequence[str] | int | None = None,
    ) -> None:
        usual_logs, usual_timeout, home = _defaults.get()
        starts = [paths.absolute(home or ""), paths.start_folder()]
        self._case = paths.absolute(paths.resolve_path(folder or ".", *starts))
        if not self._case.is_dir():
            raise UsageError(f"The Solver's folder, {folder}, is no folder.")
        if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
            raise UsageError(f"The Solver's timeout must be seconds above 0, not {timeout!r}.")
        self._template, self._starts, self._hosts = Command(command, parameters), starts, hosts
        self._works_apart, self._copies_case = own_folder, bool(own_folder and folder)
        self._timeout, self._logs = timeout or usual_timeout, paths.absolute(logs or usual_logs)
        self._copy: Copy | None = None
        try:
            self.observation_space, self.action_space = self._start()
        except BaseException:
            self.close()
            raise
        self._shape = self.action_space.shape or ()

    def _set_up(self, copy: Copy) -> None:
        """Settle the command, the working folder and the host."""
        template, hosts = self._template, hosts_of(copy.number, copy.actors, self._hosts)
        if "," in hosts and not template.uses(HOST):
            raise UsageError(
                f"The Solver's hosts give a copy {hosts}, but its command has no {{host}} to tell "
                'its launcher so. Add "--nodelist", "{host}" for srun, or "-host", "{host}".'
            )
        if copy.parameters is None:
            copy.parameters = frozenset(template.parameters)
        for name in sorted(template.parameters.keys() - copy.parameters):
            raise UsageError(f"Evaluation needs a usual value of {name}. Give it in parameters.")
        for notice in template.notices():
            if copy.number == 0 and notice not in _told:
                _told.add(notice)
                tell(notice)
        values = {COPY: str(copy.number), HOST: hosts}
        original = self._case if self._copies_case else None
        if template.uses(FOLDER):
            values[FOLDER] = str(copy.folder(original))
        self._command = with_programs_found(template.filled(values), [*self._starts, self._case])
        self._folder = copy.folder(original) if self._works_apart else self._case
        self._host = None if is_this_host(first_of(hosts)) else first_of(hosts)

    def _start(self) -> tuple[gymnasium.spaces.Box, gymnasium.Space[Any]]:
        if (copy := self._copy) is None:
            self._copy = copy = open_copy(self._logs)
            self._set_up(copy)
        self._process = SolverProcess(
            self._command, self._folder, copy.log, self._timeout, self._host, copy.cores
        )
        self._awaits_action = False
        kind, observations, actions, _ = self._next(_OPEN, _OPEN_DISCRETE)
        if not (0 < observations <= _MOST_VALUES and 0 < actions <= _MOST_VALUES):
            sizes = f"the sizes {observations} and {actions}"
            raise self._process.fault(f"opened with {sizes}; each must be 1 to {_MOST_VALUES:,}")
        self._observations = observations
        self._few = struct.Struct(f"={observations + 1}d") if observations <= FEW_VALUES else None
        observed = gymnasium.spaces.Box(-np.inf, np.inf, (observations,), np.float64)
        if kind == _OPEN_DISCRETE:
            return observed, gymnasium.spaces.Discrete(actions)
        low, high = np.frombuffer(self._process.receive(16 * actions)).reshape(2, actions)
        for entry in np.flatnonzero(~(low < high)):
            bounds = f"{low[entry]:g} to {high[entry]:g}"
            raise self._process.fault(f"opened with action {entry} going from {bounds}")
        return observed, gymnasium.spaces.Box(low, high, dtype=np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        if not self._is_ready():
            if self._start() != (self.observation_space, self.action_space):
                raise self._process.fault("opened with other sizes or bounds than before")
            self._next(_READY)
        drawn = int(self.np_random.integers(_LARGEST_SEED)) if seed is None else seed - 1
        self._process.send(_ANSWER.pack(1 + drawn % _LARGEST_SEED))
        observation, _, status, info = self._exchange()
        if status != _RUNNING:
            raise self._process.fault("began an episode with a status other than EXARL_RUNNING")
        return observation, info

    def _is_ready(self) -> bool:
        """Return False if the program must be restarted, after a fault or its only episode."""
        if not self._process.is_open:
            return False
        try:
            if self._awaits_action:
                self._process.send(_STOP)
            self._next(_READY)
        except EndedError as error:
            if not error.clean:
                raise
            return False
        return True

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not (self._awaits_action and self._process.is_open):
            raise gymnasium.error.ResetNeeded("The solver's episode is over. Call reset.")
        values = np.asarray(action, np.float64)
        if values.shape != self._shape and values.size != math.prod(self._shape):
            raise UsageError(f"The solver takes actions of {self.action_space}, not {action!r}.")
        self._process.send(_GO_ON + values.tobytes())
        observation, reward, status, info = self._exchange()
        return observation, reward, status == _TERMINATED, status == _TRUNCATED, info

    def _exchange(self) -> tuple[Array, float, int, dict[str, Any]]:
        process, self._awaits_action = self._process, False
        _, size, status, info = self._next(_EXCHANGE)
        if size != self._observations:
            raise process.fault(f"sent {size} observations, but opened with {self._observations}")
        if not _RUNNING <= status <= _TRUNCATED:
            raise process.fault(f"sent the status {status}, which is none of EXARL_RUNNING, "
                                "EXARL_TERMINATED and EXARL_TRUNCATED")  # fmt: skip
        data = process.receive(8 * (size + 1))
        values: Any = self._few.unpack(data) if self._few else np.frombuffer(data)
        if not (math.hypot(*values) if self._few else np.abs(values).max()) <= LARGEST_FLOAT32:
            for entry in np.flatnonzero(~(np.abs(values) <= LARGEST_FLOAT32)):
                what = f"entry {entry - 1} of its observation" if entry else "its reward"
                raise process.fault(f"sent {values[entry]:g} as {what}", "nan")
        self._awaits_action = status == _RUNNING
        return np.array(values[1:]), float(values[0]), status, info

    def _next(self, *expected: int) -> tuple[int, int, int, dict[str, Any]]:
        """Return the next expected header, and the `exarl_info` values that came before it."""
        process = self._process
        info: dict[str, Any] = {}
        for _ in range(_MOST_INFOS):
            header = process.receive(_HEADER.size, mid_message=False)
            mark, kind, first, second = _HEADER.unpack(header)
            if mark == _MARK and kind in expected:
                return kind, first, second, info
            if mark != _MARK or kind not in _CALLS:
                raise process.fault(f"sent {header!r}, which begins no message of exarl.h")
            if kind != _INFO:
                raise process.fault(_out_of_turn(kind, expected[0]))
            if not 0 < first <= _LONGEST_KEY:
                raise process.fault(f"gave info a key of {first} bytes, not 1 to {_LONGEST_KEY:,}")
            data = process.receive(_NUMBER.size + first)
            info[data[_NUMBER.size :].decode(errors="replace")] = _NUMBER.unpack_from(data)[0]
        raise process.fault(f"called exarl_info {_MOST_INFOS:,} times without an exchange")

    def close(self) -> None:
        if hasattr(self, "_process"):
            self._process.close()
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.close()


def _out_of_turn(kind: int, expected: int) -> str:
    problem = f"called {_CALLS[kind]} where {_CALLS[expected]} was due"
    if (kind, expected) == (_READY, _EXCHANGE):
        problem += ". An episode ends with an exchange whose status is not EXARL_RUNNING"
    return problem


def programs_of(layers: Iterable[object]) -> Iterator[Path]:
    """Yield the programs that the solvers among an env's layers run."""
    for solver in (layer for layer in layers if isinstance(layer, Solver)):
        yield from (Path(x) for x in solver._command if Path(x).is_absolute() and shutil.which(x))
