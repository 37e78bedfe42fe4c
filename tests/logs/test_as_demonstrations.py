"""A log becomes the demonstrations of an env."""

import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import UsageError
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.agents.teaching.plausibility import name_of_demonstrations, range_check
from exarl_lite.envs.opening import adapt, batch_envs
from tests import toy_envs
from tests.logs.plant import COLUMNS, HEADER, save, table, values
from tests.support import settings_of

READINGS = spaces.Box(np.float32([300, 0]), np.float32([400, 2000]))


def describe(settings, observation=READINGS, action=None, **metadata):
    env = toy_envs.Toy()
    env.observation_space, env.action_space = observation, action or spaces.Box(-4, 4, (1,))
    env.observe, env.metadata = observation.sample, metadata
    batch_envs([adapted := adapt(env, settings, "the plant", None)]).reset([0])
    return adapted.describe()


def settings_for(files, columns=COLUMNS, **given):
    return settings_of(agent="PPO", demonstrations=files, log_columns=columns, **given)


def recorded_from(settings, tell=lambda _: None, **env):
    return read_demonstrations(settings, describe(settings, **env), tell)


def test_each_row_but_an_episodes_last_becomes_a_step():
    rows, said = table(), []
    rows[3][1] = "Bad"
    settings = settings_for(save(rows), reward_function=lambda x, u, y: y[0] - 350.25)
    recorded = recorded_from(settings, said.append)
    assert recorded.observation[0].tolist() == [values(i)[:2] for i in (0, 1, 4, 5, 6)]
    assert recorded.final_observation[0].tolist() == [values(2)[:2], values(7)[:2]]
    assert (4 * recorded.action[:, 0]).tolist() == [-3.5, -2.5, 0.5, 1.5, 2.5]
    assert recorded.reward.tolist() == [1, 2, 5, 6, 7]
    assert recorded.ended.tolist() == [False, True, False, False, True]
    assert ["line 5" in x for x in said] == [True]


def test_a_terminated_row_is_a_step_that_leads_to_its_own_readings():
    file = save([[*x, int(i == 2)] for i, x in enumerate(table())], header=[*HEADER, "Trip"])
    recorded = recorded_from(settings_for(file, COLUMNS | {"terminated": "Trip"}))
    assert recorded.terminated.tolist() == [i == 2 for i in range(7)]
    assert recorded.final_observation[0].tolist() == [values(2)[:2], values(7)[:2]]


def test_an_action_outside_its_bounds_at_a_trip_makes_the_step_before_terminate():
    rows = [[*x, int(i in (2, 3)), -100 if i == 2 else 1] for i, x in enumerate(table())]
    rows[2][3] = rows[3][3] = -10
    columns = COLUMNS | {"terminated": "Trip", "reward": "r"}
    recorded = recorded_from(settings_for(save(rows, header=[*HEADER, "Trip", "r"]), columns))
    assert (4 * recorded.action[:, 0]).tolist() == [-3.5, -2.5, 0.5, 1.5, 2.5]
    assert recorded.terminated.tolist() == [False, True, False, False, False]
    assert recorded.reward.tolist() == [1, -99, 1, 1, 1]
    assert recorded.final_observation[0].tolist() == [values(2)[:2], values(7)[:2]]


def test_a_reading_may_leave_its_box_at_a_trip():
    rows = [[*x, int(i == 2)] for i, x in enumerate(table())]
    rows[2][1] = 450
    file = save(rows, header=[*HEADER, "Trip"])
    recorded = recorded_from(settings_for(file, COLUMNS | {"terminated": "Trip"}))
    assert recorded.observation[0][recorded.terminated, 0].tolist() == [450]


def test_columns_fill_a_dict_and_a_discrete_action_in_the_spaces_order():
    file = save([[i, 300 + i, i % 2, 5 + i] for i in range(3)])
    observation = spaces.Dict(level=spaces.Box(300, 400, (1,)), pump=spaces.Discrete(2))
    env = {"observation": observation, "action": spaces.Discrete(3, start=5)}
    recorded = recorded_from(settings_for(file), **env)
    assert [x.tolist() for x in recorded.observation] == [[[300], [301]], [0, 1]]
    assert recorded.action.tolist() == [[0], [1]]
    with pytest.raises(UsageError, match=r"1 for observation.level, 1 for observation.pump"):
        recorded_from(settings_for(file, COLUMNS | {"observation": ["TI101"]}), **env)


def test_columns_with_the_envs_names_in_another_order_are_refused():
    with pytest.raises(UsageError, match="The env has FI102, TI101 in that order"):
        recorded_from(settings_for(save(table())), observation_names=["FI102", "TI101"])


def test_an_action_that_was_rounded_past_its_bound_is_taken_as_the_bound():
    rows = table()
    rows[1][3] = 4.05
    assert recorded_from(settings_for(save(rows))).action[1] == 1


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        (3, 4.2, 'the action "TV101" is 4.2, which is outside its bounds, -4 to 4'),
        (2, 2500, 'the observation "FI102" is 2500, which is outside its Box'),
    ],
)
def test_a_value_that_the_env_cannot_have_is_refused_with_its_line(column, cell, words):
    rows = table()
    rows[1][column] = cell
    with pytest.raises(UsageError, match=f"^demonstrations, log.csv, line 8: {words}"):
        recorded_from(settings_for(save(rows[::-1])))


def test_a_column_far_from_the_envs_values_is_named():
    settings = settings_for([save(table(), name) for name in ("a.csv", "b.csv", "c.csv")])
    assert name_of_demonstrations(settings) == "a.csv and 2 more"
    check = range_check(settings, recorded_from(settings), describe(settings).parts)
    with pytest.raises(UsageError, match=r'a.csv and 2 more: "FI102", which is entry 1 of'):
        check.judge([np.array([[350, 1.2], [351, 1.3]])], "at first")


def test_logs_and_recordings_are_joined_with_what_limits_name():
    arrays = {"observation": [values(i)[:2] for i in (20, 21, 22)], "action": [1, 2, 3]}
    np.savez("a.npz", **arrays, reward=[7, 8, 9], **{"info/P": [1, 2, 3], "info/Q": [4, 5, 6]})
    save([[*x, 10 + i] for i, x in enumerate(table(range(3)))], header=[*HEADER, "P"])
    given = {"limits": {"P": {"max": 9}, "Q": {"max": 9}}, "reward_function": lambda x, u, y: 0.5}
    recorded = recorded_from(settings_for(["log.csv", "a.npz"], **given))
    assert recorded.reward.tolist() == [0.5, 0.5, 7, 8]
    assert recorded.final_observation[0].tolist() == [values(2)[:2], values(22)[:2]]
    assert recorded.measured["P"].tolist() == [11, 12, 1, 2]
    np.testing.assert_equal(recorded.measured["Q"], [np.nan, np.nan, 4, 5])
    with pytest.raises(UsageError, match=r"there are rewards in a.npz, but none in log.csv"):
        recorded_from(settings_for(["log.csv", "a.npz"]))
