"""Readings whose changes are too small for float32 at their size."""

import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import Policy
from exarl_lite.envs.opening import open_env
from exarl_lite.tools.check.probing import RandomPlay, play_at_random
from exarl_lite.tools.check.scales import about_scales
from tests.support import BRIEF, Rig, settings_of
from tests.toy_envs import Toy

PLAIN = {"middle": 0, "declared": "float32"}


class Cavity(Toy):
    """It shows `middle + step * level`, for a whole level from -20 to 20."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, middle=1.3e9, step=1, declared="float64", given=None, pay=0.0):
        self.observation_space = spaces.Box(-(2**62), 2**62, (1,), declared)
        self.middle, self.unit, self.given, self.pay = middle, step, given or declared, pay

    def shown(self, level):
        return np.array([self.middle + self.unit * level], self.given)

    def observe(self):
        self.level = self.np_random.integers(-20, 21)
        return self.shown(self.level)

    def reward(self, action):
        return self.pay - abs(float(action[0]) - self.level / 20)


def actions_of(folder, rig):
    folder.mkdir()
    policy, env = Policy.load(rig.save(folder)), Cavity(**rig.settings.env_kwargs)
    actions = np.ravel([policy.act(env.shown(level)) for level in range(-20, 21, 4)])
    assert np.ptp(actions) > 0.01
    return actions


@pytest.mark.parametrize("agent", ["PPO", pytest.param("SAC", marks=pytest.mark.slow)])
def test_an_offset_changes_nothing_that_is_learned(tmp_path, agent):
    def trained(name, kwargs):
        rig = Rig(**BRIEF, agent=agent, env=Cavity, env_kwargs=kwargs, learning_rate=0.01)
        rig.learner.shared.normalizer.update_inputs(
            [rig.collect()]
        )  # until then, it sees the offset
        for _ in range(3):
            rig.feed(1)
            rig.learner.learn()
        assert rig.learner.trainer.updates
        return actions_of(tmp_path / name, rig)

    assert trained("far", {}) == pytest.approx(trained("plain", PLAIN), abs=1e-4)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"middle": 1, "step": 1e-10},
        {"middle": 1_700_000_000_000, "declared": "int64"},
        {"declared": "float32", "given": "float64"},
    ],
)
def test_a_policy_tells_fine_readings_apart_as_it_does_plain_ones(tmp_path, kwargs):
    plain, fine = (
        actions_of(tmp_path / name, Rig(**BRIEF, agent="PPO", env=Cavity, env_kwargs=x).scramble())
        for name, x in (("plain", PLAIN), ("fine", kwargs))
    )
    assert fine == pytest.approx(plain, abs=1e-4)


def test_an_env_takes_the_precision_of_the_model_that_it_serves():
    settings = settings_of(env=Cavity, env_kwargs={"declared": "float32", "given": "float64"})
    first, other = (open_env(settings, "the env", None) for _ in range(2))
    other.env.middle = 0
    assert [env.reset(0).observation[0].dtype for env in (first, other)] == ["float64", "float32"]
    other.match_model(first.describe())
    assert other.step(np.float32([0])).observation[0].dtype == "float64"


@pytest.mark.parametrize(
    ("kwargs", "normalises", "name", "text"),
    [
        ({}, True, "wild_scale", "normalize_observations evens that out"),
        ({}, False, "lost_precision", "steps of 1.3e+02"),
        ({"declared": "float32"}, True, "lost_precision", "give it as float64"),
        (
            {"middle": 1, "step": 1e-10, "declared": "float32", "given": "float64"},
            True,
            "lost_precision",
            "varies by 4e-09",
        ),
        ({"middle": 0, "pay": 1e9}, True, "lost_precision", "The rewards are all near 1e+09"),
    ],
)
def test_check_says_that_normalisation_helps_only_where_it_does(kwargs, normalises, name, text):
    settings = settings_of(env=Cavity, env_kwargs=kwargs, normalize_observations=normalises)
    env, play = open_env(settings, "the env", None), RandomPlay()
    env.meter.limit = 400
    play_at_random(env, play, 0, 10, 1)
    ((found, message),) = about_scales(play, env, settings)
    assert found == name and text in message
