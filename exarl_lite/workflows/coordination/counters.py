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
    evaluated_at: int = 0  # env steps when the last evaluation came in
    evaluated_version: int = 0  # and of which weights it was
    reached_target: bool = False
    simulator_steps: int = 0  # all that envs have taken, as far as they have been reported
    eval_steps: int = 0  # of those
    restarts: int = 0  # of envs
    recent_lengths: list[int] = field(default_factory=list)  # of episodes of training
    eval_length: int = 0  # of the longest episode in the last evaluation that finished any
    choosing_episodes: int = 0  # under a budget: how many every candidate plays
    crashed_episodes: int = 0  # of `episodes`
    horizon: int = 0  # the length of an evaluation episode, if none has ever ended by itself
    scores: dict[str, Any] = field(default_factory=dict)  # the final ones, as in the summary
    budget_is_spent: bool = False  # but for what the closing evaluations may take
    unfinished_scores: dict[str, Any] = field(default_factory=dict)  # see `StoredScores`
    imitation_compared: bool = False  # with the weights of `evaluated_version`, or the best
    start: int = 0  # the number of the start that `journal` is of
    # By actor: how many of its rollouts the learners have, and of its episodes are logged.
    journal: dict[int, tuple[int, int]] = field(default_factory=dict)
