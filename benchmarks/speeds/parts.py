"""An actor and a learner in this process, with no loop around them."""

from __future__ import annotations

import functools
from typing import Any

from exarl_lite.agents.configure import configure
from exarl_lite.agents.planning import plan_models
from exarl_lite.backend.startup import choose_backend
from exarl_lite.envs.loading import build_env
from exarl_lite.learning.replicas import ALONE
from exarl_lite.run.assembly import make_actor, make_learning
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.messages import Collect, Setup
from exarl_lite.workflows.mpi.world import World, own_cores


def learner_and_rollouts(count: int, **given: Any) -> tuple[Any, list[Any]]:
    settings = configure(None, given).settings
    choose_backend(settings.backend)
    build = functools.partial(build_env, settings)
    context = Context(World(0, 1, len(own_cores())))
    actor = make_actor(settings, 0, 1, build, context)
    specs = plan_models(settings, actor.hello().env)
    learner, blueprint, *_ = make_learning(settings, specs, ALONE, context)
    learner.settings = settings  # for the benchmarks to read
    actor.handle(Setup(blueprint))
    return learner, [actor.handle(Collect(learner.snapshot(), 0)).trajectory for _ in range(count)]


def replay_of(learner: Any) -> Any:
    return next(iter(learner.sources))


def wide_r2d2(steps: int, units: int, **given: Any) -> tuple[Any, Any]:
    """A learner of batches of 64 sequences, and a rollout that earns it just one update."""
    model = {"dense": [units], "lstm_layers": [units], "head_dense": [], "burn_in": 0}
    pace = {"update_block": 1, "updates_per_step": 1 / 8, "min_replay_size": 0, "batch_size": 64}
    learner, rollouts = learner_and_rollouts(
        500, agent="R2D2", trajectory_length=steps, **model, **pace, **given
    )
    for rollout in rollouts[:-1]:
        replay_of(learner).buffer.add(0, rollout)
    return learner, rollouts[-1]
