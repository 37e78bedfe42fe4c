"""Bounds of actions that stand for "no limit", and large ones that are limits."""

import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import UsageError
from exarl_lite.agents.planning import plan_models
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.opening import open_env
from exarl_lite.envs.spaces import about_bounds, action_spec
from tests.support import settings_of
from tests.toy_envs import AnySpaces

HUGE = spaces.Box(-1e12, 1e12, (1,))


def at_the_ends(actions):
    return np.ravel(actions.to_env(np.float32([[-1], [1]]))).tolist()


def opened(**given):
    settings = settings_of(env=AnySpaces, env_kwargs={"actions": HUGE}, **given)
    return settings, open_env(settings, "the env", None)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (-1e12, 1e12, np.float32, [-1, 1]),
        (-1e9, 1e9, np.float64, [-1, 1]),
        (-999999999, 999999999, np.float32, [-1, 1]),
        (-3e20, 3e20, np.float32, [-1, 1]),
        (5, 1e10, np.float32, [5, 7]),
        (-(2**31), 2**31 - 1, np.int32, [-1, 1]),
        (0, np.inf, np.int64, [0, 2]),
    ],
)
def test_a_bound_that_means_no_limit_counts_as_infinite(low, high, dtype, expected):
    spec = action_spec(spaces.Box(low, high, (1,), dtype))
    assert at_the_ends(Actions(spec)) == expected
    assert np.isinf(high) or '"no limit"' in next(about_bounds(spec))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1e6), (-5e6, 5e6), (0, 2.5e9), (1e9, 2e9), (1e19, 1e20), (-1e14, -1e13)]
)
def test_a_large_limit_is_kept(low, high):
    spec = action_spec(spaces.Box(low, high, (1,), np.float64))
    assert at_the_ends(Actions(spec)) == pytest.approx([low, high])
    assert not list(about_bounds(spec))


def test_a_bound_that_could_be_either_is_kept_with_a_notice():
    spec = action_spec(spaces.Box(-1e6, 1e6, (1,)))
    assert at_the_ends(Actions(spec)) == [-1e6, 1e6]
    assert "explores all of that" in next(about_bounds(spec))


@pytest.mark.parametrize(
    "given", [{"agent": "SAC"}, {"agent": "DQN", "convert_action_type": "Discrete"}]
)
def test_what_needs_bounds_is_refused_and_says_which_was_taken_for_none(given):
    settings, env = opened(**given)
    with pytest.raises(UsageError, match=r'-1e\+12.* "no limit".*RescaleAction'):
        plan_models(settings, env.describe())


def test_a_stored_policy_keeps_the_bounds_that_it_was_trained_with():
    _, env = opened(agent="SAC")
    stored = env.describe()._replace(actions=env.actions.spec.as_stated())
    assert stored.has_spaces_of(env.describe())
    env.match_model(stored)
    assert at_the_ends(env.actions) == pytest.approx([-1e12, 1e12])
