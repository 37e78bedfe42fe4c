"""An env that runs on several ranks. The first is the actor, and the others repeat its calls."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from typing import Any

import gymnasium

from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.loading import build_env
from exarl_lite.errors import ActorError, UnrecoverableEnvError
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.messages import EnvAnswer, EnvCall
from exarl_lite.workflows.mpi.channel import Channel, failure_of
from exarl_lite.workflows.mpi.mailbox import Tag

_LEAST_TIMEOUT = 20.0


class _Instances:
    """One rank's part of each env. Each env has a communicator of its own."""

    def __init__(self, settings: Settings, comm: Any) -> None:
        self.envs: dict[int, Any] = {}
        self._settings, self._comm = settings, comm
        self._comms: dict[int, Any] = {}
        self._longest_call = 0.0

    @property
    def timeout(self) -> float:
        """Seconds that a failed rank waits for the other ranks, which may be waiting for it."""
        if not self._settings.env_restarts:
            return 0.0
        usual = max(_LEAST_TIMEOUT, 3 * self._longest_call)
        return min(usual, (self._settings.actor_timeout or math.inf) / 2)

    def run(self, call: EnvCall) -> Any:
        started, result = time.monotonic(), None
        match call.method:
            case "build":
                self._comms[call.env] = comm = self._comm.Dup()
                self.envs[call.env] = build_env(self._settings, comm=comm, **call.argument)
            case "reset":
                result = self.envs[call.env].reset(**call.argument)
            case "step":
                result = self.envs[call.env].step(call.argument)
            case "close":
                try:
                    getattr(self.envs.pop(call.env, None), "close", lambda: None)()
                finally:
                    if comm := self._comms.pop(call.env):  # false if the env has freed it
                        comm.Free()
            case "leave":
                self._comm.Free()
        self._longest_call = max(self._longest_call, time.monotonic() - started)
        return result


class EnvRanks:
    """The actor's end."""

    def __init__(self, settings: Settings, comm: Any, channel: Channel, others: range) -> None:
        self._instances = _Instances(settings, comm)
        self._channel, self._others = channel, others
        self._call_numbers, self._env_numbers = itertools.count(), itertools.count()

    def build(self, **kwargs: Any) -> SharedEnv:
        number = next(self._env_numbers)
        try:
            self.call("build", number, kwargs)
        except UnrecoverableEnvError:
            raise
        except Exception:
            if self._instances.timeout:
                with contextlib.suppress(Exception):
                    self.call("close", number)
            raise
        return SharedEnv(self, number, self._instances.envs[number])

    def call(self, method: str, env: int, argument: Any = None) -> Any:
        call = EnvCall(next(self._call_numbers), method, env, argument)
        # Once the other ranks have the call, this one must make it too, or they would hang.
        self._channel.send_despite_stop(self._others, call, Tag.ENV)
        try:
            result = self._instances.run(call)
        except (Exception, SystemExit) as error:
            if (timeout := self._instances.timeout) and self._answers(call, timeout) is None:
                raise UnrecoverableEnvError(
                    f"the env raised {error!r}, and cannot be restarted, as its other ranks are "
                    "still waiting for this one."
                ) from error
            raise
        for answer in self._answers(call, None) or ():
            if answer.failure is not None:
                raise ActorError(answer.failure)
        return result

    def leave(self) -> None:
        self.call("leave", 0)

    def _answers(self, call: EnvCall, seconds: float | None) -> list[EnvAnswer] | None:
        answers: list[EnvAnswer] = []
        while len(answers) < len(self._others):
            if (received := self._channel.receive(Tag.ENV, seconds=seconds)) is None:
                return None
            if received[1].number == call.number:  # skips the answers to abandoned calls
                answers.append(received[1])
        return answers


class SharedEnv(gymnasium.Env[Any, Any]):
    """The env as the actor sees it. `env_wrappers` go around it, so only the actor runs them."""

    def __init__(self, ranks: EnvRanks, number: int, part: Any) -> None:
        self._ranks, self._number, self._part = ranks, number, part
        for name in ("observation_space", "action_space", "spec", "metadata", "render_mode"):
            if hasattr(part, name):
                setattr(self, name, getattr(part, name))

    @property
    def unwrapped(self) -> Any:
        return getattr(self._part, "unwrapped", self._part)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._part, name)

    def get_wrapper_attr(self, name: str) -> Any:
        holders = (x for x in (self, *interface.layers(self._part)) if hasattr(x, name))
        return getattr(next(holders, self._part), name)

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(x, name) for x in (self, *interface.layers(self._part)))

    def render(self) -> Any:
        return self._part.render()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # Wrappers draw from a generator of their own. Drawing from the part's would put it out of
        # step with those of the other ranks.
        super().reset(seed=seed)
        given = {"seed": seed, "options": options}
        arguments = {name: value for name, value in given.items() if value is not None}
        return self._ranks.call("reset", self._number, arguments)

    def step(self, action: Any) -> Any:
        return self._ranks.call("step", self._number, action)

    def close(self) -> None:
        self._ranks.call("close", self._number)


def serve(
    settings: Settings, comm: Any, channel: Channel, actor_rank: int, stopwatch: Stopwatch
) -> None:
    """The loop of the env's other ranks. They stay until the actor leaves, or it would hang."""
    instances, channel.raises_on_stop = _Instances(settings, comm), False
    call = channel.receive_from(actor_rank, Tag.ENV)
    while True:
        failure = None
        try:
            with stopwatch.during("env"):
                instances.run(call)
        except (Exception, SystemExit) as error:
            failure = failure_of(error, channel.mailbox.rank, may_save=True)
        channel.send([actor_rank], EnvAnswer(call.number, failure and failure.text), Tag.ENV)
        if call.method == "leave":
            return
        received = None
        if failure is not None and call.method != "close":
            received = channel.receive(Tag.ENV, actor_rank, instances.timeout)
            if received is None:  # the actor may be waiting for this rank, inside the env
                channel.report(failure)
        call = received[1] if received else channel.receive_from(actor_rank, Tag.ENV)
