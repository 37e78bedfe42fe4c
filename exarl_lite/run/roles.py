"""Each rank's part in a run, and how a failure on any rank ends them all."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.envs.loading import build_env
from exarl_lite.errors import UsageError, account
from exarl_lite.models.startup import choose_backend
from exarl_lite.run import summary_file
from exarl_lite.run.assembly import make_actor
from exarl_lite.run.callbacks import Callback
from exarl_lite.run.launch import Request
from exarl_lite.run.plans import Plan, make_plan
from exarl_lite.run.training import Seat, hold_folder, learn
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows import parting, shared_env
from exarl_lite.workflows.actor import Surroundings, seed_actors_generators
from exarl_lite.workflows.channel import Channel, Dismissed, failure_of
from exarl_lite.workflows.links import LocalLink, MpiLink, serve
from exarl_lite.workflows.messages import Incident, Release
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.silence import IMPORT_GRACE
from exarl_lite.workflows.team import LoneLearner, MpiTeam, Team
from exarl_lite.workflows.watchdog import Watchdog
from exarl_lite.workflows.world import World, leave

# How long the leader waits for ranks that are inside their env, before it ends them by force.
_SECONDS_AFTER_FAILURE, _SECONDS_AFTER_WRONG_INPUT, _SECONDS_IN_A_HURRY = 5.0, 10.0, 30.0


class Job(NamedTuple):
    world: World
    request: Callable[[], Request]
    interrupted: Callable[[], bool]
    callbacks: Sequence[Callback]


def play(job: Job) -> dict[str, Any]:
    """Returns the run's summary, on every rank."""
    stopwatch = Stopwatch()
    with contextlib.ExitStack() as held:
        if job.world.size == 1:
            return _alone(job, stopwatch, held)
        channel = Channel(job.world, stopwatch)
        if job.world.rank == LEADER:
            return _lead(job, channel, stopwatch, held)
        return _follow(job, channel, stopwatch, held)


def _plan(job: Job, channel: Channel | None = None) -> Plan:
    plan = make_plan(job.request(), job.world.size)
    s = plan.settings
    if s.workflow != "random":
        choose_backend(s.backend, verbose=s.verbose)
    if channel is not None:
        survives = s.workflow == "async" and s.process_per_env == 1
        channel.keep_watch(plan.ranks, s.actor_timeout, survive_deaths=survives)
    return plan


def _alone(job: Job, stopwatch: Stopwatch, held: contextlib.ExitStack) -> dict[str, Any]:
    plan = _plan(job)
    hold_folder(plan, held)
    watchdog = Watchdog(plan.settings.actor_timeout)
    held.enter_context(watchdog.running())
    incidents: list[Incident] = []
    around = Surroundings(
        functools.partial(build_env, plan.settings),
        watchdog.tend,
        job.interrupted,
        lambda detail: incidents.append(Incident(LEADER, "env restart", detail)),
        stopwatch,
    )
    actor = held.enter_context(contextlib.closing(make_actor(plan.reseeded, 0, 1, around)))
    link = LocalLink(actor, watchdog, incidents)
    summary = learn(plan, Seat(job.world, link, LoneLearner(), stopwatch, *job[2:], held))
    assert summary is not None
    own = summary_file.own_account(stopwatch)
    summary_file.add_accounts(Path(summary["run_dir"]), plan.ranks, {LEADER: own})
    return summary


def _learn(
    job: Job, plan: Plan, channel: Channel, stopwatch: Stopwatch, held: contextlib.ExitStack
) -> dict[str, Any] | None:
    learners = plan.ranks.learners
    team: Team = MpiTeam(job.world, learners, channel, stopwatch) if learners > 1 else LoneLearner()
    held.callback(team.close)
    link = MpiLink(channel, plan.ranks)
    return learn(plan, Seat(job.world, link, team, stopwatch, *job[2:], held))


def _lead(
    job: Job, channel: Channel, stopwatch: Stopwatch, held: contextlib.ExitStack
) -> dict[str, Any]:
    world, mailbox = job.world, channel.mailbox
    try:
        plan = _plan(job, channel)
        hold_folder(plan, held)
        summary = _learn(job, plan, channel, stopwatch, held)
        assert summary is not None
        own = summary_file.own_account(stopwatch)
        timeout = max(plan.settings.actor_timeout or math.inf, _SECONDS_AFTER_FAILURE)

        def hurried() -> bool:
            return summary["stop_reason"] in ("signal", "time_limit") or job.interrupted()

        accounts, late = parting.dismiss(
            mailbox, lambda: _SECONDS_IN_A_HURRY if hurried() else timeout
        )
    except UsageError as error:
        if parting.dismiss(mailbox, lambda: _SECONDS_AFTER_WRONG_INPUT)[1]:
            print(f"Error: {error}", file=sys.stderr)
            world.abort(2)
        parting.release(mailbox, Release(None, str(error)))
        raise
    except BaseException as error:
        print(account(error, world.rank), file=sys.stderr, flush=True)
        try:
            if not parting.dismiss(mailbox, lambda: _SECONDS_AFTER_FAILURE)[1]:
                parting.release(mailbox, Release(None))
                leave(1)
        finally:
            world.abort(1)
    with contextlib.suppress(OSError):
        summary_file.add_accounts(Path(summary["run_dir"]), plan.ranks, {LEADER: own, **accounts})
    if late:
        print(f"The run is saved, but rank {late[0]} is still inside its env.", file=sys.stderr)
        world.abort(0 if hurried() else 1)
    parting.release(mailbox, Release(summary))
    return summary


def _follow(
    job: Job, channel: Channel, stopwatch: Stopwatch, held: contextlib.ExitStack
) -> dict[str, Any]:
    """A failure goes to the leader, so that many failing ranks make one message."""
    world, learns = job.world, False
    with contextlib.suppress(Dismissed):
        try:
            plan = _plan(job, channel)
            if learns := world.rank < plan.ranks.learners:
                _learn(job, plan, channel, stopwatch, held)
            else:
                _act(job, plan, channel, stopwatch, held)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            channel.alarm(failure_of(error, world.rank, may_save=not learns))
        channel.wait(lambda: channel.dismissed)
    own = summary_file.own_account(stopwatch)
    held.close()
    last_word = parting.say_goodbye(channel.mailbox, own)
    if last_word.usage_error is not None:
        raise UsageError(last_word.usage_error)
    if last_word.result is None:
        leave(1)  # the leader has told the user
    return last_word.result


def _act(
    job: Job, plan: Plan, channel: Channel, stopwatch: Stopwatch, held: contextlib.ExitStack
) -> None:
    world, ranks, settings = job.world, plan.ranks, plan.reseeded
    index = ranks.actor_of(world.rank)
    group = ranks.group_of(index)
    build: Callable[[], Any] = functools.partial(build_env, settings)
    if len(group) > 1:
        comm = world.among(group)
        if world.rank != group[0]:
            seed_actors_generators(settings, index)
            shared_env.follow(settings, comm, channel, group[0], stopwatch)
            return
        env_ranks = shared_env.EnvRanks(settings, comm, channel, group[1:])
        held.callback(env_ranks.leave)
        build = env_ranks.build

    def report_restart(detail: str) -> None:
        channel.alarm(Incident(world.rank, "env restart", detail))

    def before_keras() -> int:
        channel.pulse(IMPORT_GRACE)
        return world.threads

    around = Surroundings(build, channel.tend, job.interrupted, report_restart, stopwatch)
    actor = make_actor(settings, index, ranks.actors, around, before_keras)
    held.callback(actor.close)
    serve(actor, channel, ranks.learner_of(index))
