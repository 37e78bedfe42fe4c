"""Builds actors and learners from settings. Keras is imported only where it is needed."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from exarl_lite import references
from exarl_lite.agents.behaviours import Behaviour, make_behaviour
from exarl_lite.agents.offline.logs import Logs
from exarl_lite.agents.offline.no_simulator import NoSimulator
from exarl_lite.agents.settings import agent_settings
from exarl_lite.agents.table import algorithm_of, presets_of
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.backend.startup import start_keras
from exarl_lite.config.settings import Settings
from exarl_lite.learning.protocol import Learner, NoLearner
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.policy import policy_files
from exarl_lite.run.devices import start_learners_keras
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.actor import Actor
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.heartbeat import IMPORT_GRACE
from exarl_lite.workflows.mpi.world import lone_comm

if TYPE_CHECKING:
    from exarl_lite.models.keras.network import KerasNetwork


class Learning(NamedTuple):
    learner: Learner
    blueprint: Blueprint  # of the network that acts
    network: KerasNetwork | None  # an agent that learns nothing has none
    others: dict[str, KerasNetwork]  # those that only learn
    logs: Logs | None = None  # of a run that has no env

    @property
    def other_blueprints(self) -> dict[str, Blueprint]:
        return {name: network.blueprint for name, network in self.others.items()}


def make_actor(
    settings: Settings,
    index: int,
    actors: int,
    build_env: Callable[[], Any],
    context: Context,
    chosen: Set[str] = frozenset(),
) -> Actor:
    def build_model(settings: Settings, blueprint: Blueprint) -> tuple[NumpyNetwork, Behaviour]:
        spec, custom = blueprint.spec, {}
        if spec.custom_layers():
            context.monitor.heartbeat(IMPORT_GRACE)
            start_keras(context.world.threads, use_gpu=False)
            from exarl_lite.models.keras.custom_layers import compile_layers, seed_keras

            rebuilt = make_network(settings, spec)
            rebuilt.check_same_as(blueprint)
            custom = compile_layers(rebuilt.custom)
            seed_keras(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS, index))  # for the env
        behaviour = make_behaviour(settings, spec, index, actors)
        return NumpyNetwork(blueprint, custom), behaviour

    if settings.env is None:
        build_env = functools.partial(NoSimulator, settings)
        settings = settings.model_copy(update={"env": NoSimulator})
    return Actor(settings, index, build_env, build_model, context, chosen)


def make_learning(
    settings: Settings,
    specs: Mapping[str, ModelSpec],
    replicas: Replicas,
    context: Context,
    recorded: Recorded | None = None,  # the run's demonstrations
    logs: Logs | None = None,  # the same, if the run has no env
) -> Learning:
    (acting, spec), *_ = specs.items()
    if not settings.learns:
        blueprint = Blueprint(spec, weights={}, state={}, rows=(), probes={})
        return Learning(NoLearner(layout.size(spec.statistics_layout())), blueprint, None, {})
    start_learners_keras(settings, context.world)
    from exarl_lite.agents.building.learner import build_learner
    from exarl_lite.backend import interface as backend

    with backend.building([spec._replace(seed=0) for spec in specs.values()]):
        networks = {name: make_network(settings, spec) for name, spec in specs.items()}
    s, stopwatch = agent_settings(settings), context.stopwatch
    learner = build_learner(
        s, networks, replicas, stopwatch, recorded, logs.excitation if logs else ()
    )
    network = networks.pop(acting)
    return Learning(learner, network.blueprint, network, networks, logs)


def dry_run(learning: Learning) -> None:
    """Before the first step: an update, and a save of the user's layers. Neither is kept."""
    learning.learner.try_update()
    if learning.network is not None and learning.network.custom:
        with tempfile.TemporaryDirectory() as folder:
            policy_files.save_policy(Path(folder), learning.network, learning.learner.policy())


def make_network(settings: Settings, spec: ModelSpec) -> KerasNetwork:
    """Call `start_keras` first."""
    from exarl_lite.models.keras.network import KerasNetwork

    network = KerasNetwork(
        spec,
        custom_model=settings.custom_model,
        custom_model_config=references.copy_arguments(settings.custom_model_config),
        custom_core=settings.model_type,
        mixed_precision=settings.mixed_precision,
    )
    presets = presets_of(algorithm_of(settings), settings.model_type) if spec.acting else {}
    network.blueprint = network.blueprint._replace(presets=tuple(presets))
    return network


def single_rank_env_kwargs(settings: Settings) -> dict[str, Any]:
    """Outside of training, an env that is shared among ranks gets this one alone."""
    return {"comm": lone_comm()} if settings.process_per_env > 1 else {}
