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
    is_end = (rewards > -560) & (rewards <= -500)
    assert set(rewards[valid & ~is_end].tolist()) == {0, -1} and is_end[valid].any()
    assert (terminated == is_end)[valid].all() and not discounts[is_end].any()
    assert np.count_nonzero(rig.buffer.store.columns["reward"] == -600) >= 7  # nothing is lost


@pytest.mark.parametrize(
    ("episode", "terminates"),
    [
        ([0, 1, 20, *[600] * 7, 1, 0], False),  # it recovers
        ([0, 1, 20, 600, 600, 600, 500, 400, 300, 200, 150, 120], False),  # it is recovering
        ([0, 1] * 3 + [400, 400, 400, 350, 300, 250], False),  # slowly, after a dead time
        ([600] * 12, False),  # it starts there
        ([0, 1] * 5 + [0, 600], False),  # a rare cost
        ([0, 1, 0, 1, *[50] * 8], False),  # a set point that is out of reach
        (LOST, True),
    ],
)
def test_other_costly_episodes_are_left_as_they_are(episode, terminates):
    rig, _ = learned([CALM, CALM, episode], terminates=terminates)
    assert not len(find_runaways(rig.buffer.store, 0.98).slots)


def test_its_end_is_worse_than_running_well_even_if_every_step_has_a_cost():
    rig, _ = learned([np.add(x, 100) for x in (CALM, CALM, LOST, CALM, CALM, CALM, CALM)])
    assert find_runaways(rig.buffer.store, 0.98).end_rewards < -101 * 50 - 400


def test_one_wild_reward_does_not_set_the_scale_beside_a_runaway():
    calm = [CALM] * 4
    scales = [
        learned([*calm, LOST, LOST, LOST, [0, 1, x, *CALM[3:]]], 100)[0].learner.shared.normalizer
        for x in (0, 1e9)
    ]
    assert scales[1].get("reward/scale") > scales[0].get("reward/scale") / 20


@pytest.mark.parametrize(("lost", "back", "ends"), [(2, 1, 3), (1, 2, 0)])
def test_most_of_the_episodes_that_go_far_out_decide_for_all(lost, back, ends):
    rig, _ = learned([CALM, *[LOST] * lost, *[[0, 1, 20, *[600] * 7, 1, 0]] * back])
    assert len(find_runaways(rig.buffer.store, 0.98).ends) == ends
