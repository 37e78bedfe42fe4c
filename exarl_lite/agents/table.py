"""The table of built-in agents, and the loading of an agent from the user's file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from exarl_lite import references
from exarl_lite.agents.actor_critic.algorithms import A3C, MINIBATCH_PRESETS, PPO, ROLLOUT_PRESETS
from exarl_lite.agents.algorithm import Agent, Algorithm
from exarl_lite.agents.continuous.algorithms import DDPG, SAC, TD3
from exarl_lite.agents.dqn.algorithms import DQN, R2D2
from exarl_lite.agents.model_based.algorithm import MODEL_BASED
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError

RANDOM = Algorithm(acting="uniform", data="none", networks=lambda *_: {}, losses={})
BUILT_IN = {
    "DQN": DQN,
    "R2D2": R2D2,
    "A3C": A3C,
    "PPO": PPO,
    "SAC": SAC,
    "TD3": TD3,
    "DDPG": DDPG,
    "ModelBased": MODEL_BASED,
    "random": RANDOM,
}
# An algorithm with no presets of its own gets those of its `data`.
DATA_PRESETS = {
    "replay": DQN.presets,
    "model_replay": MODEL_BASED.presets,
    "rollouts": ROLLOUT_PRESETS,
    "minibatches": MINIBATCH_PRESETS,
}


def presets_of(algorithm: Algorithm, model_type: str) -> dict[str, dict[str, Any]]:
    """The values of each preset that applies, by its name. A later preset wins."""
    table = DATA_PRESETS.get(algorithm.data) if algorithm.presets is None else algorithm.presets
    return {name: x.values for name, x in (table or {}).items() if x.applies_to(model_type)}


def built_in(name: str) -> Algorithm:
    """The `Algorithm` of a built-in agent, such as "SAC". Vary it with `dataclasses.replace`."""
    if name not in BUILT_IN:
        raise UsageError(f"There is no built-in agent {name!r}. Use {', '.join(BUILT_IN)}.")
    return BUILT_IN[name]


def find(name: str) -> Algorithm | Agent:
    if name in BUILT_IN:
        return BUILT_IN[name]
    found = references.load(name, "agent")
    if not isinstance(found, Algorithm | Agent):
        raise UsageError(
            f"agent {name} must be an exarl_lite.Agent or Algorithm, not {type(found).__name__}."
        )
    bases = [base for base, algorithm in BUILT_IN.items() if len(algorithm.losses) == 1]
    if isinstance(found, Agent) and found.based_on not in bases:
        raise UsageError(f"agent {name} is based_on {found.based_on!r}. Use {', '.join(bases)}.")
    return found


def as_algorithm(agent: Algorithm | Agent) -> Algorithm:
    if isinstance(agent, Algorithm):
        return agent
    base = BUILT_IN[agent.based_on]
    if agent.loss is None:
        return base
    ((network, own),) = base.losses.items()
    assert isinstance(own, str)

    def loss(*arguments: Any) -> Any:
        function: Callable[..., Any] = references.load(own, "agent")
        return function(*arguments, step_loss=agent.loss)

    return dataclasses.replace(base, losses={network: loss})


def algorithm_of(settings: Settings) -> Algorithm:
    """The algorithm that runs. The `random` workflow replaces the agent's own."""
    return RANDOM if settings.workflow == "random" else as_algorithm(find(settings.agent))


def plays_at_random(config: Mapping[str, Any]) -> bool:
    """Reads a stored config, and loads none of the user's code."""
    return "random" in (config.get("workflow"), config.get("agent"))
