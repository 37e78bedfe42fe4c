"""Bad cells, terminations, rewards and further columns."""

from pathlib import Path

import numpy as np
import pytest

from tests.logs.plant import COLUMNS, HEADER, assert_has, read, refusal, save, table, without


def with_column(name, cells, rows=None):
    return save(
        [[*x, y] for x, y in zip(rows or table(), cells, strict=True)], header=[*HEADER, name]
    )


@pytest.mark.parametrize("columns", [COLUMNS, without("time")], ids=["time", "no time"])
@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        *((x, f'"{x}"') for x in ("I/O Timeout", "#N/A", "NaN", "-inf", "Off")),
        ("", "empty"),
        (-9999, '-9999, which is a mark for "no reading"'),
    ],
)
def test_a_bad_cell_ends_an_episode_and_is_not_filled(cell, shown, columns):
    rows = table()
    rows[3][2] = cell
    assert_has(log := read(save(rows), columns), range(3), range(4, 8))
    assert log.notices[-1] == (
        "Of the demonstrations, 1 row is left out: 1 with a bad cell (at log.csv, line 5, where "
        f'"FI102" is {shown}).'
    )


def test_a_row_between_two_bad_ones_is_left_out_too():
    rows = table()
    rows[2][3], rows[4][0] = "Bad", "#####"
    assert_has(log := read(save(rows)), range(2), range(5, 8))
    for words in ("3 rows are", "no time that can be read (at log.csv, line 6)", "after (at log"):
        assert words in log.notices[0]


def test_a_negative_mark_is_found_in_a_column_of_wide_range():
    rows = table(range(6))
    rows[1][2], rows[2][2] = 90_000, -9999
    assert read(save(rows)).observation[:, 1].tolist() == [1200.5, 90_000, 1197.5, 1196.5, 1195.5]


def test_a_value_among_its_like_is_no_mark():
    rows = [[i, 997 + i, -997 - i, 0] for i in range(5)]
    assert read(save(rows)).observation[2].tolist() == [999, -999]


@pytest.mark.parametrize(
    ("cells", "marks"),
    [
        ([999] * 8, []),
        ([999] * 4 + [1000] * 4, []),
        ([999] * 4 + [-9999, 9999] + [999] * 2, [-9999, 9999]),
        ([-1, 1, -9999, -99999, 2, 1e10, -2, 0], [-9999, -99999]),
        ([20, 21] * 50 + [500, 950, 999, 1100], []),
        ([20_000, 20_001, 32767, 20_002, 20_003], [32767]),
    ],
    ids=["constant", "step", "constant with marks", "a wild value", "a rare peak", "full scale"],
)
def test_a_mark_is_judged_by_most_values_and_by_its_size(cells, marks):
    log = read(save([[i, x, 1, 0] for i, x in enumerate(cells)]))
    assert log.observation[:, 0].tolist() == [x for x in cells if x not in marks]


@pytest.mark.parametrize("mark", [-9999, 32767, 9.91e37])
def test_a_sensor_that_never_gave_a_reading_is_refused(mark):
    assert 'a mark for "no reading"' in refusal(save([[i, mark, 1, 0] for i in range(8)]))


def test_bad_cells_in_other_columns_do_not_matter():
    assert_has(log := read(with_column("PI103", ["Bad", "", -9999, "#N/A", *[1.5] * 4])))
    assert log.notices == []


def test_a_switch_may_be_written_in_words():
    file = with_column("Pump", ["ON", "Off", "TRUE", "false"] * 2)
    assert read(file, COLUMNS | {"action": ["Pump"]}).action[:, 0].tolist() == [1, 0] * 4


def test_a_termination_ends_an_episode_and_the_rows_of_the_shutdown_are_left_out():
    file = with_column("Trip", ["", 0, "TRUE", 1, 1, 0, 0, 0])
    assert_has(log := read(file, COLUMNS | {"terminated": "Trip"}), range(3), range(5, 8))
    assert log.terminated.tolist() == [False, False, True, False, False, False]
    assert "2 after a termination (first at log.csv, line 5)" in log.notices[0]


def test_without_times_each_file_and_each_batch_is_an_episode():
    files = with_column("Batch", "aaabbaaa"), "b.csv"
    Path("b.csv").write_text(Path("log.csv").read_text())
    log = read(files, without("time") | {"episode": "Batch"})
    assert_has(log, *[range(3), range(3, 5), range(5, 8)] * 2)


def test_a_measured_column_gives_the_value_that_each_step_led_to():
    log = read(with_column("PI103", [10, 11, 12, "Bad", 14, 15, 16, 17]), measured=["PI103", "x"])
    assert {name: x.tolist() for name, x in log.measured.items()} == {
        "PI103": [11, 12, 12, 15, 16, 17, 17]
    }
    message = refusal(["log.csv", save(table(), "b.csv")], measured=["PI103"])
    assert 'b.csv: it has no column "PI103", which limits names and log.csv has' in message


def spoiling(observation, action, next_observation):
    reward = next_observation[0] - 350.25 + action[0] * (observation[0] - 350.25)
    observation[:] = action[:] = next_observation[:] = 0
    return reward


def test_the_function_rewards_each_step_and_cannot_spoil_the_log():
    file = with_column("Trip", [0, 0, 0, 0, 0, 1], table([0, 1, 2, 5, 6, 7]))
    log = read(file, COLUMNS | {"terminated": "Trip"}, reward_function=spoiling)
    assert_has(log, range(3), range(5, 8))
    assert log.reward.tolist() == [1, 2 - 2.5, 0, 6 + 1.5 * 5, 7 + 2.5 * 6, 7 + 3.5 * 7]


def test_the_function_replaces_a_column_of_rewards_and_a_notice_says_so():
    file, columns = with_column("r", range(8)), COLUMNS | {"reward": "r"}
    assert read(file, columns).reward.tolist() == [*range(8)]
    Path("reward.py").write_text("def valve(x, u, y):\n    return u\n")
    log = read(file, columns, reward_function="reward.py:valve")
    assert log.reward.tolist() == [i - 3.5 for i in range(7)] + [0]
    assert log.notices == ['reward_function gives the rewards, so the column "r" is not read.']


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda x, u, y: 1 / float(u[0] + 1.5),
            "line 4: reward_function raised ZeroDivisionError in test_steps.py, line ",
        ),
        (lambda x, u, y: np.nan if u[0] > 0 else 1, "line 6: reward_function returned nan"),
        (lambda x, u, y: None, "line 2: reward_function returned None, but must return a finite"),
        (lambda x, u, y: x, "line 2: reward_function returned array("),
        (lambda x, u: 0, "It must take (observation, action, next_observation)"),
    ],
)
def test_a_fault_of_the_function_names_the_row(function, words):
    assert words in refusal(save(table()), reward_function=function)
