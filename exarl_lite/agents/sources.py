"""The table of what an algorithm can learn from."""

from __future__ import annotations

from typing import NamedTuple

from exarl_lite.agents import rules, settings
from exarl_lite.config.consistency import Rules
from exarl_lite.config.sections import Section


class DataKind(NamedTuple):
    sections: tuple[type[Section], ...]
    rules: Rules
    on_policy: bool = False  # it needs each action's probability, and a value at time limits
    learns_model: bool = False  # see `Schedule`


SOURCES = {
    "replay": DataKind((settings.ReplaySettings,), rules.ReplayRules()),
    "model_replay": DataKind(
        (settings.ReplaySettings,), rules.ModelReplayRules(), learns_model=True
    ),
    "rollouts": DataKind((settings.RolloutSettings,), rules.WholeRolloutRules(), on_policy=True),
    "minibatches": DataKind(
        (settings.RolloutSettings, settings.MinibatchSettings),
        rules.MinibatchRules(),
        on_policy=True,
    ),
    "none": DataKind((), rules.NoLearningRules()),
}
