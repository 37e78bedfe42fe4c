"""DQN and R2D2: two sets of defaults for one algorithm."""

from __future__ import annotations

import dataclasses
from typing import Any

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.settings import LADDER_EPSILON
from exarl_lite.agents.sources import WHOLE_EPISODE_MODELS
from exarl_lite.config.cores import CORES
from exarl_lite.config.settings import ModelSettings, Section, fixed_key, key
from exarl_lite.config.values import AUTO, FractionBelowOne, Positive
from exarl_lite.models.request import Head, Network

_STEADIER = {"weight_decay": 0.2, "weight_averaging": 300}  # or a cell forgets what it has learned
_WHOLE_EPISODES = {"gamma": AUTO, "updates_per_step": 0.05, "buffer_capacity": 500_000}


class QSettings(Section):
    double_q: bool = key(True, "The online network picks the bootstrap action.")
    dueling: bool = fixed_key(True, "Separate heads for state value and advantages.")
    huber_delta: Positive = key(1.0, "TD error beyond which the loss is linear.")
    value_rescaling: bool = fixed_key(False, "Learn h(Q), a signed square root of Q.")
    advantage_learning: FractionBelowOne = key(
        0.5, "Widens the gap from the best action to the others by 1 / (1 - this)."
    )


def _networks(settings: QSettings, actions: ActionSpace) -> dict[str, Network]:
    network = Network(
        heads={"q_values": Head(actions.width, gain=0.1)},
        target=True,
        dueling=settings.dueling,
        value_rescaling=settings.value_rescaling,
        by_discount=True,
    )
    return {"q": network}


def _r2d2_defaults(model_type: str) -> dict[str, Any]:
    return {
        "model_type": "LSTM",
        "envs_per_actor": 8,
        "use_prev_action": True,
        "use_prev_reward": True,
        "gamma": 0.975,
        "return_steps": 2,
        "advantage_learning": 0.7,
        "value_rescaling": True,
        "huber_delta": 0.3,  # rescaled errors are smaller
        "epsilon_schedule": "ladder",
        "epsilon": LADDER_EPSILON,
        "priority_exponent": 0.9,
        "importance_exponent": 0.6,
        **({} if model_type == "Attention" else {"updates_per_step": 0.1}),
        **(_STEADIER if model_type in ("LSTM", "GRU") else {}),
        **(_WHOLE_EPISODES if model_type in WHOLE_EPISODE_MODELS else {}),
    }


def _needs_memory(settings: ModelSettings) -> None:
    if not settings.has_memory:
        *others, last = CORES
        raise ValueError(
            "R2D2 needs a model with memory, but model_type is MLP. "
            f"Use {', '.join(others)} or {last}."
        )


DQN = Algorithm(
    acting="greedy_q",
    data="replay",
    networks=_networks,
    losses={"q": "exarl_lite.agents.dqn.loss:q_loss"},
    settings=QSettings,
)
R2D2 = dataclasses.replace(DQN, defaults=_r2d2_defaults, check=_needs_memory)
