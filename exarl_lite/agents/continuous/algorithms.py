"""SAC, TD3 and DDPG: an actor, and critics that value its actions."""

from __future__ import annotations

import dataclasses
from typing import Any

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.config.presets import ANY_MODEL, WHOLE_EPISODE_MODELS, WITH_MEMORY, Preset
from exarl_lite.config.settings import Section, fixed_key, key
from exarl_lite.config.values import AUTO, Count, CountOrZero, NonNegative, Number, Positive, Widths
from exarl_lite.models.request import Head, Network

_TEMPERATURE_PERIOD, _TEMPERATURE_RATE = 4, 0.01
_FEWEST_BINS = 11
USUAL_REWARD = "usual_reward"  # a head of critics with bins, which count from it

_PRESETS = {
    "continuous": Preset(
        ANY_MODEL,
        envs_per_actor=1,
        buffer="ReplayBuffer",
        buffer_capacity=1_000_000,
        min_replay_size=500,
        updates_per_step=1,
        batch_size=128,
        return_steps=3,
        target_update_interval=1,
        tau=0.02,
        reward_size=0.1,
        weight_averaging=200,
    ),
    "continuous_memory": Preset(
        WITH_MEMORY,
        dense=(64,),
        head_dense=(64, 64),
        use_prev_action=True,
        gamma=0.98,
        value_bins=51,
        batch_size=10,
        update_block=16,
        return_steps=1,  # later steps come from an older policy, and memory covers any delay
        tau=0.04,
    ),
    "continuous_attention": Preset(("Attention",), trajectory_length=32),
    "continuous_episodes": Preset(
        WHOLE_EPISODE_MODELS,
        trajectory_length=AUTO,
        memory_length=AUTO,
        attention_heads=2,
        updates_per_step=0.25,
        batch_size=16,
        tau=0.15,
        value_bins=1,  # there are too few updates to fill bins
        muon=True,
        weight_decay=0.3,
    ),
}
_DDPG_PRESETS = _PRESETS | {"ddpg": Preset(ANY_MODEL, critics=1, policy_delay=1, target_noise=0)}


class CriticSettings(Section):
    critics: Count = fixed_key(2, "How many critics there are. Targets take the lowest value.")
    critic_dense: Widths | None = fixed_key(
        None, "Widths of each critic's own layers. Unset: head_dense, or without memory dense too."
    )
    value_bins: Count = fixed_key(
        1, "Critics learn a value as shares of this many bins, on a log scale. 1: as a number."
    )
    critic_learning_rate: Positive | None = key(None, "The critics' own. Unset: learning_rate.")
    policy_delay: Count = key(2, "The actor learns once in this many updates.")
    critic_warm_up: CountOrZero = key(
        1000,
        "With a warm_start, teacher or demonstrations: updates in which the new critics learn, "
        "and the actor does not follow them.",
    )


class SACSettings(CriticSettings):
    temperature: Positive = fixed_key(0.01, "The first weight of entropy beside scaled rewards.")
    learn_temperature: bool = fixed_key(True, "Move the temperature to hold target_entropy.")
    target_entropy: Number | None = key(
        None, "With the bounds at -1 and 1. Unset: -0.5 a dimension, or initial_noise's if less."
    )


class TD3Settings(CriticSettings):
    target_noise: NonNegative = key(0.2, "Noise on a target's action, in half ranges.")
    target_noise_clip: NonNegative = key(0.5, "The most of that noise.")


def _wait(s: Any) -> int:
    """An actor that is good already would be spoilt by following new critics."""
    return s.critic_warm_up if s.starts_trained else 0


def bins_of(s: Any) -> int:
    """Bins need to know the rewards' size."""
    return s.value_bins if s.normalize_rewards else 1


def _check(s: Any) -> None:
    if 1 < s.value_bins < _FEWEST_BINS:
        raise ValueError(f"value_bins is {s.value_bins}. Use 1, or {_FEWEST_BINS} or more.")


def _critic(s: Any) -> Network:
    """The action joins after the core. All later layers are each critic's own."""
    later = ("head_dense",) if s.has_memory else ("dense", "head_dense")
    widths = sum((getattr(s, name) for name in later), ())
    hidden, bins = widths if s.critic_dense is None else s.critic_dense, bins_of(s)
    head = Head(bins, hidden=hidden, gain=1.0 if bins == 1 else 0.1)
    heads = {f"q{index + 1}": head for index in range(s.critics)}
    return Network(
        heads=heads | ({} if bins == 1 else {USUAL_REWARD: Head(1, constant=True)}),
        target=True,
        takes_action=True,
        learning_rate=s.critic_learning_rate,
        model=dict.fromkeys(later, ()),
    )


def _sac_networks(s: Any, actions: ActionSpace) -> dict[str, Network]:
    heads = dict.fromkeys(("mean", "log_std"), Head(actions.width, gain=0.01))
    return {
        "actor": Network(
            heads=heads,
            period=s.policy_delay,
            delay=_wait(s),
            fades_in=True,
            looks_ahead=bins_of(s) == 1,  # for the entropy within a return, which bins leave out
        ),
        "critic": _critic(s),
        "temperature": Network(
            heads={"log_factor": Head(1, constant=True)},
            period=_TEMPERATURE_PERIOD,
            delay=_wait(s),
            fades_in=True,
            learning_rate=_TEMPERATURE_RATE,
        ),
    }


def _td3_networks(s: Any, actions: ActionSpace) -> dict[str, Network]:
    heads = {"mean": Head(actions.width, gain=0.01)}
    actor = Network(heads=heads, target=True, period=s.policy_delay, delay=_wait(s), fades_in=True)
    return {"actor": actor, "critic": _critic(s)}


_LOSSES = "exarl_lite.agents.continuous.losses"
SAC = Algorithm(
    acting="tanh_gaussian",
    data="replay",
    networks=_sac_networks,
    losses={x: f"{_LOSSES}:sac_{x}_loss" for x in ("critic", "actor", "temperature")},
    settings=SACSettings,
    check=_check,
    presets=_PRESETS,
)
TD3 = Algorithm(
    acting="deterministic",
    data="replay",
    networks=_td3_networks,
    losses={x: f"{_LOSSES}:td3_{x}_loss" for x in ("critic", "actor")},
    settings=TD3Settings,
    check=_check,
    presets=_PRESETS,
)
DDPG = dataclasses.replace(TD3, presets=_DDPG_PRESETS)
