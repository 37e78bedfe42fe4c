"""Episodes that run away without ending are learned from as if they had been shut down."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from exarl_lite.data.runaways import find_runaways
from tests.support import Rig

CALM = [0, 1] * 6
LOST = [0, 1, 0, 1, 20, *[600] * 7]


class Scripted(gymnasium.Env):
    """Its episodes have the given costs, and its reading is the latest cost."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def __init__(self, episodes, terminates=False):
        self._episodes, self._terminates = iter(episodes), terminates

    def reset(self, *, seed=None, options=None):
        self._costs = list(next(self._episodes, CALM))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        cost, is_over = self._costs.pop(0), not self._costs
        return np.float32([cost]), -float(cost), is_over and self._terminates, is_over, {}


def learned(episodes, steps=72, **more):
    given = {"agent": "ModelBased", "model_dense": [4], "head_dense": [4], "min_replay_size": 8}
    terminates = more.pop("terminates", False)
    kwargs = {"episodes": episodes, "terminates": terminates}
    rig = Rig(**given, env=Scripted, env_kwargs=kwargs, eval_episodes=0, **more)
    batches = rig.record_updates()
    while rig.learner.shared.env_steps < steps:
        batches.clear()
        rig.feed(1)
        rig.learner.learn()
    return rig, batches


@pytest.mark.parametrize(
    "more", [{}, {"model_type": "MLP"}, {"model_type": "GRU"}, {"buffer_capacity": 64}], ids=str
)
@pytest.mark.parametrize("episodes", [[CALM, CALM, LOST], [LOST, CALM, CALM, LOST]])
def test_a_runaway_sets_no_scale_and_is_sampled_as_an_end(episodes, more):
    rig, batches = learned(episodes, **more)
    normalizer = rig.learner.shared.normalizer
    assert 1 / normalizer._values["observation/scale"] == pytest.approx(0.5, abs=0.02)
    assert normalizer._values["change/size"] == pytest.approx(2, abs=0.2)
    rewards, discounts, valid, terminated = (
        np.concatenate([get(x).ravel() for x in batches])
        for get in (
            lambda x: x.reward,
            lambda x: x.discount,
            lambda x: x.valid,
            lambda x: x.extras["field terminated"],
        )
    )
    valid = valid if valid.size else np.ones(len(rewards), bool)
    assert set(rewards[valid].tolist()) == {0, -1, -500}
    assert (terminated[valid] == (rewards[valid] == -500)).all()
    assert not discounts[rewards == -500].any()
    assert np.count_nonzero(rig.buffer.store.columns["reward"] == -600) >= 7  # nothing is lost


@pytest.mark.parametrize(
    ("episode", "terminates"),
    [
        ([0, 1, 20, *[600] * 7, 1, 0], False),  # it recovers
        ([0, 1, 20, 600, 600, 600, 500, 400, 300, 200, 150, 120], False),  # it is recovering
        ([600] * 12, False),  # it starts there
        ([0, 1] * 5 + [0, 600], False),  # a rare cost
        ([0, 1, 0, 1, *[50] * 8], False),  # a set point that is out of reach
        (LOST, True),
    ],
)
def test_other_costly_episodes_are_left_as_they_are(episode, terminates):
    rig, _ = learned([CALM, CALM, episode], terminates=terminates)
    assert not len(find_runaways(rig.buffer.store).slots)
