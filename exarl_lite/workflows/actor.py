"""An actor: it owns envs, and collects experience or evaluates when the learner says so."""

from __future__ import annotations

import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

from exarl_lite.agents.behaviours import Behaviour
from exarl_lite.agents.configure import fitted_to_env
from exarl_lite.config import origin
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.control.batched import controlled
from exarl_lite.envs.fmu.env import files_of
from exarl_lite.envs.interface import layers, pitfalls
from exarl_lite.envs.loading import whole_env
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.envs.opening import adapt, batch_envs
from exarl_lite.envs.restarts import Restarts
from exarl_lite.envs.sharing.factory import EnvFactory
from exarl_lite.envs.solver.copies import numbered_for
from exarl_lite.envs.solver.env import programs_of
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import Blueprint
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.collector import Collected, Collector, Teacher
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.evaluator import Evaluator
from exarl_lite.workflows.journal.writing import (
    SECONDS_BETWEEN_WRITES,
    CountWriter,
    EnvSpeed,
    StepWriter,
)
from exarl_lite.workflows.messages import (
    Collect,
    Evaluate,
    Evaluation,
    Experience,
    Hello,
    Incident,
    OpenJournal,
    Order,
    Progress,
    Report,
    Setup,
)
from exarl_lite.workflows.ranks import Ranks
from exarl_lite.workflows.watchdog import Signalled, Watchdog

_SECONDS_BETWEEN_REPORTS = 1.0
_SECONDS_BETWEEN_CHECKS = 0.0005  # so a fast env takes several steps between checks


