"""A run's progress. A checkpoint stores it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Counters:
    env_steps: int = 0  # that were learned from
    episodes: int = 0
    updates: int = 0
    seconds: float = 0.0
    return_sum: float = 0.0  # over the episodes
    return_square_sum: float = 0.0
    evaluated_at: int = 0  # env_steps at the last evaluation
    shown_at: int = 0  # env_steps at the last episode that only showed the progress
    evaluated_version: int = 0  # the version of the weights in that evaluation
    reached_target: bool = False
    simulator_steps: int = 0  # all reported steps, evaluation included
    eval_steps: int = 0  # those that count towards `eval_share`
    learned_eval_steps: int = 0  # env steps of other evaluation episodes, which were learned from
    restarts: int = 0
    recent_lengths: list[int] = field(default_factory=list)  # of training episodes
    eval_length: int = 0  # the longest episode of the last complete evaluation
    choosing_episodes: int = 0  # under a budget: how many every candidate plays
    crashed_episodes: int = 0
    horizon: int = 0  # where evaluation episodes are cut off if none ever ends, or 0
    scores: dict[str, Any] = field(default_factory=dict)  # the final ones, as in the summary
    budget_is_spent: bool = False  # only the closing evaluations' reserve is left
    unfinished_scores: dict[str, Any] = field(default_factory=dict)  # see `Closing`
    imitation_compared: bool = False  # the imitation has been scored since the last update
    start: int = 0  # which start of the run `journal` refers to
    # By actor: the number of rollouts that the learners have, and of episodes that are logged.
    journal: dict[int, tuple[int, int]] = field(default_factory=dict)
