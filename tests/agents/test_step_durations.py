"""Agents that learn from fresh rollouts discount a step by gamma to the power of its duration."""

import numpy as np
import pytest

from tests.support import SMALL
from tests.toy_envs import Toy


class Jobs(Toy):
    """Job 0 lasts one unit of time and then pays 1. Job 1 lasts 30 units and then pays 2."""

    length = 2

    def begin(self):
        self.job = None

    def observe(self):
        return np.float32([0 if self.job is None else 2 * self.job - 1])

    def reward(self, action):
        if self.job is None:
            self.job = action
            return 0.0
        return 1.0 + self.job

    def info(self):
        return {"step_duration": 30 if self.t == 1 and self.job else 1}


@pytest.mark.parametrize(
    "given",
    [
        {"agent": "PPO"},
        pytest.param({"agent": "A3C", "total_steps": 10_000}, marks=pytest.mark.slow),
        pytest.param(
            {"agent": "PPO", "model_type": "LRU", "trajectory_length": "auto"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["PPO", "A3C", "PPO on whole episodes"],
)
def test_a_quick_job_is_preferred_to_a_slow_one_that_pays_more(train, given):
    """The quick job is worth 0.9 * 1. The slow one is worth 0.9^30 * 2 = 0.08, and not 0.9 * 2."""
    short = {"envs_per_actor": 8, "rollout_length": 8, "total_steps": 640, "eval_episodes": 1}
    result = train(**SMALL | short | given, env=Jobs, gamma=0.9, learning_rate=0.01, xla=False)
    assert result.eval_return == 1
