"""A3C and PPO: one network, with heads for the policy and for the value."""

from __future__ import annotations

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.settings import SmoothingSettings
from exarl_lite.config.presets import (
    ANY_MODEL,
    SLOTS_PRESET,
    WHOLE_EPISODE_MODELS,
    WITH_MEMORY,
    Preset,
)
from exarl_lite.config.values import AUTO, NonNegative, Positive
from exarl_lite.models.request import Head, Network

ROLLOUT_PRESETS = {
    "rollouts": Preset(
        ANY_MODEL,
        envs_per_actor=8,
        activation="tanh",
        layer_norm=False,
        max_grad_norm=0.5,
        reward_size=0.1,
        weight_averaging=0,
    ),
    "rollouts_memory": Preset(WITH_MEMORY, dense=(64,)),
    "previous_action": SLOTS_PRESET,
}
MINIBATCH_PRESETS = ROLLOUT_PRESETS | {
    "minibatches": Preset(ANY_MODEL, rollout_length=64, batch_size=128)
}
_SMOOTHING = 0  # even 0.02 makes PPO with memory learn a swing-up more slowly
_A3C_PRESET = Preset(ANY_MODEL, eval_interval=5000, initial_noise=0.5, action_smoothing=_SMOOTHING)
_PPO_PRESETS = {
    "ppo": Preset(
        ANY_MODEL,
        rollout_length=256,  # envs start together, so a short round sees one phase of an episode
        batch_size=256,
        gae_lambda=0.9,
        initial_noise=0.3,
        max_grad_norm=0.5,
        weight_averaging=100,
        action_smoothing=_SMOOTHING,
    ),
    "ppo_memory": Preset(
        WITH_MEMORY, dense=(64,), head_dense=(64, 64), use_prev_action=True, trajectory_length=32
    ),
    "ppo_episodes": Preset(WHOLE_EPISODE_MODELS, trajectory_length=AUTO, memory_length=AUTO),
}


class ActorCriticSettings(SmoothingSettings):
    """A3C and PPO"""

    entropy_coefficient: NonNegative | None = None
    """The weight of the entropy bonus. If unset, it is 0.01, or 0 for Box actions."""
    value_coefficient: NonNegative = 0.5
    """The weight of the value loss."""


class PPOSettings(ActorCriticSettings):
    """PPO"""

    clip_range: Positive = 0.2
    """The probability ratio is clipped to within this distance of 1."""


def _networks(settings: ActorCriticSettings, actions: ActionSpace) -> dict[str, Network]:
    near_zero = Head(actions.width, gain=0.01)  # so all actions start about equally likely
    if actions.continuous:
        heads = {"mean": near_zero, "log_std": Head(actions.width, constant=True)}
    else:
        heads = {"logits": near_zero}
    return {"policy": Network(heads=heads | {"value": Head(1)})}


A3C = Algorithm(
    acting=("categorical", "gaussian"),
    data="rollouts",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:a3c_loss"},
    settings=ActorCriticSettings,
    presets=ROLLOUT_PRESETS | {"a3c": _A3C_PRESET},
)
PPO = Algorithm(
    acting=("categorical", "gaussian"),
    data="minibatches",
    networks=_networks,
    losses={"policy": "exarl_lite.agents.actor_critic.losses:ppo_loss"},
    settings=PPOSettings,
    presets=_PPO_PRESETS,
)
