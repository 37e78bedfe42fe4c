"""DQN and R2D2: one algorithm with different presets."""

from __future__ import annotations

import dataclasses

from exarl_lite.agents.algorithm import ActionSpace, Algorithm
from exarl_lite.agents.settings import LADDER_EPSILON
from exarl_lite.config.cores import CORES
from exarl_lite.config.presets import (
    ANY_MODEL,
    SLOTS_PRESET,
    WHOLE_EPISODE_MODELS,
    WITH_MEMORY,
    Preset,
)
from exarl_lite.config.sections import ModelSettings, Section, fixed
from exarl_lite.config.values import AUTO, FractionBelowOne, Positive
from exarl_lite.models.request import Head, Network

_DQN_PRESETS = {
    "dqn": Preset(ANY_MODEL),  # the settings' own defaults are DQN's
    "dqn_memory": Preset(
        WITH_MEMORY,
        dense=(64,),
        head_dense=(64,),
        buffer="TrajectoryBuffer",
        learning_rate=2e-3,
        batch_size=16,
        updates_per_step=0.0625,  # fewer, because each update learns from batch_size sequences
        update_block=8,
        target_update_interval=15,
        weight_averaging=100,
    ),
    "dqn_attention": Preset(("Attention",), trajectory_length=32, learning_rate=1e-3),
    "dqn_episodes": Preset(
        WHOLE_EPISODE_MODELS,
        trajectory_length=AUTO,
        memory_length=AUTO,
        attention_heads=2,
        dense=(),
        batch_size=24,
        muon=True,
        weight_decay=0.5,
    ),
    "previous_action": SLOTS_PRESET,
}
_R2D2_PRESETS = _DQN_PRESETS | {
    "r2d2": Preset(
        ANY_MODEL,
        model_type="LSTM",
        envs_per_actor=8,
        use_prev_action=True,
        use_prev_reward=True,
        gamma=0.975,
        updates_per_step=0.1,
        return_steps=2,
        advantage_learning=0.7,
        value_rescaling=True,
        huber_delta=0.3,  # because rescaled errors are smaller
        epsilon_schedule="ladder",
        epsilon=LADDER_EPSILON,
        priority_exponent=0.9,
        importance_exponent=0.6,
    ),
    # Without these two, a recurrent cell forgets what it has learned.
    "r2d2_recurrent": Preset(("LSTM", "GRU"), weight_decay=0.2, weight_averaging=300),
    "r2d2_attention": Preset(("Attention",), updates_per_step=0.0625),
    "r2d2_episodes": Preset(
        WHOLE_EPISODE_MODELS, gamma=AUTO, updates_per_step=0.05, buffer_capacity=500_000
    ),
}


class QSettings(Section):
    """DQN and R2D2"""

    double_q: bool = True
    """Use double Q-learning, in which the online network picks the action to bootstrap from."""
    dueling: bool = fixed(True)
    """Use separate heads for the state's value and the actions' advantages."""
    huber_delta: Positive = 1.0
    """The loss is quadratic up to this TD error, and linear beyond it."""
    value_rescaling: bool = fixed(False)
    """Learn a signed square root of Q, as in the R2D2 paper."""
    advantage_learning: FractionBelowOne = 0.5
    """Widen the gap between the best action's value and the others by 1 / (1 - this value)."""


def _networks(settings: QSettings, actions: ActionSpace) -> dict[str, Network]:
    network = Network(
        heads={"q_values": Head(actions.width, gain=0.1)},
        target=True,
        dueling=settings.dueling,
        value_rescaling=settings.value_rescaling,
        by_discount=True,
    )
    return {"q": network}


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
    presets=_DQN_PRESETS,
)
R2D2 = dataclasses.replace(DQN, presets=_R2D2_PRESETS, check=_needs_memory)
