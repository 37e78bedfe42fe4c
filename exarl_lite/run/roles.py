"""Each rank's part in a run, and how a failure on any rank ends them all."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from exarl_lite.agents.catalog import lineage
from exarl_lite.config.resolve import resolve
from exarl_lite.errors import UsageError, account
from exarl_lite.run.assembly import make_actor
from exarl_lite.run.launch import Request
from exarl_lite.run.training import lead
from exarl_lite.workflows.links import Channel, LocalLink, MpiLink, actor_of, serve
from exarl_lite.workflows.messages import Failure, Goodbye, Stop
from exarl_lite.workflows.world import LEARNER_RANK, World

_PATIENCE = 10.0  # seconds that a failing rank waits for the others before it aborts
_SECONDS_TO_CLOSE = 5.0


def play(world: World, request: Request, interrupted: Callable[[], bool]) -> dict[str, Any]:
    """Returns the run's summary, on every rank."""
    if world.size == 1:
        settings, notices = resolve(*request(), lineage)
        with contextlib.closing(make_actor(settings, world, 0, interrupted)) as actor:
            return lead(settings, notices, world, LocalLink(actor), interrupted)
    if world.rank == LEARNER_RANK:
        return _learn(world, request, interrupted)
    return _act(world, request, interrupted)


def _learn(world: World, request: Request, interrupted: Callable[[], bool]) -> dict[str, Any]:
    link = MpiLink(world.comm)
    try:
        summary = lead(*resolve(*request(), lineage), world, link, interrupted)
        link.dismiss(Stop(summary))
    except UsageError as error:
        try:
            link.dismiss(Stop(None, str(error)), _PATIENCE)
        except TimeoutError:
            print(f"Error: {error}", file=sys.stderr)
            world.abort(2)
        raise
    except BaseException as error:
        print(account(error, world.rank), file=sys.stderr, flush=True)
        try:
            link.dismiss(Stop(None), _SECONDS_TO_CLOSE)  # so that actors can close their envs
        except BaseException:
            world.abort(1)
        world.leave(1)
    return summary


def _act(world: World, request: Request, interrupted: Callable[[], bool]) -> dict[str, Any]:
    channel, actor = Channel(world.comm), None
    try:
        settings, _ = resolve(*request(), lineage)
        actor = make_actor(settings, world, actor_of(world.rank), interrupted)
        stop = serve(actor, channel)
    except BaseException as error:
        stop = _report_failure(error, world, channel)
    if actor is not None:
        actor.close()
    channel.send([LEARNER_RANK], Goodbye())
    if stop.usage_error is not None:
        raise UsageError(stop.usage_error)
    if stop.result is None:
        world.leave(1)  # the learner has told the user
    return stop.result


def _report_failure(error: BaseException, world: World, channel: Channel) -> Stop:
    """The learner tells the user, so that many failing actors make one message."""
    is_usage_error = isinstance(error, UsageError)
    text = str(error) if is_usage_error else account(error, world.rank)
    patience = _PATIENCE + min(world.rank, 10)  # staggered, so that only one gives up
    try:
        channel.send([LEARNER_RANK], Failure(text, is_usage_error), patience)
        while not isinstance(order := channel.receive(patience)[1], Stop):
            pass
    except (TimeoutError, KeyboardInterrupt):
        print(text, file=sys.stderr)
        world.abort(2 if is_usage_error else 1)
    return order
