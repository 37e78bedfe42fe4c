"""The one table of what an algorithm can learn from, with the defaults that suit each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from exarl_lite.agents import rules, settings
from exarl_lite.config.consistency import Rules
from exarl_lite.config.settings import Section
from exarl_lite.config.values import AUTO

WHOLE_EPISODE_MODELS = ("LRU", "Memory")
_LEARNERS = "exarl_lite.agents.learners"


class Source(NamedTuple):
    learner: str | None  # by name, because importing it imports Keras
    sections: tuple[type[Section], ...]
    rules: Rules
    defaults: Callable[[str], Mapping[str, Any]] = lambda _: {}  # by model_type
    on_policy: bool = False  # it needs each action's probability, and a value at time limits


def _replay_defaults(model_type: str) -> dict[str, Any]:
    if model_type == "MLP":
        return {}
    # An update here covers batch_size sequences, so there are fewer and larger ones.
    defaults = {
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
    if model_type == "Attention":
        defaults |= {"trajectory_length": 32, "learning_rate": 1e-3}
    if model_type in WHOLE_EPISODE_MODELS:
        defaults |= {"trajectory_length": AUTO, "memory_length": AUTO, "attention_heads": 2}
        defaults |= {"dense": (), "batch_size": 24, "muon": True, "weight_decay": 0.5}
    return defaults


def _rollout_defaults(model_type: str) -> dict[str, Any]:
    return {
        "envs_per_actor": 8,
        "activation": "tanh",
        "layer_norm": False,
        "max_grad_norm": 0.5,
        "reward_size": 0.1,
        "weight_averaging": 0,
        **({} if model_type == "MLP" else {"dense": (64,)}),
    }


def _minibatch_defaults(model_type: str) -> dict[str, Any]:
    return _rollout_defaults(model_type) | {"rollout_length": 64, "batch_size": 128}


SOURCES = {
    "replay": Source(
        f"{_LEARNERS}.replay:ReplayLearner",
        (settings.ReplaySettings,),
        rules.ReplayRules(),
        _replay_defaults,
    ),
    "rollouts": Source(
        f"{_LEARNERS}.rollouts:RolloutLearner",
        (settings.RolloutSettings,),
        rules.WholeRolloutRules(),
        _rollout_defaults,
        on_policy=True,
    ),
    "minibatches": Source(
        f"{_LEARNERS}.episodes:minibatch_learner",
        (settings.RolloutSettings, settings.MinibatchSettings),
        rules.MinibatchRules(),
        _minibatch_defaults,
        on_policy=True,
    ),
    "none": Source(None, (), rules.NoLearningRules()),
}
