import json

import numpy as np
import pytest
from gymnasium import spaces as gym_spaces

from exarl_lite import UsageError
from exarl_lite.envs import spaces
from exarl_lite.envs.actions import Actions
from exarl_lite.errors import EnvOutputError
from tests.toy_envs import ACTIONS, SPACES


def actions_of(space, bins=None):
    return Actions(spaces.action_spec(space, bins))


@pytest.mark.parametrize(
    "space",
    [
        gym_spaces.Text(5),
        gym_spaces.Sequence(gym_spaces.Discrete(2)),
        gym_spaces.Graph(gym_spaces.Discrete(2), None),
    ],
)
def test_a_space_without_a_fixed_form_is_named_with_the_way_out(space):
    nested = gym_spaces.Dict(ok=SPACES["vector"], more=gym_spaces.Tuple([space]))
    with pytest.raises(UsageError, match=f"observation.more.0 is a {type(space).__name__}.*Wrap"):
        spaces.observation_parts(nested)


@pytest.mark.parametrize("space", [*SPACES.values(), ACTIONS["box"]])
def test_a_space_survives_json(space):
    text = json.dumps(spaces.describe(space), allow_nan=False)
    assert spaces.rebuild(json.loads(text)) == space


def test_discrete_actions_keep_their_start():
    assert actions_of(ACTIONS["discrete"]).to_env(np.array([[0], [2]])) == [5, 7]
    (action,) = actions_of(ACTIONS["multi_discrete"]).to_env(np.array([[1, 0, 2]]))
    assert action.tolist() == [1, -1, 9]


def test_box_actions_span_their_bounds_and_are_clipped_only_where_bounded():
    low, middle, far = actions_of(ACTIONS["box"]).to_env(np.float32([[-1] * 4, [0] * 4, [9] * 4]))
    assert low.tolist() == [-2, 10, 0, -1]
    assert middle.tolist() == [0, 10.5, 1, 0]
    assert far.tolist() == [2, 11, 10, 9]


def test_a_box_of_integers_gets_the_nearest_integer():
    space = gym_spaces.Box(0, 10, (1,), np.int64)
    (action,) = actions_of(space).to_env(np.float32([[0.18]]))  # 5.9
    assert action.tolist() == [6] and space.contains(action)


def test_bins_include_both_bounds():
    actions = actions_of(gym_spaces.Box(-2, 2, (1,)), bins=5)
    assert np.ravel(actions.to_env(np.arange(5)[:, None])).tolist() == [-2, -1, 0, 1, 2]
    with pytest.raises(UsageError, match="unbounded"):
        actions_of(ACTIONS["box"], bins=5)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (gym_spaces.Discrete(3), [True, False, True], [1, 0, 1]),
        (gym_spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 1, 0])), [0, 1, 1, 1, 0]),
        (gym_spaces.MultiDiscrete([2, 3]), np.float32([0, 1, 1, 1, 0]), [0, 1, 1, 1, 0]),
        (gym_spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (gym_spaces.MultiBinary(2), [[1, 0], [1, 1]], [1, 0, 1, 1]),
    ],
)
def test_masks_are_read_in_their_usual_forms(space, mask, expected):
    assert actions_of(space).read_mask(mask).tolist() == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 1, 0, 0, 0], "no legal action"), ([1, 1], "5 entries, but has 2"), ("all", "0 or 1")],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises(EnvOutputError, match=message):
        actions_of(gym_spaces.MultiDiscrete([2, 3])).read_mask(mask)
