"""Each rank's part in a run, and how a failure on any rank ends them all."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from exarl_lite.agents.schedule import allowed_lag
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.resolve import Request
from exarl_lite.envs.loading import build_env
from exarl_lite.errors import UsageError, describe_failure
from exarl_lite.run.assembly import make_actor
from exarl_lite.run.output import summary_file
from exarl_lite.run.output.callbacks import Callback
from exarl_lite.run.output.folder import RunFolder, check_usable
from exarl_lite.run.plan import Plan, make_plan
from exarl_lite.seeding import global_generators_restored
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.actor import seed_actors_generators
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.links import LocalLink, MpiLink, serve
from exarl_lite.workflows.messages import Release
from exarl_lite.workflows.mpi import shared_env, shutdown
from exarl_lite.workflows.mpi.channel import Channel, Stopped, failure_of
from exarl_lite.workflows.mpi.learner_group import LearnerGroup, LoneLearner, MpiLearnerGroup
from exarl_lite.workflows.mpi.world import World, exit_process
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.watchdog import Watchdog

# How long the leader waits for ranks that are inside their env, before it ends them by force.
_SECONDS_AFTER_FAILURE, _SECONDS_AFTER_WRONG_INPUT, _SECONDS_AFTER_SIGNAL = 5.0, 10.0, 30.0


def run(
    request: Callable[[], Request],
    callbacks: Sequence[Callback],
    world: World,
    interrupted: Callable[[], bool],
) -> dict[str, Any]:
    """Every rank returns the run's summary."""
    stopwatch = Stopwatch()
    monitor = Watchdog() if world.size == 1 else Channel(world, stopwatch)
    context = Context(world, interrupted, monitor, stopwatch)
    with global_generators_restored(), context.resources:
        if isinstance(monitor, Watchdog):
            return _alone(_plan(request(), world), callbacks, monitor, context)
        if world.rank == LEADER:
            return _lead(request, callbacks, monitor, context)
        return _other_rank(request, monitor, context)


def _plan(request: Request, world: World, channel: Channel | None = None) -> Plan:
    plan = make_plan(request, world.size)
    s = plan.settings
    if s.learns:
        choose_backend(s.backend, verbose=s.verbose)
    if channel is not None:
        survives = s.workflow == "async" and s.process_per_env == 1
        channel.watch(plan.ranks, s.actor_timeout, survive_deaths=survives)
    return plan


def _reserve_folder(plan: Plan, context: Context) -> RunFolder | None:
    """Call this before any slow work, so that a busy folder is reported at once."""
    if plan.run_dir is None:
        check_usable(plan.settings)
        return None
    return context.resources.enter_context(RunFolder(plan.run_dir))


def _alone(
    plan: Plan, callbacks: Sequence[Callback], watchdog: Watchdog, context: Context
) -> dict[str, Any]:
    from exarl_lite.run.training import learn

    run_folder = _reserve_folder(plan, context)
    context.resources.enter_context(watchdog.running(plan.settings.actor_timeout))
    build = functools.partial(build_env, plan.settings)
    actor = make_actor(plan.as_run, 0, 1, build, context, plan.chosen)
    context.resources.callback(actor.close)  # if building an env is interrupted
    link = LocalLink(actor, watchdog, context.stopwatch)
    context.resources.callback(link.close)
    summary = learn(plan, link, LoneLearner(), callbacks, context, run_folder)
    summary_file.add_usage(summary, plan.ranks, {LEADER: summary_file.own_usage(context.stopwatch)})
    return summary


def _learn(
    plan: Plan,
    callbacks: Sequence[Callback],
    channel: Channel,
    context: Context,
    run_folder: RunFolder | None,
) -> dict[str, Any]:
    from exarl_lite.run.training import learn  # so that actors are spared its memory

    group: LearnerGroup = LoneLearner(plan.ranks.actors)
    if plan.ranks.learners > 1:
        group = MpiLearnerGroup(context.world, plan.ranks, channel, context.stopwatch)
    context.resources.callback(group.close)
    link = MpiLink(channel, plan.ranks, allowed_lag(plan.settings))
    return learn(plan, link, group, callbacks, context, run_folder)


