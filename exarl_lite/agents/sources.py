"""The table of what an algorithm can learn from."""

from __future__ import annotations

from typing import NamedTuple

from exarl_lite.agents import rules, settings
from exarl_lite.config.consistency import Rules
from exarl_lite.config.sections import Section

_LEARNERS = "exarl_lite.agents.learners"


class Source(NamedTuple):
    learner: str | None  # by name, because importing it imports Keras
    sections: tuple[type[Section], ...]
    rules: Rules
    on_policy: bool = False  # it needs each action's probability, and a value at time limits


SOURCES = {
    "replay": Source(
        f"{_LEARNERS}.replay:ReplayLearner",
        (settings.ReplaySettings,),
        rules.ReplayRules(),
    ),
    "rollouts": Source(
        f"{_LEARNERS}.rollouts:RolloutLearner",
        (settings.RolloutSettings,),
        rules.WholeRolloutRules(),
        on_policy=True,
    ),
    "minibatches": Source(
        f"{_LEARNERS}.episodes:minibatch_learner",
        (settings.RolloutSettings, settings.MinibatchSettings),
        rules.MinibatchRules(),
        on_policy=True,
    ),
    "none": Source(None, (), rules.NoLearningRules()),
}
