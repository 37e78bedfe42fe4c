"""An actor and a learner in this process, with no loop around them."""

from __future__ import annotations

import functools
from typing import Any

from exarl_lite.agents.catalog import family_of, lineage
from exarl_lite.agents.protocols import Post
from exarl_lite.config.resolve import resolve
from exarl_lite.envs.loading import build_env
from exarl_lite.models.replicas import ALONE
from exarl_lite.models.startup import choose_backend
from exarl_lite.run.assembly import make_actor, make_learning
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.actor import Surroundings
from exarl_lite.workflows.messages import Collect, Setup
from exarl_lite.workflows.world import World, own_cores


def learner_and_blocks(count: int, **given: Any) -> tuple[Any, list[Any]]:
    settings = resolve(None, given, lineage).settings
    choose_backend(settings.backend)
    build = functools.partial(build_env, settings)
    actor = make_actor(
        settings, 0, 1, Surroundings(build, lambda: None, lambda: False, print, Stopwatch())
    )
    spec = family_of(settings).plan_model(settings, actor.hello().env)
    world = World(0, 1, len(own_cores()))
    learner, blueprint, _ = make_learning(settings, spec, world, Post(1, ALONE, Stopwatch()))
    actor.obey(Setup(blueprint))
    return learner, [actor.obey(Collect(learner.snapshot(), 0)).trajectory for _ in range(count)]


def wide_r2d2(steps: int, units: int, **given: Any) -> tuple[Any, Any]:
    """A learner of batches of 64 sequences, and a block that earns it just one update."""
    model = {"dense": [units], "lstm_layers": [units], "head_dense": [], "burn_in": 0}
    pace = {"update_block": 1, "updates_per_step": 1 / 8, "min_replay_size": 0, "batch_size": 64}
    learner, blocks = learner_and_blocks(
        500, agent="R2D2", trajectory_length=steps, **model, **pace, **given
    )
    for block in blocks[:-1]:
        learner.buffer.add(0, block)
    return learner, blocks[-1]