def _lead(
    request: Callable[[], Request],
    callbacks: Sequence[Callback],
    channel: Channel,
    context: Context,
) -> dict[str, Any]:
    world, mailbox = context.world, channel.mailbox
    try:
        plan = _plan(request(), world, channel)
        summary = _learn(plan, callbacks, channel, context, _reserve_folder(plan, context))
        own = summary_file.own_usage(context.stopwatch)
        timeout = max(plan.settings.actor_timeout or math.inf, _SECONDS_AFTER_FAILURE)

        def hurried() -> bool:
            return summary["stop_reason"] in ("signal", "time_limit") or context.interrupted()

        usages, late = shutdown.stop_all(
            mailbox, lambda: _SECONDS_AFTER_SIGNAL if hurried() else timeout
        )
    except UsageError as error:
        if shutdown.stop_all(mailbox, lambda: _SECONDS_AFTER_WRONG_INPUT)[1]:
            print(f"Error: {error}", file=sys.stderr)
            world.abort(2)
        shutdown.release(mailbox, Release(None, str(error)))
        raise
    except BaseException as error:
        print(describe_failure(error, world.rank), file=sys.stderr, flush=True)
        try:
            if not shutdown.stop_all(mailbox, lambda: _SECONDS_AFTER_FAILURE)[1]:
                shutdown.release(mailbox, Release(None))
                exit_process(1)
        finally:
            world.abort(1)
    before = summary.pop("spent_before")
    if len(usages) == world.size - 1:  # actors that were busy at the end have now given their count
        summary["simulator_steps"] = before + sum(x["simulator_steps"] for x in usages.values())
    summary_file.add_usage(summary, plan.ranks, {LEADER: own, **usages})
    if late:
        print(f"The run is saved, but rank {late[0]} is still inside its env.", file=sys.stderr)
        world.abort(0 if hurried() else 1)
    shutdown.release(mailbox, Release(summary))
    return summary


def _other_rank(
    request: Callable[[], Request], channel: Channel, context: Context
) -> dict[str, Any]:
    """A failure goes to the leader, so that many failing ranks make one message."""
    world, learns = context.world, False
    with contextlib.suppress(Stopped):
        try:
            plan = _plan(request(), world, channel)
            if learns := world.rank < plan.ranks.learners:
                _learn(plan, (), channel, context, None)
            else:
                _act(plan, channel, context)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            channel.report(failure_of(error, world.rank, may_save=not learns))
        channel.wait(lambda: channel.stopped)
    own = summary_file.own_usage(context.stopwatch) | {"simulator_steps": context.meter.steps}
    context.resources.close()
    outcome = shutdown.confirm_stop(channel.mailbox, own)
    if outcome.usage_error is not None:
        raise UsageError(outcome.usage_error)
    if outcome.result is None:
        exit_process(1)  # the leader has told the user
    return outcome.result


def _act(plan: Plan, channel: Channel, context: Context) -> None:
    world, ranks, settings = context.world, plan.ranks, plan.as_run
    index = ranks.actor_of(world.rank)
    group = ranks.group_of(index)
    build: Callable[[], Any] = functools.partial(build_env, settings)
    if len(group) > 1:
        comm = world.subcommunicator(group)
        if world.rank != group[0]:
            seed_actors_generators(settings, index)
            shared_env.serve(settings, comm, channel, group[0], context.stopwatch)
            return
        env_ranks = shared_env.EnvRanks(settings, comm, channel, group[1:])
        context.resources.callback(env_ranks.leave)
        build = env_ranks.build

    actor = make_actor(settings, index, ranks.actors, build, context, plan.chosen)
    context.resources.callback(actor.close)
    serve(actor, channel, ranks.learner_of(index))
