"""A trip is counted once, however untidy the rows around it are."""

import pytest

from tests.logs.plant import COLUMNS, HEADER, read, refusal, save, table, without

NAMES = [*HEADER, "Trip", "Batch"]
TRIPS = {"terminated": "Trip", "episode": "Batch"}


def rows_of(flags, labels=None):
    """In `flags`, ? is a bad flag, x a true one with a bad reading, _ a blank row, - no row."""
    rows = []
    for row, flag, label in zip(
        table(range(len(flags))), flags, labels or "a" * len(flags), strict=True
    ):
        if flag == "x":
            row[2] = "Bad"
        if flag == "_":
            row[1:] = [""] * 3
        if flag != "-":
            rows.append([*row, {"?": "Bad", "x": 1, "_": ""}.get(flag, flag), label])
    return rows


def terminated(log):
    return sorted((log.observation[log.terminated, 0] - 350.25).tolist())


CASES = {
    "bad flags in a shutdown": ("0011?1?100", None, [2]),
    "a blank row in a shutdown": ("0011_1100", None, [2]),
    "a new label in a shutdown": ("00111100", "aaabbbbb", [2]),
    "a label that comes again": ("000011110000", "aabbbbaaaaaa", [4]),
    "a label for every shutdown": ("0011100111", "aaazzbbbzz", [2, 7]),
    "a bad reading at the trip": ("000x1100", None, [2]),
    "bad readings throughout": ("000xxx00xx", None, [2, 7]),
    "no label at the trip": ("00011100", "aaa   bb", [2]),
    "a bad reading after a bad flag": ("00?x1100", None, []),
    "a bad reading in a new batch": ("000x1100", "aaabbbbb", []),
    "a log that begins tripped": ("11100100", None, [5]),
    "a batch that trips at once": ("00011000", "aaabbccc", [3]),
    "batches of one step": ("10011001", "abbbcddd", [0, 3, 4, 7]),
}


@pytest.mark.parametrize("columns", [COLUMNS, without("time")], ids=["time", "no time"])
@pytest.mark.parametrize(("flags", "labels", "expected"), CASES.values(), ids=CASES)
def test_only_a_change_from_false_to_true_is_a_trip(flags, labels, expected, columns):
    assert terminated(read(save(rows_of(flags, labels), header=NAMES), columns | TRIPS)) == expected


@pytest.mark.parametrize(
    ("flags", "expected"), [("0011-1-100", [2]), ("000-1100", [4]), ("000-x100", [])]
)
def test_the_flag_is_followed_across_gaps(flags, expected):
    assert terminated(read(save(rows_of(flags), header=NAMES), COLUMNS | TRIPS)) == expected


def test_units_that_run_side_by_side_each_have_their_own_flag():
    rows = rows_of("0011-111") + rows_of("00000011", "b" * 8) + rows_of("11000000", "c" * 8)
    assert terminated(read(save(rows, header=NAMES), COLUMNS | TRIPS)) == [2, 6]


def test_a_shutdown_goes_on_into_the_next_file():
    rows = rows_of("0011--1100")
    files = [save(rows[4:], "b.csv", NAMES), save(rows[:4], "a.csv", NAMES)]
    assert terminated(read(files, COLUMNS | TRIPS)) == [2]


def test_the_step_before_a_bad_trip_row_gets_its_penalty_and_a_notice_says_so():
    rows = [[*x, -100 if i == 2 else 1, 10 + i] for i, x in enumerate(rows_of("00x100?x"))]
    log = read(save(rows, header=[*NAMES, "r", "P"]), COLUMNS | TRIPS | {"reward": "r"}, ["P"])
    assert log.reward.tolist() == [1, -99, 1, 1]
    assert log.measured["P"].tolist() == [11, 12, 15, 15]
    assert "1 trip (at log.csv, line 4), and the step before terminates" in log.notices[0]
    assert "1 trip (at log.csv, line 9), and no step terminates" in log.notices[0]


@pytest.mark.parametrize("false", ["", "FALSE"])
@pytest.mark.parametrize(("cell", "shown"), [("TRIP", '"TRIP"'), (-1, "-1")])
def test_a_bad_flag_is_shown_with_what_the_column_may_hold(false, cell, shown):
    rows = [[*x, cell if i == 300 else false, "a"] for i, x in enumerate(table(range(310)))]
    rows[5][1] = "Bad"
    assert (
        f'1 with a bad flag (at log.csv, line 302, where "Trip" is {shown}, but the terminated '
        "column may hold only 1 or 0, true or false"
    ) in read(save(rows, header=NAMES), COLUMNS | TRIPS).notices[0]


def test_a_flag_that_is_never_false_is_refused():
    assert "true in every row" in refusal(save(rows_of("1111"), header=NAMES), COLUMNS | TRIPS)
