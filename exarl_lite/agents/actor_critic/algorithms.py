"""A3C and PPO: one network, with heads for the policy and for the value."""

from __future__ import annotations

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.config.settings import Section, key
from exarl_lite.config.values import NonNegative, Positive
from exarl_lite.models.request import Head, Network


class ActorCriticSettings(Section):
    entropy_coefficient: NonNegative = key(0.01, "Weight of the entropy bonus.")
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


A3C = Algorithm(
    acting=("categorical", "gaussian"),
    data="rollouts",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:a3c_loss"},
    settings=ActorCriticSettings,
    defaults={"eval_interval": 5000},
)
PPO = Algorithm(
    acting=("categorical", "gaussian"),
    data="minibatches",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:ppo_loss"},
    settings=PPOSettings,
)
