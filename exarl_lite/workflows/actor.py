"""An actor: it owns envs, and collects experience or evaluates when the learner says so."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from statistics import fmean

from exarl_lite.agents.protocols import Behaviour
from exarl_lite.config.settings import Settings
from exarl_lite.envs.group import EnvGroup, describe, open_env
from exarl_lite.envs.guard import GuardedEnv
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.collector import Collector
from exarl_lite.workflows.evaluation import play_greedily
from exarl_lite.workflows.messages import Collect, Evaluate, Evaluation, Hello, Order, Report, Setup


class _SignalledError(Exception):
    """Cuts an evaluation short."""


class Actor:
    def __init__(
        self,
        settings: Settings,
        index: int,
        equip: Callable[[Blueprint], tuple[NumpyNetwork, Behaviour]],
        interrupted: Callable[[], bool],
    ) -> None:
        self._interrupted = interrupted
        self._settings, self._index, self._equip = settings, index, equip
        self._opened: list[GuardedEnv] = []
        self._evaluation_envs: list[GuardedEnv] = []
        self._evaluated = 0

    def hello(self) -> Hello:
        settings, count = self._settings, self._settings.envs_per_actor
        seed_global_generators(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS, self._index))
        envs = [self._open(f"env {i}", settings.n_steps) for i in range(count)]
        seeds = [
            derive_seed(settings.seed, Stream.ENV, self._index * count + i) for i in range(count)
        ]
        self._group = EnvGroup(envs, seeds)
        return Hello(describe(envs[0]))

    def obey(self, order: Order) -> Report | None:
        match order:
            case Setup(blueprint):
                self._network, behaviour = self._equip(blueprint)
                self._collector = Collector(self._group, self._network, behaviour)
            case Collect(snapshot, env_steps):
                self._network.load(snapshot)
                return self._collector.collect(env_steps)
            case Evaluate(snapshot, target):
                self._network.load(snapshot)
                try:
                    return self._evaluate(target)
                except _SignalledError:
                    return Evaluation((), reached_target=False)
        return None

    def close(self) -> None:
        """An env that fails to close must not cost the run its result, or hide an earlier error."""
        while self._opened:
            try:
                self._opened.pop().close()
            except (Exception, SystemExit) as error:
                warnings.warn(f"An env failed to close: {error!r}", stacklevel=1)

    def _open(self, label: str, max_steps: int | None) -> GuardedEnv:
        guarded = open_env(self._settings, label, max_steps)
        inner = getattr(guarded.env, "unwrapped", guarded.env)
        if any(inner is getattr(other.env, "unwrapped", other.env) for other in self._opened):
            raise UsageError(
                "env returned the same object twice. It must build a new env each time."
            )
        self._opened.append(guarded)
        return guarded

    def _evaluate(self, target: float | None) -> Evaluation:
        returns = self._play()
        if target is None or fmean(returns) < target:
            return Evaluation(tuple(returns), reached_target=False)
        second = self._play()
        return Evaluation((*returns, *second), reached_target=fmean(second) >= target)

    def _heed_signals(self, _: GuardedEnv) -> None:
        if self._interrupted():
            raise _SignalledError

    def _play(self) -> list[float]:
        """One batch of episodes that have not been played before."""
        s = self._settings
        if not self._evaluation_envs:
            self._evaluation_envs = [
                self._open(f"evaluation env {i}", evaluation_cap(s))
                for i in range(min(s.envs_per_actor, s.eval_episodes))
            ]
        numbers = range(self._evaluated, self._evaluated + s.eval_episodes)
        self._evaluated = numbers.stop
        seeds = [derive_seed(s.seed, Stream.EVALUATION, number) for number in numbers]
        return play_greedily(self._network, self._evaluation_envs, seeds, self._heed_signals)


def evaluation_cap(settings: Settings) -> int:
    return min(settings.n_steps or settings.eval_max_steps, settings.eval_max_steps)
