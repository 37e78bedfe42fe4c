"""A3C and PPO: one network, with heads for the policy and for the value."""

from __future__ import annotations

from typing import Any

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.sources import WHOLE_EPISODE_MODELS
from exarl_lite.config.settings import Section, key
from exarl_lite.config.values import AUTO, NonNegative, Positive
from exarl_lite.models.request import Head, Network


class ActorCriticSettings(Section):
    entropy_coefficient: NonNegative | None = key(
        None, "Weight of the entropy bonus. Unset: 0.01, or 0 for Box actions."
    )
    value_coefficient: NonNegative = key(0.5, "Weight of the value loss.")


class PPOSettings(ActorCriticSettings):
    clip_range: Positive = key(0.2, "PPO clips the probability ratio to 1 +- this.")


def _networks(settings: ActorCriticSettings, actions: ActionSpace) -> dict[str, Network]:
    undecided = Head(actions.width, gain=0.01)  # so that every action starts about as likely
    if actions.continuous:
        heads = {"mean": undecided, "log_std": Head(actions.width, constant=True)}
    else:
        heads = {"logits": undecided}
    return {"policy": Network(heads=heads | {"value": Head(1)})}


def _ppo_defaults(model_type: str) -> dict[str, Any]:
    # Envs start together. A round that held only one phase of their episodes would undo the others.
    defaults = {
        "envs_per_actor": 4,
        "rollout_length": 256,
        "batch_size": 256,
        "gae_lambda": 0.9,
        "initial_noise": 0.3,
        "reward_size": 0.3,
        "weight_averaging": 100,
        "activation": "relu",
        "layer_norm": True,
    }
    if model_type == "MLP":
        return defaults
    defaults |= {"trajectory_length": 32, "use_prev_action": True, "head_dense": (64, 64)}
    if model_type in WHOLE_EPISODE_MODELS:
        defaults |= {"trajectory_length": AUTO, "memory_length": AUTO}
    return defaults


A3C = Algorithm(
    acting=("categorical", "gaussian"),
    data="rollouts",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:a3c_loss"},
    settings=ActorCriticSettings,
    defaults={"eval_interval": 5000, "initial_noise": 0.5},
)
PPO = Algorithm(
    acting=("categorical", "gaussian"),
    data="minibatches",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:ppo_loss"},
    settings=PPOSettings,
    defaults=_ppo_defaults,
)
