"""An actor: it owns envs, and collects experience or evaluates when the learner says so."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import Callable, Set
from typing import Any

from exarl_lite.agents.behaviours import Behaviour
from exarl_lite.agents.configure import fitted_to_env
from exarl_lite.config import origin
from exarl_lite.config.settings import Settings
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.guard import Guard
from exarl_lite.envs.interface import layers, pitfalls
from exarl_lite.envs.loading import wrap_env
from exarl_lite.envs.opening import guard, together
from exarl_lite.envs.restarts import Restarts
from exarl_lite.envs.solver.env import programs_of
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.seeding import Stream, derive_seed, generator, seed_global_generators
from exarl_lite.workflows.collector import Collector, Teacher
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.messages import (
    Assignment,
    Evaluate,
    Evaluation,
    Experience,
    Hello,
    Incident,
    Order,
    Progress,
    Report,
    Setup,
)
from exarl_lite.workflows.players import Controller, Sampled
from exarl_lite.workflows.stepping import Episodes, Player
from exarl_lite.workflows.watchdog import Signalled, Watchdog

_SECONDS_BETWEEN_REPORTS = 1.0


class Actor:
    def __init__(
        self,
        settings: Settings,
        index: int,
        build_env: Callable[[], Any],  # without its wrappers
        build_model: Callable[[Settings, Blueprint], tuple[NumpyNetwork, Behaviour]],
        context: Context,
        chosen: Set[str],  # the keys that the user set
    ) -> None:
        self.meter, self._chosen = context.meter, chosen
        self._settings, self._index, self._context = settings, index, context
        self._build_env, self._build_model = build_env, build_model
        self._working = False
        self._collecting_since: int | None = None  # a reading of the meter
        self._next_report = math.inf
        self._opened: list[Guard] = []
        self._evaluation_envs: list[Guard] = []
        self._episodes: Episodes  # of the evaluation under way

    def hello(self) -> Hello:
        seed_actors_generators(self._settings, self._index)
        earlier = set(sys.modules)
        first = self._open("env 0", scores=False)
        settings = self._settings = fitted_to_env(self._settings, self._chosen, first.layout)
        others = (self._open(f"env {i}", scores=False) for i in range(1, settings.envs_per_actor))
        self._envs = together([first, *others])
        count = self._envs.size
        seeds = [
            derive_seed(settings.seed, Stream.ENV, self._index * count + i) for i in range(count)
        ]
        self._envs.reset(seeds)
        if settings.teacher is not None:  # a mistake is told now
            Controller(settings.teacher, "teacher").try_on(self._envs)
        if settings.baseline is not None and settings.eval_episodes:
            self._baseline = Controller(settings.baseline_controller, "baseline")
            self._baseline.try_on(self._envs)
        programs = programs_of(layers(first.env))
        files = origin.env_files(settings, layers(first.env), earlier, programs)
        notices = tuple(pitfalls(first.env))
        return Hello(first.describe(), files, notices, first.max_episode_steps, first.layout)

    def handle(self, order: Order) -> Report | None:
        stopwatch, meter = self._context.stopwatch, self.meter
        if isinstance(order, Setup):
            self._network, behaviour = self._build_model(self._settings, order.blueprint)
            teacher = self._teacher()
            self._collector = Collector(self._envs, self._network, behaviour, stopwatch, teacher)
            return None
        if not self._working:  # the stopwatch leaves out the learner's start-up
            self._working = True
            stopwatch.restart()
        before, meter.info = meter.steps, {}
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        if isinstance(order, Evaluate):
            self._collecting_since = None
            with stopwatch.during("evaluating"):
                episodes = self._evaluate(order)
            return Evaluation(episodes, meter.steps - before, self._context.interrupted())
        if self._context.monitor.halted:  # it has waited behind another order
            return Experience(None, interrupted=self._context.interrupted())
        self._collecting_since = before
        self._network.load(order.snapshot)
        length, limit = order.grant or (None, None)
        meter.allow(limit)
        with stopwatch.during("acting"):
            collected = self._collector.collect(order.env_steps, length)
        return Experience(*collected, meter.steps - before, meter.info, self._context.interrupted())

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

    def _teacher(self) -> Teacher | None:
        if (s := self._settings).teacher is None:
            return None
        controller = Controller(s.teacher, "teacher", apart=True).on(self._envs)
        return Teacher(controller, s.teacher_steps, s.imitation_ends)

    def _before_step(self) -> None:
        monitor, since = self._context.monitor, self._collecting_since
        monitor.poll()
        if self._working and (
            self._context.interrupted() or (monitor.halted and since is not None)
        ):
            raise Signalled
        if (now := time.monotonic()) >= self._next_report:
            self._next_report, steps = now + _SECONDS_BETWEEN_REPORTS, self.meter.steps
            monitor.report(Progress(self._index, steps, 0 if since is None else steps - since))

    def _report_restart(self, detail: str) -> None:
        self._context.monitor.report(Incident(self._context.world.rank, "env restart", detail))

    def _make_env(self) -> Any:
        self._context.monitor.poll()
        return wrap_env(self._build_env(), self._settings)

    def _open(self, label: str, *, scores: bool) -> Guard:
        s = self._settings
        # Random play is scored by the episodes of its run, so its crashes must be among them.
        penalty = 0.0 if s.crash_penalty is None and not s.learns else s.crash_penalty
        report = self._report_restart
        restarts = Restarts(
            self._make_env, s.env_restarts, label, report, penalty=penalty, scores=scores
        )
        env = restarts.build()
        inner = getattr(env, "unwrapped", env)
        if any(inner is getattr(other.env, "unwrapped", other.env) for other in self._opened):
            raise UsageError(
                "env returned the same object twice. It must build a new env each time."
            )
        guarded = guard(env, s, label, s.n_steps, restarts if s.env_restarts else None)
        guarded.before_reset, guarded.before_step = self._context.monitor.poll, self._before_step
        guarded.meter = self.meter
        self._opened.append(guarded)
        return guarded

    def _evaluate(self, order: Evaluate) -> tuple[tuple[int, Episode], ...]:
        self.meter.allow(order.limit)
        known: set[int] = set() if order.assignment else set(self._episodes.finished)
        try:
            if order.assignment is not None:
                self._assignment, self._episodes = order.assignment, self._begin(order.assignment)
            if self._assignment.snapshot is not None:  # a rollout may have come in between
                self._network.load(self._assignment.snapshot)
            self._episodes.play()
        except Signalled:
            return ()
        seeds, finished = self._assignment.seeds, self._episodes.finished.items()
        return tuple((seeds[position], x) for position, x in finished if position not in known)

    def _begin(self, assignment: Assignment) -> Episodes:
        how, _, seeds, max_steps, one_at_a_time, epsilon = assignment
        needed = 1 if one_at_a_time else math.ceil(len(seeds) / self._envs.copies)
        count = min(self._settings.envs_per_actor, needed)
        while len(opened := self._evaluation_envs) < count:
            opened.append(self._open(f"evaluation env {len(opened)}", scores=True))
        for env in opened:
            env.max_steps = max_steps
        envs = together(opened[:count])
        player: Player = self._network
        if how == "baseline":
            player = self._baseline.on(envs)
        elif how == "sample":
            self._network.distribution.epsilon = epsilon
            player = Sampled(player, self._network, generator(seeds[0], Stream.SAMPLED_PLAY))
        return Episodes(player, envs, seeds, one_at_a_time=one_at_a_time)


def seed_actors_generators(settings: Settings, actor: int) -> None:
    seed_global_generators(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS, actor))
