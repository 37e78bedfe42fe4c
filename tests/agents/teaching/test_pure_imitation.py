"""The copy of the policy that only imitates."""

import numpy as np
import pytest

from tests import toy_envs
from tests.support import BRIEF, Rig

# The teacher is always wrong, so rewards pull the policy away from it.
WRONG = BRIEF | {"agent": "DQN", "env": toy_envs.Sign, "teacher": lambda x: int(x[0] < 0)}
WRONG |= {"teacher_steps": 32, "imitation_steps": 512, "total_steps": 2000}
WRONG |= {"updates_per_step": 1, "update_block": 64, "learning_rate": 0.01}


@pytest.mark.slow
def test_rewards_move_the_policy_but_not_the_imitation_which_a_checkpoint_keeps():
    rig = Rig(**WRONG)
    learner, versions = rig.learner, set()
    assert learner.imitation() is None
    while learner.shared.env_steps < 768:
        learner.add(0, rig.collect())
        learner.learn()
        versions.add(learner.policy().version)
        assert learner.imitation().version not in versions

    def mean_return(snapshot):
        rig.learner.snapshot = lambda: snapshot
        return np.mean([x.episode_return for x in rig.evaluate(range(50))])

    assert mean_return(learner.imitation()) < 0.1 and mean_return(learner.policy()) > 0.9
    restored = Rig(**WRONG).learner
    restored.set_state(learner.get_state())
    np.testing.assert_equal(tuple(restored.imitation()), tuple(learner.imitation()))
