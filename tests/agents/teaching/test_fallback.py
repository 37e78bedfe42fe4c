"""A run with a teacher saves the pure imitation if learning from rewards has made things worse."""

import itertools

import pytest

from tests.support import summary_of
from tests.toy_envs import Sign


class Misleading(Sign):
    """The first instance, which trains, pays for the wrong sign. Those that evaluate do not."""

    def __init__(self, number):
        super().__init__()
        self.misleads = number == 0

    def reward(self, action):
        return float((action == self.sign) != self.misleads)


@pytest.mark.parametrize(
    "early", [{}, {"min_replay_size": 16, "teacher_steps": 256, "seed": 2}], ids=["late", "early"]
)
def test_the_saved_policy_is_as_good_as_its_teacher_though_rewards_mislead(train, early):
    """Rewards begin to count either after the teacher has driven, or while it drives."""
    numbers = itertools.count()
    given = {"agent": "DQN", "dense": [16], "envs_per_actor": 1, "eval_episodes": 20, "xla": False}
    given |= {"total_steps": 450, "teacher_steps": 128, "imitation_steps": 64}
    given |= {"min_replay_size": 200, "updates_per_step": 1, "learning_rate": 0.01} | early
    result = train(**given, env=lambda: Misleading(next(numbers)), teacher=lambda x: int(x[0] > 0))
    assert result.eval_return == result.baseline_return == 1
    assert summary_of(result.run_dir)["policy_imitates"]
