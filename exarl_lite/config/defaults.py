"""Each agent's defaults, as data. Later tables win, and all win over those in `Settings`."""

from __future__ import annotations

import json
from typing import Any

from exarl_lite.config.settings import Settings

_ACTOR_CRITIC = {
    "envs_per_actor": 8,
    "activation": "tanh",
    "layer_norm": False,
    "max_grad_norm": 0.5,
    "reward_size": 0.1,
    "weight_averaging": 0,
}
_AGENT: dict[str, dict[str, Any]] = {
    "DQN": {},
    "R2D2": {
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
        # The paper's 0.4 leaves most of a few envs nearly greedy, and other actions untried.
        "epsilon": 0.7,
        "priority_exponent": 0.9,
        "importance_exponent": 0.6,
    },
    "A3C": {**_ACTOR_CRITIC, "eval_interval": 5000},
    "PPO": {**_ACTOR_CRITIC, "rollout_length": 64, "batch_size": 128},
}

# An update here covers batch_size sequences, so there are fewer and larger ones.
_Q_WITH_MEMORY = {
    "dense": (64,),
    "head_dense": (64,),
    "buffer": "TrajectoryBuffer",
    "learning_rate": 2e-3,
    "batch_size": 16,
    "updates_per_step": 0.0625,
    "update_block": 8,
    "target_update_interval": 15,
    "weight_averaging": 100,
}
_WITH_MEMORY: dict[str, dict[str, Any]] = {
    "DQN": _Q_WITH_MEMORY,
    "R2D2": {**_Q_WITH_MEMORY, "updates_per_step": 0.1},
    "A3C": {"dense": (64,)},
    "PPO": {"dense": (64,)},
}

_Q_WITH_ATTENTION = {"trajectory_length": 32, "learning_rate": 1e-3, "updates_per_step": 0.0625}
_WITH_ATTENTION: dict[str, dict[str, Any]] = {"DQN": _Q_WITH_ATTENTION, "R2D2": _Q_WITH_ATTENTION}


def defaults_for(agent: str, model_type: str | None) -> dict[str, Any]:
    values = dict(_AGENT[agent])
    model_type = model_type or values.get("model_type", "MLP")
    if model_type != "MLP":
        values |= _WITH_MEMORY[agent]
    if model_type == "Attention":
        values |= _WITH_ATTENTION.get(agent, {})
    return values


def describe_default(key: str) -> str:
    """A setting's default for DQN with an MLP, then each that differs: `4; R2D2: 8`."""
    usual = Settings.model_fields[key].default
    others: dict[str, list[str]] = {}
    for agent in _AGENT:
        so_far = usual
        for label, model_type in (
            ("", None),
            (" with memory", "LSTM"),
            (" with attention", "Attention"),
        ):
            value = defaults_for(agent, model_type).get(key, usual)
            if value != so_far:
                others.setdefault(_shown(value), []).append(agent + label)
            so_far = value
    exceptions = (f"{', '.join(who)}: {value}" for value, who in others.items())
    return "; ".join([_shown(usual), *exceptions])


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
