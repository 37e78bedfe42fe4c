"""Puts a learner together: a source for each kind of data, with a trainer for its losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from exarl_lite.agents.algorithm import IMITATION, losses_by_network
from exarl_lite.agents.behaviours import exploration_rates
from exarl_lite.agents.building import reuse, sources, trial
from exarl_lite.agents.footprint import most_env_steps
from exarl_lite.agents.model_based.algorithm import MODEL
from exarl_lite.agents.offline.excitation import Excitation
from exarl_lite.agents.offline.phases import OfflineTeaching
from exarl_lite.agents.planning import requested_networks
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.agents.teaching.imitation import imitation_loss
from exarl_lite.agents.teaching.phases import Teaching
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.config.settings import DEFAULT_TOTAL_STEPS
from exarl_lite.learning.groups import Group, TargetRule
from exarl_lite.learning.learner import GradientLearner
from exarl_lite.learning.losses import SourceLosses
from exarl_lite.learning.optimizers import Adam, Muon
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.source import Shared, Source
from exarl_lite.learning.statistics.limits import LimitPenalty
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models import layout
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.request import EPSILON_ACTING, LOG_STD, Network
from exarl_lite.models.spec import Blueprint
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array

_LOGGED_ANYWAY = ("env_steps", "updates", "seconds", "policy_lag", "learning_rate")
_STREAMS_PER_SOURCE = 2**20  # of noise
_IMITATION_LEARNING_RATE = 1e-3


def build_learner(
    s: AgentSettings,
    networks: Mapping[str, KerasNetwork],
    replicas: Replicas,
    stopwatch: Stopwatch,
    recorded: Recorded | None = None,
    excitation: Sequence[Excitation] = (),
) -> GradientLearner:
    """The first of the `networks` acts. `recorded` has the run's demonstrations.

    A run without an env also has their `excitation`.
    """
    algorithm, (acting, network) = algorithm_of(s), next(iter(networks.items()))
    blueprint = network.blueprint
    requests = requested_networks(s, Combinations(blueprint.spec.env.actions, blueprint.spec.joint))
    normalizer = Normalizer(
        blueprint.spec,
        observations=s.normalize_observations,
        reward_size=s.reward_size if s.normalize_rewards else None,
        replicas=replicas,
    )
    limits = LimitPenalty(s.bounds, s.limit_share, max(s.discounts), replicas) if s.limits else None
    shared = Shared(replicas, stopwatch, normalizer, limits)
    specs = {name: x.spec for name, x in networks.items()}
    identity, coefficients = reuse.identity(s, specs, replicas), reuse.coefficients(s, specs)
    metric_owners: dict[str, object] = dict.fromkeys(_LOGGED_ANYWAY)

    def losses_for(index: int) -> SourceLosses:
        stream = index * _STREAMS_PER_SOURCE + replicas.position * len(networks)
        return SourceLosses(s, stream, s.priority_max_share, coefficients, metric_owners)

    def add(source: Source, trainer: Trainer, losses: SourceLosses) -> None:
        losses.sequences = source.sequences
        metric_owners.update(dict.fromkeys((*source.metric_names, *trainer.loss_names)))
        learner.sources[source] = trainer

    losses, functions = losses_for(0), losses_by_network(algorithm, algorithm.data)
    if not all(x.is_enough for x in excitation):  # the policy will only imitate
        functions = {MODEL: functions[MODEL]}
    groups = {x: _group(s, networks[x], requests[x]) for x in (*functions, *networks)}
    trainer = Trainer(losses.bind(groups, functions), acting, replicas, s.xla, identity=identity)
    make_rollout = functools.partial(trial.made_up_rollout, s, blueprint, replicas.actors)
    learner = GradientLearner(
        shared,
        trainer,
        learning_rate=s.learning_rate,
        schedule=rate_schedule(s),
        weight_averaging=s.weight_averaging,
        with_initial_noise=functools.partial(_with_initial_noise, blueprint, s.initial_noise),
        make_rollout=make_rollout if trial.needs_trial(s, specs) else None,
    )
    # Whole episodes are traced during the run, and the user's code may need Keras's thread's state.
    learner.needs_main_thread = reuse.runs_users_code(s, specs) and s.sequence_length is None
    looks_ahead = any(x.looks_ahead for x in requests.values())
    add(first := sources.first_source(s, blueprint, shared, trainer, looks_ahead), trainer, losses)
    if blueprint.spec.acting == EPSILON_ACTING:
        envs, metric_owners["epsilon"] = replicas.actors * s.rows_per_actor, None
        learner.scheduled["epsilon"] = lambda steps: float(exploration_rates(s, steps, envs).mean())

    if s.teacher is not None or recorded is not None:
        losses, functions = losses_for(1), losses_by_network(algorithm, IMITATION)
        used = networks if functions else {acting: network}
        own = {"": functools.partial(imitation_loss, acting, blueprint.spec)}
        functions[acting] = own | functions.get(acting, {})
        # With an optimizer of its own, imitation needs no weight in the units of an agent's loss.
        adam = Adam(s.adam_epsilon, s.max_grad_norm)
        groups = {x: Group(used[x], adam, _IMITATION_LEARNING_RATE) for x in (*functions, *used)}
        groups = losses.bind(groups, functions)
        trainer = Trainer(groups, acting, replicas, s.xla, IMITATION, identity)
        parts = s, blueprint.spec, learner, first, trainer, recorded
        if s.env is None:
            add(OfflineTeaching(*parts, excitation=excitation), trainer, losses)
        else:
            add(Teaching(*parts), trainer, losses)
    return learner


def _group(s: AgentSettings, network: KerasNetwork, request: Network) -> Group:
    muon = Muon(network.trainable_shapes, network.spec.heads) if s.muon else None
    return Group(
        network,
        Adam(s.adam_epsilon, s.max_grad_norm, muon),
        request.learning_rate or s.learning_rate,
        TargetRule(s.target_update_interval, s.tau) if request.target else None,
        request.period,
        request.delay,
        s.weight_decay,
        request.fades_in or request.delay > 0,
    )


def rate_schedule(s: AgentSettings) -> Callable[[int], float] | None:
    """From the env steps to a factor on the learning rates. None if they are constant."""
    total = most_env_steps(s) or DEFAULT_TOTAL_STEPS
    schedules: dict[str, Callable[[int], float]] = {
        "linear": lambda steps: 1 - min(1.0, steps / total),
        "cosine": lambda steps: (1 + math.cos(math.pi * min(1.0, steps / total))) / 2,
    }
    return schedules.get(s.learning_rate_schedule)


def _with_initial_noise(blueprint: Blueprint, noise: float | None, weights: Array) -> Array:
    """A copy of the acting network's weights, whose actions have `noise` as their deviation."""
    weights = weights.copy()
    if noise is not None and blueprint.spec.env.actions.kind == "box":
        for name, values in layout.views(blueprint.weights, weights).items():
            if name.startswith(f"{LOG_STD}/"):
                values[...] = 0 if name.endswith("/kernel") else math.log(noise)
    return weights
