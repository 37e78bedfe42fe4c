"""Builds actors and learners from settings. Keras is imported only where it is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from exarl_lite import references
from exarl_lite.agents.catalog import family_of, find_agent
from exarl_lite.agents.protocols import Behaviour, Learner
from exarl_lite.config.settings import Settings
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.models.startup import start_keras
from exarl_lite.workflows.actor import Actor
from exarl_lite.workflows.world import World

if TYPE_CHECKING:
    from exarl_lite.models.keras_network import KerasNetwork


def make_actor(
    settings: Settings, world: World, index: int, interrupted: Callable[[], bool]
) -> Actor:
    def equip(blueprint: Blueprint) -> tuple[NumpyNetwork, Behaviour]:
        spec, custom = blueprint.spec, {}
        if spec.custom_blocks():
            start_keras(world.threads, use_gpu=world.size == 1)
            from exarl_lite.models.custom_blocks import compile_blocks

            rebuilt = make_network(settings, spec)
            rebuilt.check_same_as(blueprint)
            custom = compile_blocks(rebuilt.custom)
        behaviour = family_of(settings.agent).behaviour(settings, spec, index, world.actors)
        return NumpyNetwork(blueprint, custom), behaviour

    return Actor(settings, index, equip, interrupted)


def make_network(settings: Settings, spec: ModelSpec) -> KerasNetwork:
    """Call `start_keras` first."""
    from exarl_lite.models.keras_network import KerasNetwork

    return KerasNetwork(
        spec,
        custom_model=settings.custom_model,
        custom_model_config=settings.custom_model_config,
        custom_core=settings.model_type,
    )


def make_learner(settings: Settings, network: KerasNetwork, actors: int) -> Learner:
    kind = references.load(family_of(settings.agent).learner, "agent")
    learner: Learner = kind(settings, network, actors, find_agent(settings.agent).loss)
    return learner
