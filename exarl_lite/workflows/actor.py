"""An actor: it owns envs, and collects experience or evaluates when the learner says so."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from statistics import fmean
from typing import Any

from exarl_lite.agents.behaviours import Behaviour
from exarl_lite.config import origin
from exarl_lite.config.settings import Settings
from exarl_lite.envs.guard import GuardedEnv
from exarl_lite.envs.interface import layers, pitfalls
from exarl_lite.envs.loading import wrap_env
from exarl_lite.envs.restarts import RestartingEnv, Restarts
from exarl_lite.envs.serial import SerialEnvs, describe, guard
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.collector import Collector
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.messages import (
    Collect,
    Evaluate,
    Evaluation,
    Hello,
    Incident,
    Interrupted,
    Order,
    Report,
    Setup,
)
from exarl_lite.workflows.stepping import play_episodes, returns_of
from exarl_lite.workflows.watchdog import Signalled, Watchdog


class Actor:
    def __init__(
        self,
        settings: Settings,
        index: int,
        build_env: Callable[[], Any],  # without its wrappers
        build_model: Callable[[Blueprint], tuple[NumpyNetwork, Behaviour]],
        context: Context,
    ) -> None:
        self._settings, self._index, self._context = settings, index, context
        self._build_env, self._build_model = build_env, build_model
        self._working = False
        self._opened: list[GuardedEnv] = []
        self._evaluation_envs: SerialEnvs | None = None
        self._evaluated = 0

    def hello(self) -> Hello:
        settings, count = self._settings, self._settings.envs_per_actor
        seed_actors_generators(settings, self._index)
        envs = [self._open(f"env {i}", settings.n_steps) for i in range(count)]
        seeds = [
            derive_seed(settings.seed, Stream.ENV, self._index * count + i) for i in range(count)
        ]
        self._envs = SerialEnvs(envs)
        self._envs.reset(seeds)
        return Hello(
            describe(envs[0]),
            origin.env_files(settings, layers(envs[0].env)),
            tuple(pitfalls(envs[0].env)),
        )

    def handle(self, order: Order) -> Report | None:
        stopwatch = self._context.stopwatch
        if isinstance(order, Setup):
            self._network, behaviour = self._build_model(order.blueprint)
            self._collector = Collector(self._envs, self._network, behaviour, stopwatch)
            return None
        if not self._working:  # the stopwatch leaves out the learner's start-up
            self._working = True
            stopwatch.restart()
        self._network.load(order.snapshot)
        try:
            if isinstance(order, Collect):
                with stopwatch.during("acting"):
                    return self._collector.collect(order.env_steps)
            with stopwatch.during("evaluating"):
                return self._evaluate(order)
        except Signalled:
            return Interrupted()

    def close(self) -> None:
        """An env that fails to close must not cost the run its result, or hide an earlier error."""
        opened, self._opened = self._opened, []  # if one is stuck, the rest are not tried
        while opened:
            if isinstance(self._context.monitor, Watchdog):
                self._context.monitor.poll()
            try:
                opened.pop().close()
            except (Exception, SystemExit) as error:
                warnings.warn(f"An env failed to close: {error!r}", stacklevel=1)

    def _before_env_call(self) -> None:
        self._context.monitor.poll()
        if self._working and self._context.interrupted():
            raise Signalled

    def _report_restart(self, detail: str) -> None:
        self._context.monitor.report(Incident(self._context.world.rank, "env restart", detail))

    def _make_env(self) -> Any:
        self._context.monitor.poll()
        return wrap_env(self._build_env(), self._settings)

    def _open(self, label: str, max_steps: int | None) -> GuardedEnv:
        s = self._settings
        restarts = Restarts(s.env_restarts, label, self._report_restart)
        env = restarts.build(self._make_env)
        inner = getattr(env, "unwrapped", env)
        if any(inner is getattr(other.env, "unwrapped", other.env) for other in self._opened):
            raise UsageError(
                "env returned the same object twice. It must build a new env each time."
            )
        kind = functools.partial(RestartingEnv, restarts, self._make_env)
        guarded = guard(env, s, label, max_steps, kind if s.env_restarts else GuardedEnv)
        guarded.before_call = self._before_env_call
        self._opened.append(guarded)
        return guarded

    def _evaluate(self, order: Evaluate) -> Evaluation:
        returns = self._play()
        if order.target is None or fmean(returns) < order.target:
            return Evaluation(tuple(returns), reached_target=False)
        second = self._play()
        return Evaluation((*returns, *second), reached_target=fmean(second) >= order.target)

    def _play(self) -> list[float]:
        """One batch of episodes that have not been played before."""
        s = self._settings
        if self._evaluation_envs is None:
            labels = (f"evaluation env {i}" for i in range(min(s.envs_per_actor, s.eval_episodes)))
            self._evaluation_envs = SerialEnvs([self._open(x, evaluation_cap(s)) for x in labels])
        numbers = range(self._evaluated, self._evaluated + s.eval_episodes)
        self._evaluated = numbers.stop
        seeds = [derive_seed(s.seed, Stream.EVALUATION, number) for number in numbers]
        return returns_of(play_episodes(self._network, self._evaluation_envs, seeds))


def seed_actors_generators(settings: Settings, actor: int) -> None:
    seed_global_generators(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS, actor))


def evaluation_cap(settings: Settings) -> int:
    return min(settings.n_steps or settings.eval_max_steps, settings.eval_max_steps)
