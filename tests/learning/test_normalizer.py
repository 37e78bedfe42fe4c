import numpy as np
import pytest

from exarl_lite.learning.statistics.moments import Moments
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.models import layout
from tests import toy_envs
from tests.support import SMALL, Rig


@pytest.fixture(scope="module")
def rig():
    return Rig(env=toy_envs.Sign, env_kwargs={"scales": [1e-6, 1e6, 1e4 / 3]}, **SMALL)


def values(rig, normalizer):
    return layout.views(rig.blueprint.spec.statistics_layout(), normalizer.flat)


def reward_scale(rig, *rollouts):
    normalizer = Normalizer(rig.blueprint.spec, observations=False, reward_size=0.5)
    rollout = rig.collect()
    for reward in rollouts:
        normalizer.update_rewards([rollout._replace(reward=np.float32(reward))])
    return values(rig, normalizer)["reward/scale"]


def test_moments_in_pieces_equal_those_of_the_whole():
    data = np.random.default_rng(0).normal(1e6, 0.5, (1000, 2))
    moments = Moments((2,))
    for piece in np.split(data, [1, 1, 300]):
        moments.update([piece])
    np.testing.assert_allclose(moments.mean, data.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, data.var(axis=0), rtol=1e-8)


def test_entries_of_any_size_come_to_unit_scale_and_a_constant_one_to_zero(rig):
    normalizer = Normalizer(rig.blueprint.spec, observations=True, reward_size=None)
    rollouts = [rig.collect() for _ in range(5)]
    for rollout in rollouts:
        normalizer.update_inputs([rollout])
    statistics = values(rig, normalizer)
    seen = np.concatenate(
        [rollout.steps.observation[0][:, :-1].reshape(-1, 3) for rollout in rollouts]
    )
    scaled = (seen - statistics["observation/mean"]) * statistics["observation/scale"]
    np.testing.assert_allclose(scaled.std(axis=0), [1, 1, 0], atol=1e-4)
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-4)


def test_the_reward_scale_survives_constant_rewards(rig):
    assert reward_scale(rig, *[[[-4.0] * 50]] * 20) == 0.125


def test_the_reward_scale_survives_a_long_run_of_zeros(rig):
    zeros = [[[0.0] * 1000]] * 100
    assert reward_scale(rig, *zeros) == 1
    assert reward_scale(rig, *zeros, [[0, 1e4]], *zeros) == pytest.approx(0.5e-4)


def test_the_reward_scale_settles(rig):
    rollouts = np.random.default_rng(0).exponential(size=(400, 1, 100))
    assert reward_scale(rig, *rollouts) == pytest.approx(
        reward_scale(rig, *rollouts[:-10]), rel=0.005
    )