class Actor:
    def __init__(
        self,
        settings: Settings,
        index: int,
        build_env: Callable[..., Any],  # without its wrappers; keywords override env_kwargs
        build_model: Callable[[Settings, Blueprint], tuple[NumpyNetwork, Behaviour]],
        context: Context,
        chosen: Set[str],  # the keys that the user set
    ) -> None:
        self.meter, self._chosen = context.meter, chosen
        self._settings, self._index, self._context = settings, index, context
        self._build_model = build_model
        self._working = self._is_collecting = False
        self._next_write = self._next_report = math.inf
        self._next_check, self._interrupted = 0.0, context.interrupted
        self._before_order = self._eval_steps = 0  # simulator steps
        self._has_written_part = False  # of the rollout under way
        self._step_writer = StepWriter(
            index, lambda: self._speed.is_slow(), self._report_no_journal
        )
        self._count_writer = CountWriter(index, self.meter, 1)
        self.cut_short: Report | None = None  # the report of an order in which `handle` raised
        self._opened: list[EnvAdapter] = []
        self._instances = EnvFactory(
            settings,
            functools.partial(self._report, "shared state"),
            make=lambda: whole_env(self._settings, build_env),
            several=settings.eval_episodes > 0,
        )
        self._baseline: Controller | None = None
        # Among many actors, one would see a sound controller saturate.
        self._checks_clipping = index == 0
        if context.world.size > 1:
            ranks = Ranks(context.world.size, settings.learner_procs, settings.process_per_env)
            context.resources.enter_context(numbered_for(index, ranks.actors))

    def hello(self) -> Hello:
        seed_actors_generators(self._settings, self._index)
        earlier = set(sys.modules)
        first = self._open("env 0", scores=False)
        settings = self._settings = fitted_to_env(self._settings, self._chosen, first.layout)
        others = (self._open(f"env {i}", scores=False) for i in range(1, settings.envs_per_actor))
        self._envs = batch_envs([first, *others])
        count = self._envs.size
        seeds = [
            derive_seed(settings.seed, Stream.ENV, self._index * count + i) for i in range(count)
        ]
        self._envs.reset(seeds)
        self._count_writer = CountWriter(self._index, self.meter, first.layout.copies)
        in_envs = functools.partial(self._context.stopwatch.seconds_in, "env", "evaluating")
        self._speed = EnvSpeed(self.meter, first.layout.copies, in_envs)
        if settings.teacher is not None:  # so that a faulty teacher fails before the first step
            self._try(Controller(settings.teacher, "teacher"))
        baseline, is_clipped = None, False
        if settings.baseline is not None and settings.eval_episodes:
            self._baseline = Controller(settings.baseline_controller, "baseline")
            self._try(self._baseline)
            is_clipped = bool(self._baseline.clipping and self._baseline.clipping.is_suspect)
            baseline = origin.code_checksum(settings.baseline_controller, "baseline")
        programs = [*programs_of(layers(first.env)), *files_of(layers(first.env))]
        files = origin.env_files(settings, layers(first.env), earlier, programs)
        notices = (*pitfalls(first.env), *first.notices)
        seen = self._envs.current.observation if settings.demonstrations else ()
        return Hello(
            first.describe(),
            files,
            notices,
            first.max_episode_steps,
            first.layout,
            baseline,
            seen,
            is_clipped,
        )

    def handle(self, order: Order) -> Report | None:
        stopwatch, self.cut_short = self._context.stopwatch, None
        if isinstance(order, Setup):
            self._set_up(order.blueprint)
            return None
        if isinstance(order, OpenJournal):
            with stopwatch.during("saving"):
                self._step_writer.open(Path(order.run_dir))
                self._count_writer.open(Path(order.run_dir), order.own_budget, self._eval_steps)
            return None
        if not self._working:  # the stopwatch leaves out the learner's start-up
            self._working = True
            stopwatch.restart()
        if isinstance(order, Collect) and self._context.monitor.halted:  # a queued order
            return Experience(interrupted=self._context.interrupted())
        self._before_order, self.meter.info, now = self.meter.steps, {}, time.monotonic()
        self._next_check, self._next_write = now, now + SECONDS_BETWEEN_WRITES
        self._next_report = now + _SECONDS_BETWEEN_REPORTS
        report = self._experience if isinstance(order, Collect) else self._evaluation
        with stopwatch.during("acting" if isinstance(order, Collect) else "evaluating"):
            try:
                self._collect(order) if isinstance(order, Collect) else self._evaluate(order)
            except (Signalled, OutOfSteps):
                pass
            except BaseException:
                self.cut_short = report()
                raise
            return report()

    def _set_up(self, blueprint: Blueprint) -> None:
        for env in self._opened:
            env.match_model(blueprint.spec.env)
        network, behaviour = self._build_model(self._settings, blueprint)
        teacher, envs = self._teacher(), self._envs
        if (control := blueprint.spec.env.control).is_used:
            envs = controlled(envs, control, teacher and teacher.controller.action_for)
            envs.begin()
        self._collector = Collector(envs, network, behaviour, self._context.stopwatch, teacher)
        self._evaluator = Evaluator(
            self._settings,
            network,
            self._baseline,
            functools.partial(self._open, scores=True),
            self._envs.copies,
            checks_clipping=self._checks_clipping,
        )

    def _collect(self, order: Collect) -> None:
        self._is_collecting, self._has_written_part = True, False
        if not self.meter.steps and order.env_steps and (measures := self._opened[0].measures):
            measures.accept_names()  # the run was resumed
        self._collector.load(order.snapshot)
        length, limit = order.grant or (None, None)
        self.meter.allow(limit)
        self._collector.collect(order.env_steps, length)

    def _experience(self) -> Experience:
        self._is_collecting, writer, meter = False, self._step_writer, self.meter
        rest = self._collector.news() if self._has_written_part and not writer.is_paused else None
        collected, number = self._collector.result(), writer.rollouts
        _, whole_steps, last_step, _, episodes = collected
        rollouts = tuple(filter(None, (whole_steps, last_step)))
        if rollouts or episodes:
            writer.add_rest(rest or collected)
        return Experience(
            rollouts,
            episodes,
            meter.steps - self._before_order,
            meter.info,
            self._context.interrupted(),
            number,
            writer.take_bytes(),
        )

    def close(self) -> None:
        """An env that fails to close must not cost the run its result, or hide an earlier error."""
        self._step_writer.close()
        self._count_writer.close(self._eval_steps)
        opened, self._opened = self._opened, []  # if one is stuck, the rest are not tried
        while opened:
            if isinstance(self._context.monitor, Watchdog):
                self._context.monitor.poll()
            try:
                opened.pop().close()
            except (Exception, SystemExit) as error:
                warnings.warn(f"An env failed to close: {error!r}", stacklevel=1)
        self._instances.close()

    def _teacher(self) -> Teacher | None:
        if (s := self._settings).teacher is None:
            return None
        controller = Controller(s.teacher, "teacher", always_copy=True)
        controller.on(self._envs, checks_clipping=self._checks_clipping)
        return Teacher(controller, s.teacher_steps, s.imitation_ends)

    def _before_step(self) -> None:
        now, count = time.monotonic(), self._count_writer
        if now < self._next_check and self.meter.steps < count.due and not self._interrupted():
            return
        monitor = self._context.monitor
        monitor.poll()
        if now >= self._next_write:
            self._write_and_report()
        self._next_check = min(now + _SECONDS_BETWEEN_CHECKS, self._next_write)
        if self._working and (
            self._context.interrupted() or (monitor.halted and self._is_collecting)
        ):
            raise Signalled
        if (self.meter.steps >= count.due or now >= count.due_at) and self.meter.left > 0:
            evaluating = not (self._is_collecting or self._evaluator.is_learned)
            eval_steps = self._eval_steps + evaluating * (self.meter.steps - self._before_order)
            count.advance(eval_steps, evaluating=evaluating)

    def _before_reset(self) -> None:
        self._context.monitor.poll()
        if time.monotonic() >= self._next_write:
            self._write_and_report()

    def _write_and_report(self) -> None:
        """During a long order, writes its steps to the journal and reports its progress."""
        now, steps = time.monotonic(), self.meter.steps
        self._next_write = now + SECONDS_BETWEEN_WRITES
        if self._is_collecting and (writer := self._step_writer).wants_steps():
            with self._context.stopwatch.during("saving"):
                self._has_written_part = True
                writer.add_part(self._collector.news(from_start=writer.is_paused))
        if now >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            collected = (steps - self._before_order) * self._is_collecting
            self._context.monitor.report(Progress(self._index, steps, collected))

    def _report(self, kind: str, detail: str) -> None:
        self._context.monitor.report(Incident(self._context.world.rank, kind, detail))

    def _report_no_journal(self, error: OSError) -> None:
        detail = f"a kill would lose this actor's steps since the last checkpoint. {error}"
        self._report("no journal", detail)

    def _new_instance(self) -> Any:
        self._context.monitor.poll()
        return self._instances.build()

    def _try(self, controller: Controller) -> None:
        with naming_default_env(self._settings):
            controller.try_on(self._envs)

    def _open(self, label: str, *, scores: bool) -> EnvAdapter:
        s = self._settings
        # Random play is scored by the episodes of its run, so its crashes must be among them.
        penalty = 0.0 if s.crash_penalty is None and not s.learns else s.crash_penalty
        report = functools.partial(self._report, "env restart")
        restarts = Restarts(
            self._new_instance, s.env_restarts, label, report, penalty=penalty, scores=scores
        )
        env = restarts.build()
        inner = getattr(env, "unwrapped", env)
        if any(inner is getattr(other.env, "unwrapped", other.env) for other in self._opened):
            raise UsageError(
                "env returned the same object twice. It must build a new env each time."
            )
        adapter = adapt(env, s, label, s.n_steps, restarts if s.env_restarts else None)
        adapter.before_reset, adapter.before_step = self._before_reset, self._before_step
        adapter.meter = self.meter
        adapter.draws = bool(s.env_ranges) and not scores
        if scores:
            adapter.measure()
        if adapter.measures is not None and (self._index or self._opened):
            adapter.measures.accept_names()  # the run's first env checks them
        self._opened.append(self._instances.watch(adapter))
        return adapter

    def _evaluate(self, order: Evaluate) -> None:
        self.meter.allow(order.limit)
        self._evaluator.play(order.assignment)

    def _evaluation(self) -> Evaluation:
        """The report has only the episodes that have ended since the last one."""
        spent, evaluator = self.meter.steps - self._before_order, self._evaluator
        self._eval_steps += spent * (not evaluator.is_learned)
        episodes = evaluator.take_episodes()
        return Evaluation(episodes, spent, self._context.interrupted(), self._kept_episodes())

    def _kept_episodes(self) -> Experience | None:
        """They go into the journal as one more rollout."""
        if (rollout := self._evaluator.take_rollout()) is None:
            return None
        number, writer = self._step_writer.rollouts, self._step_writer
        writer.add_rest(Collected(0, rollout, None, 0, ()))
        return Experience((rollout,), number=number, journal_bytes=writer.take_bytes())


def seed_actors_generators(settings: Settings, actor: int) -> None:
    seed_global_generators(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS, actor))
