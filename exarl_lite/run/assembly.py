"""Builds actors and learners from settings. Keras is imported only where it is needed."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from exarl_lite import references
from exarl_lite.agents.catalog import family_of, find_agent
from exarl_lite.agents.protocols import Behaviour, Learner, Post
from exarl_lite.agents.random_baseline import NoLearner
from exarl_lite.config.settings import Settings
from exarl_lite.models import layout, policy_files
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.models.startup import start_keras
from exarl_lite.run.devices import start_learners_keras
from exarl_lite.workflows.actor import Actor, Surroundings
from exarl_lite.workflows.world import World, lone_comm

if TYPE_CHECKING:
    from exarl_lite.models.keras_network import KerasNetwork


class Learning(NamedTuple):
    learner: Learner
    blueprint: Blueprint
    network: KerasNetwork | None  # the random workflow has none


def make_actor(
    settings: Settings,
    index: int,
    actors: int,
    surroundings: Surroundings,
    before_keras: Callable[[], int | None] = lambda: None,
) -> Actor:
    """`before_keras` is called if the model needs Keras, and gives the threads that it may have."""

    def equip(blueprint: Blueprint) -> tuple[NumpyNetwork, Behaviour]:
        spec, custom = blueprint.spec, {}
        if spec.custom_blocks():
            start_keras(before_keras(), use_gpu=False)
            from exarl_lite.models.custom_blocks import compile_blocks

            rebuilt = make_network(settings, spec)
            rebuilt.check_same_as(blueprint)
            custom = compile_blocks(rebuilt.custom)
        behaviour = family_of(settings).behaviour(settings, spec, index, actors)
        return NumpyNetwork(blueprint, custom), behaviour

    return Actor(settings, index, equip, surroundings)


def make_learning(settings: Settings, spec: ModelSpec, world: World, post: Post) -> Learning:
    if settings.workflow == "random":
        blueprint = Blueprint(spec, weights={}, state={}, rows=(), probes={})
        return Learning(NoLearner(layout.size(spec.statistics_layout())), blueprint, None)
    start_learners_keras(settings, world)
    network = make_network(settings, spec)
    kind = references.load(family_of(settings).learner, "agent")
    learner = kind(settings, network, post, find_agent(settings.agent).loss)
    return Learning(learner, network.blueprint, network)


def make_network(settings: Settings, spec: ModelSpec) -> KerasNetwork:
    """Call `start_keras` first."""
    from exarl_lite.models.keras_network import KerasNetwork

    return KerasNetwork(
        spec,
        custom_model=settings.custom_model,
        custom_model_config=settings.custom_model_config,
        custom_core=settings.model_type,
        mixed_precision=settings.mixed_precision,
    )


def lone_env_arguments(settings: Settings) -> dict[str, Any]:
    """Outside of training, an env that is shared among ranks gets this one alone."""
    return {"comm": lone_comm()} if settings.process_per_env > 1 else {}


def save_policy(path: Path, network: KerasNetwork, snapshot: Snapshot, **notes: float) -> None:
    from exarl_lite.models.custom_blocks import save_block

    path.mkdir(exist_ok=True)
    for name, model in network.custom.items():
        weights = layout.views(network.blueprint.weights, snapshot.weights)
        save_block(model, weights, policy_files.block_file(path, name))
    policy_files.save_policy(path, network.blueprint, snapshot, **notes)
