"""The table of agents, and the way to add one from a file of your own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exarl_lite import references
from exarl_lite.agents import actor_critic_acting, q_acting, random_baseline
from exarl_lite.agents.protocols import Behaviour
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Agent:
    """An agent of your own: a built-in one with another loss, other defaults, or both.

    `loss` maps the terms of a batch (see docs/agents.md) to a loss per step, (batch, time), with
    `keras.ops`. Padding, importance weights and the mean are applied afterwards.
    """

    based_on: str
    loss: Callable[[Any], Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)


class Family(NamedTuple):
    plan_model: Callable[[Settings, EnvDescription], ModelSpec]
    behaviour: Callable[[Settings, ModelSpec, int, int], Behaviour]  # ..., actor, actors
    learner: str  # by name, because importing it imports Keras


_Q_LEARNING = Family(
    q_acting.plan_q_model, q_acting.EpsilonGreedy, "exarl_lite.agents.q_learner:QLearner"
)
_ACTOR_CRITIC = actor_critic_acting.plan_actor_critic, actor_critic_acting.Sampling
FAMILIES = {
    "DQN": _Q_LEARNING,
    "R2D2": _Q_LEARNING,
    "A3C": Family(*_ACTOR_CRITIC, "exarl_lite.agents.a3c:A3CLearner"),
    "PPO": Family(*_ACTOR_CRITIC, "exarl_lite.agents.ppo:PPOLearner"),
}


def find_agent(name: str) -> Agent:
    if name in FAMILIES:
        return Agent(based_on=name)
    agent = references.load(name, "agent")
    if not isinstance(agent, Agent):
        raise UsageError(f"agent {name} must be an exarl_lite.Agent, not {type(agent).__name__}.")
    if agent.based_on not in FAMILIES:
        raise UsageError(f"agent {name} is based_on {agent.based_on!r}. Use {', '.join(FAMILIES)}.")
    return agent


def family_of(settings: Settings) -> Family:
    if settings.workflow == "random":
        return Family(random_baseline.plan_no_model, random_baseline.AtRandom, "")
    return FAMILIES[find_agent(settings.agent).based_on]


def lineage(given: Settings) -> tuple[str, Mapping[str, Any]]:
    if given.agent not in FAMILIES:  # its file may import Keras
        choose_backend(given.backend, verbose=given.verbose)
    agent = find_agent(given.agent)
    return agent.based_on, agent.defaults
