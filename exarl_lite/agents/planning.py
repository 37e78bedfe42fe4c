"""An algorithm and an env -> the specs of its networks, checked before Keras is imported."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exarl_lite import references
from exarl_lite.agents import footprint
from exarl_lite.agents.algorithm import (
    IMITATION,
    ActionSpace,
    Algorithm,
    losses_by_network,
    source_of,
    ways_to_act,
)
from exarl_lite.agents.table import BUILT_IN, algorithm_of
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.spaces import no_limit
from exarl_lite.errors import UsageError
from exarl_lite.models.combinations import Combinations, can_be_joint
from exarl_lite.models.factory import encoder_of, plan_model
from exarl_lite.models.numpy.distributions import DISTRIBUTIONS, Stochastic
from exarl_lite.models.request import EPSILON_ACTING, Q_VALUES, VALUE, Network, axes_of, is_name
from exarl_lite.models.spec import ModelSpec
from exarl_lite.seeding import Stream, derive_seed


def plan_models(
    settings: Settings, env: EnvDescription, actors: int = 1, stored: ModelSpec | None = None
) -> dict[str, ModelSpec]:
    """By network. The first one acts; an agent without any gets one with no layers.

    If the run goes on from a `stored` model, it gets no joint head and no slots that that lacks.
    """
    algorithm, actions = algorithm_of(settings), Actions(env.actions)
    wanted = settings.learns and settings.joint_actions and (stored is None or stored.joint)
    joint = wanted and can_be_joint(env.actions)
    combinations = Combinations(env.actions, joint)
    with naming_default_env(settings):
        acting = _way_to_act(settings.agent, algorithm, actions)
    if actions.spec.stated and not actions.continuous:
        raise UsageError(
            f"convert_action_type cannot bin actions that are unbounded. {no_limit(env.actions)}"
        )
    networks = requested_networks(settings, combinations)
    if problem := _problem(algorithm, networks, acting, combinations.scored):
        raise UsageError(f"agent {settings.agent}: {problem}.")
    several = settings.discounts if len(settings.discounts) > 1 and networks else ()
    if several and not (next(iter(networks.values())).by_discount and acting == EPSILON_ACTING):
        raise UsageError(f"{settings.agent} learns one discount, so give gamma a number, not auto.")
    specs = {
        name: plan_model(
            settings,
            env,
            network,
            agent=settings.agent,
            acting=None if index else acting,
            seed=derive_seed(settings.seed, Stream.WEIGHTS, index),
            discounts=several * network.by_discount,
            learns_model=source_of(algorithm).learns_model,
            joint=joint,
            may_have_slots=stored is None or stored.slots is not None,
        )
        for index, (name, network) in enumerate((networks or {"none": Network(heads={})}).items())
    }
    footprint.refuse_too_large(settings, specs, actors)
    return specs


def more_sparing_agent(settings: Settings, env: EnvDescription) -> str | None:
    """The built-in agent that learns a model, if it suits the env and the run's agent does not."""
    name, algorithm = next(x for x in BUILT_IN.items() if source_of(x[1]).learns_model)
    encoders = (encoder_of(settings, part, index) for index, part in enumerate(env.parts))
    has_vectors = all(layer.kind == "reshape" for x in encoders for layer in x.layers)
    suits = has_vectors and not settings.custom_model and _suitable(algorithm, Actions(env.actions))
    return name if suits and not source_of(algorithm_of(settings)).learns_model else None


def requested_networks(settings: Settings, combinations: Combinations) -> Mapping[str, Network]:
    function, actions = algorithm_of(settings).networks, combinations.actions
    space = ActionSpace(actions.continuous, actions.dimensions, combinations.scored.width)
    references.check_call(function, "agent", settings, space)
    networks = function(settings, space)
    if not isinstance(networks, Mapping) or not all(
        is_name(name) and isinstance(x, Network) and x.heads for name, x in networks.items()
    ):
        raise UsageError(
            f"agent {settings.agent}: networks must give a dict of Network, each with a head or "
            "more, by names of letters, digits and _."
        )
    return networks


def _way_to_act(agent: str, algorithm: Algorithm, actions: Actions) -> str:
    ways = ways_to_act(algorithm)
    if not ways or not all(isinstance(way, str) and way in DISTRIBUTIONS for way in ways):
        known = ", ".join(map(str, DISTRIBUTIONS))
        raise UsageError(f"agent {agent}: acting cannot be {algorithm.acting!r}. Use {known}.")
    if suitable := _suitable(algorithm, actions):
        return suitable[0]
    *names, last = (name for name, x in BUILT_IN.items() if x.losses and _suitable(x, actions))
    others = f"{', '.join(names)} or {last}"
    if actions.continuous and any(True in DISTRIBUTIONS[way].continuous for way in ways):
        low, high = actions.bounds
        entry = int(np.isinf(high - low).argmax())
        raise UsageError(
            f"{agent} acts between the bounds of the action space, but "
            f"{actions.entry_name(entry)} goes from {low[entry]:g} to {high[entry]:g}. Give the "
            f"Box the actuators' real limits, or use {others}. {no_limit(actions.spec)}".rstrip()
        )
    if actions.continuous:
        raise UsageError(
            f"{agent} chooses among a finite set of actions, but the action space is a Box. "
            f"Use {others}, or set convert_action_type to Discrete to bin it."
        )
    raise UsageError(f"{agent} needs a Box of actions, but these are discrete. Use {others}.")


def _suitable(algorithm: Algorithm, actions: Actions) -> list[str]:
    is_bounded = None not in (*actions.spec.low, *actions.spec.high)
    kinds = {way: DISTRIBUTIONS[way] for way in ways_to_act(algorithm)}
    return [
        way
        for way, kind in kinds.items()
        if actions.continuous in kind.continuous and (is_bounded or not kind.needs_bounds)
    ]


def _problem(
    algorithm: Algorithm, networks: Mapping[str, Network], acting: str, actions: Actions
) -> str | None:
    """The first way in which the parts of the algorithm do not fit each other."""
    source, distribution = source_of(algorithm), DISTRIBUTIONS[acting]
    if algorithm.data == "none" or not distribution.heads:
        fits = algorithm.data == "none" and not (distribution.heads or networks or algorithm.losses)
        return None if fits else 'data "none" and acting "uniform" go together, with no networks'
    trained = losses_by_network(algorithm, algorithm.data)
    if unknown := sorted({*trained, *losses_by_network(algorithm, IMITATION)} - networks.keys()):
        return f"it has a loss for {unknown[0]!r}, but its networks are {list(networks)}"
    if (name := next(iter(networks), "")) not in trained:
        return "its first network acts, so that one needs a loss"
    if networks[name].takes_action:
        return f"its first network, {name}, acts, so it cannot take an action"
    if any(head.members for head in networks[name].heads.values()):
        return f"its first network, {name}, acts, so its heads cannot have members"

    shapes = {head: axes_of(x) for head, x in networks[name].heads.items()}
    for head in distribution.heads:
        shape = shapes.get(head, ())
        if (shape[-1:] if head == Q_VALUES else shape) != (actions.width,):
            return f"acting by {acting} needs a head {head} of actions.width in its network {name}"
    if (source.on_policy or VALUE in shapes) and shapes.get(VALUE) != (1,):
        return f"its network {name} needs the head {VALUE} to be a Head(1), the value of a state"
    if source.on_policy and not issubclass(distribution, Stochastic):
        return f"learning from {algorithm.data} needs probabilities, and {acting} gives none"
    if source.on_policy and any(network.target for network in networks.values()):
        return f'a target network needs data "replay", not "{algorithm.data}"'
    return None
