"""The settings, presets and networks of ModelBased."""

from __future__ import annotations

import dataclasses
from typing import Any

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.continuous.algorithms import CriticSettings, check_bins, critic_network
from exarl_lite.config.presets import ANY_MODEL, WITH_MEMORY, Preset
from exarl_lite.config.sections import fixed
from exarl_lite.config.values import Count, Fraction, Widths
from exarl_lite.models.request import CAUTION, OBSERVATION, Head, Network

MODEL = "model"  # the name of that network
MEMBERS = 5
LARGEST_LAMBDA = 0.97  # of the critics' returns
_SQUARED_TERMS, _LIMITS = 12, 8  # see `predictions.outcome_of`
_MODEL_RATE = 2  # times learning_rate
_TRUST_RATE = 5e-4  # so trust lasts for a few thousand steps, which critics need in any case

_PRESETS = {
    "model_based": Preset(
        ANY_MODEL,
        model_type="History",
        envs_per_actor=1,
        buffer="ReplayBuffer",
        buffer_capacity=1_000_000,
        min_replay_size=64,
        updates_per_step=6,
        update_block=64,
        batch_size=64,
        return_steps=1,
        target_update_interval=1,
        tau=0.05,
        gamma=0.98,
        learning_rate=2e-3,
        critic_learning_rate=1e-3,
        max_grad_norm=1,
        reward_size=0.1,
        value_bins=51,
        policy_delay=4,
        critic_warm_up=2000,
        action_noise=0.15,
        weight_averaging=800,
        eval_share=0.2,
        teacher_steps=200,
        imitation_steps=300,
    ),
    "model_based_memory": Preset(
        WITH_MEMORY,
        dense=(),
        head_dense=(64, 64),
        use_prev_action=True,
        memory_length=16,
        trajectory_length=8,
        batch_size=32,
        updates_per_step=3,
        update_block=32,
        policy_delay=2,
    ),
    "model_based_history": Preset(
        ("History",),
        trajectory_length=1,
        batch_size=64,
        updates_per_step=6,
        update_block=64,
        policy_delay=4,
    ),
}


class ModelBasedSettings(CriticSettings):
    """ModelBased"""

    model_dense: Widths = fixed((64, 64))
    """The widths of the layers in each member of the ensemble that models the env."""
    imagined_steps: Count = 20
    """How many steps the policy plays in the model, before critics estimate the rest. With an
    `env` of null, the default is 40."""
    model_lambda: Fraction = LARGEST_LAMBDA
    """An action is judged by about 1 / (1 - model_lambda) steps in the model, and then by the
    critics. Lower it to 0.75 for a plant with impacts."""


def _networks(s: Any, actions: ActionSpace) -> dict[str, Network]:
    half = tuple(max(1, width // 2) for width in s.model_dense)
    model = {
        "change": Head(OBSERVATION, hidden=s.model_dense, members=MEMBERS, gain=0.3),
        "linear_change": Head(OBSERVATION, members=MEMBERS, gain=0.1),
        "noise": Head(OBSERVATION, hidden=(16, 16), members=1, gain=0.01),
        "outcome": Head(6, hidden=half, members=MEMBERS, gain=0.1),
        "squared_terms": Head(_SQUARED_TERMS, members=MEMBERS, gain=0.3),
        "limits": Head(_LIMITS, members=MEMBERS, gain=0.1),
        "reward_offset": Head(MEMBERS, constant=True),
    }
    policy = {"mean": Head(actions.width, gain=0.01)}
    if bounds := len(s.bounds):
        policy[CAUTION] = Head(1, gain=0.01)
        model["excess"] = Head(bounds, hidden=half, members=MEMBERS, gain=0.1)
        model["linear_excess"] = Head(bounds, members=MEMBERS, gain=0.1)
        model["excess_error"] = Head(bounds, constant=True)
    # A teacher keeps the plant safe while a new policy learns. Without one, a policy that is good
    # already must not be spoilt by a model that is not.
    delay = s.critic_warm_up if s.starts_trained and s.teacher is None else 0
    return {
        "actor": Network(heads=policy, period=s.policy_delay, delay=delay),
        MODEL: Network(
            heads=model,
            takes_action=True,
            learning_rate=_MODEL_RATE * s.learning_rate,
            model={"dense": (), "head_dense": (), "activation": "elu"},
        ),
        "critic": dataclasses.replace(critic_network(s), period=2 * s.policy_delay),
        "trust": Network(
            heads={"shortfall": Head(1, constant=True)},
            period=2 * s.policy_delay,
            learning_rate=_TRUST_RATE,
        ),
    }


def _check(s: Any) -> None:
    check_bins(s)
    for key in ("use_prev_reward", "batch_norm", "dropout"):
        if getattr(s, key):
            raise ValueError(f"ModelBased cannot run a policy with {key} in its model. Remove it.")
    if s.core is not None and not (s.core.reach or s.burn_in):
        raise ValueError("ModelBased builds up its model's memory in burn_in, so that cannot be 0.")


_HOME = "exarl_lite.agents.model_based"
MODEL_BASED = Algorithm(
    acting="deterministic",
    data="model_replay",
    networks=_networks,
    losses={
        MODEL: f"{_HOME}.model_loss:model_loss",
        **{x: f"{_HOME}.policy_losses:{x}_loss" for x in ("critic", "actor", "trust")},
    },
    settings=ModelBasedSettings,
    check=_check,
    presets=_PRESETS,
)
