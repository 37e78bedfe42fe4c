"""Times the real actor and learner, on an env that replays the random play at no cost."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

from exarl_lite.agents.footprint import most_env_steps
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.single import SingleEnvAdapter
from exarl_lite.learning.protocol import Learner
from exarl_lite.learning.replicas import Replicas
from exarl_lite.run import warm_start
from exarl_lite.run.assembly import make_actor, make_learning
from exarl_lite.run.output.summary_file import peak_memory_mb
from exarl_lite.tools.check.env_adapters import ReplayedEnv
from exarl_lite.tools.check.probing import RandomPlay
from exarl_lite.workflows.actor import Actor
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.messages import Collect, Experience, Setup
from exarl_lite.workflows.mpi import wire
from exarl_lite.workflows.mpi.world import World, own_cores
from exarl_lite.workflows.ranks import Ranks

_SECONDS_OF_ROUNDS, _SECONDS_OF_ACTING = 2.0, 0.3
_MOST_ACTORS_TIMED = 8


class Costs(NamedTuple):
    """Times are in seconds."""

    env_step: float  # resets included
    env_cpu_share: float  # of that time; low for an env that waits for something else
    episode_length: float  # in random play; if none ended, the env's limit or the steps played
    acting: dict[int, float]  # per env step, by envs_per_actor
    learning: float  # per env step
    update: float
    compiling: float
    message: float  # to pack and unpack a rollout and its weights
    weight_bytes: int
    actor_mb: float
    learner_mb: float  # without replay
    replay_mb: float  # when it is full


def measure(
    settings: Settings,
    env: SingleEnvAdapter,
    description: EnvDescription,
    play: RandomPlay,
    ranks: Ranks,
    env_counts: list[int],
) -> Costs:
    actors, actor_mb = min(ranks.actors, _MOST_ACTORS_TIMED), peak_memory_mb()
    threads = len(own_cores()) if ranks.size == 1 else 1
    specs = warm_start.plan_new_models(settings, description)
    s = settings.model_copy(
        update={
            "min_replay_size": 0,
            "env_wrappers": (),
            "env_ranges": {},
            "env_restarts": 0,
            "baseline": None,
            "teacher": None,
            "action_repeat": 1,
            "step_budget": None,
            "total_steps": most_env_steps(settings),  # which sizes replay
        }
    )
    learning = make_learning(s, specs, Replicas(actors=actors), Context(World(0, 1, threads)))
    build = functools.partial(ReplayedEnv, env, play, s.env_layout.rows)

    def ready_actor(s: Settings, index: int, actors: int) -> Actor:
        s = s.model_copy(update={"limits": {}, "set_points": {}})  # replayed steps have no names
        actor = make_actor(s, index, actors, build, Context(), type(s).model_fields.keys())
        actor.hello()
        actor.handle(Setup(learning.blueprint))
        return actor

    learner, all_actors = learning.learner, [ready_actor(s, x, actors) for x in range(actors)]
    first, *rounds = _rounds(s, all_actors, learner)
    steps, updates, seconds, _ = map(sum, zip(*rounds, strict=True))
    acting = {}
    for count in env_counts:
        actor = ready_actor(s.model_copy(update={"envs_per_actor": count}), 0, 1)
        acting[count] = _acting(actor, Collect(learner.snapshot(), 10**9))
    return Costs(
        env_step=play.seconds / play.steps / settings.env_layout.rows,
        env_cpu_share=min(1.0, play.cpu_seconds / max(play.seconds, 1e-9)),
        episode_length=fmean(x.length for x in play.episodes)
        if play.episodes
        else env.max_episode_steps or play.steps,
        acting=acting,
        learning=seconds / steps,
        update=seconds / max(updates, 1),
        compiling=max(0.0, first.seconds - seconds / len(rounds)),
        message=median(timed.message for timed in rounds),
        weight_bytes=learner.snapshot().weights.nbytes,
        actor_mb=peak_memory_mb() if learning.blueprint.spec.custom_layers() else actor_mb,
        learner_mb=peak_memory_mb(),
        replay_mb=learner.replay_bytes / 2**20,
    )


class _Round(NamedTuple):
    steps: int
    updates: int
    seconds: float  # of the learner
    message: float


def _rounds(s: Settings, all_actors: list[Actor], learner: Learner) -> Iterator[_Round]:
    """A round ends with an update. The first one compiles."""
    deadline = None
    for number in itertools.count():
        steps, seconds, before = 0, 0.0, learner.updates
        while not steps or (learner.updates == before and s.learns):
            for index, actor in enumerate(all_actors):
                report = actor.handle(order := Collect(learner.snapshot(), 10**9))
                assert isinstance(report, Experience) and report.trajectory is not None
                started = time.perf_counter()
                learner.add(index, report.trajectory)
                if s.workflow == "async" or actor is all_actors[-1]:
                    learner.learn()
                seconds += time.perf_counter() - started
                steps += report.trajectory.env_steps
        started = time.perf_counter()
        wire.decode(wire.encode((order, report)))
        yield _Round(steps, learner.updates - before, seconds, time.perf_counter() - started)
        deadline = deadline or time.monotonic() + _SECONDS_OF_ROUNDS
        if number and time.monotonic() > deadline:
            return


def _acting(actor: Actor, order: Collect) -> float:
    actor.handle(order)
    steps, started = 0, time.perf_counter()
    while not steps or time.perf_counter() < started + _SECONDS_OF_ACTING:
        report = actor.handle(order)
        assert isinstance(report, Experience) and report.trajectory is not None
        steps += report.trajectory.env_steps
    return (time.perf_counter() - started) / steps
