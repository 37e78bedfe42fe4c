"""SAC, TD3 and DDPG: an actor, and critics that value its actions."""

from __future__ import annotations

import dataclasses
from typing import Any

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.settings import SmoothingSettings
from exarl_lite.config.presets import ANY_MODEL, WHOLE_EPISODE_MODELS, WITH_MEMORY, Preset
from exarl_lite.config.sections import fixed
from exarl_lite.config.values import AUTO, Count, CountOrZero, NonNegative, Number, Positive, Widths
from exarl_lite.models.request import Head, Network

_TEMPERATURE_PERIOD, _TEMPERATURE_RATE = 4, 0.01
_FEWEST_BINS = 11
USUAL_REWARD = "usual_reward"  # the head that holds the reward on which bins are centred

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


class CriticSettings(SmoothingSettings):
    """SAC, TD3, DDPG and ModelBased"""

    critics: Count = fixed(2)
    """The number of critics. Targets use the lowest of their values."""
    critic_dense: Widths | None = fixed(None)
    """The widths of each critic's own layers. If unset, they are `head_dense`, preceded by `dense`
    in a model without memory."""
    value_bins: Count = fixed(1)
    """Critics learn a distribution over this many log-spaced bins. 1 learns a plain number."""
    critic_learning_rate: Positive | None = None
    """The critics' learning rate. If unset, it is `learning_rate`."""
    policy_delay: Count = 2
    """The actor network learns once in this many updates."""
    critic_warm_up: CountOrZero = 1000
    """With `warm_start`, `teacher` or `demonstrations`, the actor network ignores the new critics
    for this many updates."""


class SACSettings(CriticSettings):
    """SAC"""

    temperature: Positive = fixed(0.01)
    """The initial weight of the entropy bonus, relative to the scaled rewards."""
    learn_temperature: bool = fixed(True)
    """Adjust the temperature to keep the entropy near `target_entropy`."""
    target_entropy: Number | None = None
    """The entropy to keep, with actions scaled from -1 to 1. If unset, it is -0.5 per dimension,
    or -1.6 with `limits`, or the entropy of `initial_noise` if that is lower."""


class TD3Settings(CriticSettings):
    """TD3 and DDPG"""

    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on a target's action, as a share of half the range."""
    target_noise_clip: NonNegative = 0.5
    """The noise on a target's action is clipped to this size."""


def _delay(s: Any) -> int:
    """Untrained critics would spoil an actor that is already good, so it waits for them."""
    return s.critic_warm_up if s.starts_trained else 0


def bins_of(s: Any) -> int:
    """Bins are placed by the size of the rewards, which is known only if they are normalised."""
    return s.value_bins if s.normalize_rewards else 1


def check_bins(s: Any) -> None:
    if 1 < s.value_bins < _FEWEST_BINS:
        raise ValueError(f"value_bins is {s.value_bins}. Use 1, or {_FEWEST_BINS} or more.")


def critic_network(s: Any) -> Network:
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
            delay=_delay(s),
            fades_in=True,
            looks_ahead=bins_of(s) == 1,  # only scalar targets include later steps' entropy
        ),
        "critic": critic_network(s),
        "temperature": Network(
            heads={"log_factor": Head(1, constant=True)},
            period=_TEMPERATURE_PERIOD,
            delay=_delay(s),
            fades_in=True,
            learning_rate=_TEMPERATURE_RATE,
        ),
    }


def _td3_networks(s: Any, actions: ActionSpace) -> dict[str, Network]:
    heads = {"mean": Head(actions.width, gain=0.01)}
    actor = Network(heads=heads, target=True, period=s.policy_delay, delay=_delay(s), fades_in=True)
    return {"actor": actor, "critic": critic_network(s)}


_LOSSES = "exarl_lite.agents.continuous.losses"
SAC = Algorithm(
    acting="tanh_gaussian",
    data="replay",
    networks=_sac_networks,
    losses={x: f"{_LOSSES}:sac_{x}_loss" for x in ("critic", "actor", "temperature")},
    settings=SACSettings,
    check=check_bins,
    presets=_PRESETS,
)
TD3 = Algorithm(
    acting="deterministic",
    data="replay",
    networks=_td3_networks,
    losses={x: f"{_LOSSES}:td3_{x}_loss" for x in ("critic", "actor")},
    settings=TD3Settings,
    check=check_bins,
    presets=_PRESETS,
)
DDPG = dataclasses.replace(TD3, presets=_DDPG_PRESETS)
