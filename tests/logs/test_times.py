"""The times of a log give the order of its rows, and its gaps."""

import datetime as dt

import numpy as np
import pytest

from tests.logs.plant import COLUMNS, HEADER, START, assert_has, read, refusal, save, table, values

SHUFFLED = [3, 7, 0, 5, 1, 6, 2, 4]
EXCEL = dt.datetime(1899, 12, 30)
FORMS = [
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y/%m/%d %H:%M:%S +0530",
    "%d.%m.%Y %H:%M:%S,%f",
    "%d/%m/%y %H:%M:%S",
    "%y-%m-%d %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%Y %I:%M:%S\u202f%p",
    "%d-%b-%y %H:%M:%S",
    "%A, %B %d, %Y %I:%M:%S %p",
    "%a %b %d %H:%M:%S CET %Y",
    "%H:%M:%S %d.%m.%Y",
    "%d.%m.%Y %H.%M.%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
]
OTHERS = {
    "Excel's days": lambda x: f"{(x - EXCEL) / dt.timedelta(1):.6f}",
    "seconds": lambda x: (x - START).seconds,
    "milliseconds since 1970": lambda x: 1_710_460_770_000 + 1000 * (x - START).seconds,
    "a German month": lambda x: x.strftime("%d. Mär %Y %X"),
    "minutes and seconds": lambda x: (dt.datetime(1, 1, 1, 0, 30) + (x - START)).strftime(
        "%M:%S.0"
    ),
    "elapsed days": lambda x: x - dt.datetime(2024, 3, 14),
    "midnight without a clock": lambda x: str(x).removesuffix(" 00:00:00"),
}


@pytest.mark.parametrize("form", [*FORMS, *OTHERS])
def test_times_in_any_usual_spelling_order_the_rows_and_show_a_gap(form):
    rows = table([*SHUFFLED, 10, 9], time=OTHERS.get(form, lambda x: x.strftime(form)))
    assert_has(read(save(rows, delimiter=";")), range(8), [9, 10])


@pytest.mark.parametrize("direction", [1, -1])
def test_times_of_day_go_on_over_midnight(direction):
    assert_has(read(save(table(time=dt.datetime.time)[::direction])))


@pytest.mark.parametrize(("form", "first"), [("%d/%m/%Y %X", "day"), ("%m/%d/%Y %X", "month")])
def test_day_and_month_are_told_apart_by_the_spacing_and_a_notice_says_so(form, first):
    rows = table(start=dt.datetime(2024, 2, 1, 23, 59, 30), time=lambda x: x.strftime(form))
    for files in (save(rows), [save(rows[3:], "b.csv"), save(rows[:3], "a.csv")]):
        assert_has(log := read(files))
        assert [f"read with the {first} first" in x for x in log.notices] == [True]
    assert read(save(rows[:3])).notices == []


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        ("13/01/2024 10:00", "01/14/2024 10:00", "has 01/14/2024 here, but 13/01/2024 at log.csv"),
        ("2024-01-13 10:00Z", "2024-01-13 10:01", "Give all times an offset from UTC, or none"),
        ("2024-01-13 10:00+99:00", "2024-01-13 10:01+99:00", "has no time that can be read"),
        ("noon", "night", '"Time" has no time that can be read here ("noon")'),
    ],
)
def test_times_that_cannot_be_put_in_order_are_refused(one, other, words):
    assert words in refusal(save([[one, *values(0)], [other, *values(1)]]))


def autumn(time):
    """Each half hour around the night on which Europe's clocks went back from 3:00 to 2:00."""

    def local(utc):
        offset = dt.timedelta(hours=2 if utc.hour < 1 or utc.day == 26 else 1)
        return time(utc.astimezone(dt.timezone(offset)))

    return table(start=dt.datetime(2024, 10, 26, 23, tzinfo=dt.UTC), step=1800, time=local)


@pytest.mark.parametrize("form", ["%F %X%z", "%F %X GMT%z"])
def test_offsets_carry_a_log_over_a_change_of_the_clocks(form):
    assert_has(read(save(sorted(autumn(lambda x: x.strftime(form))))))


def test_the_hour_that_local_times_repeat_is_put_in_its_place():
    rows = autumn(lambda x: x.strftime("%F %X"))
    assert_has(read(save(rows)))
    assert_has(read(save(rows[::-1])))
    assert_has(read([save(rows[:7]), save(rows[6:], "later.csv")]))
    assert "If the clocks were put back" in refusal(save(sorted(rows)))


def test_an_hour_that_was_exported_twice_is_not_taken_for_a_change_of_the_clocks():
    rows = table([0, 1, 2, 3, 2, 3, 4, 5, 6, 7], start=dt.datetime(2024, 10, 27, 1), step=1800)
    assert_has(read(save(rows)))


def test_rows_given_twice_count_once_and_the_good_one_is_kept():
    rows = table([*range(7, -1, -1), 2, 3])
    rows[4][1] = "Bad"
    assert_has(log := read(save(rows)))
    assert "2 rows are left out: 2 given twice (first at log.csv, line 6)" in log.notices[0]


def test_two_rows_with_one_time_and_other_values_are_refused():
    rows = table([*range(8), 2])
    rows[8][2] = 7.5
    assert (
        'log.csv, line 10: it has the same time as log.csv, line 4, but "FI102" is 7.5 here and '
        "1198.5 there"
    ) in refusal(save(rows))


def test_a_gap_ends_an_episode_and_jitter_does_not():
    late = [0, 1.2, -0.8, 0.3, 0.9, -1.1, 0, 0.5, 0, 0, 0, 1]
    rows = [[10 * i + late[i], *values(i)] for i in (0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11)]
    assert_has(log := read(save(rows)), range(8), range(9, 12))
    assert log.notices == ["A gap in time before log.csv, line 10 ends an episode."]


def test_times_that_are_rounded_to_seconds_show_no_gaps():
    rows = table(range(120), step=2.4, time=lambda x: x.strftime("%F %X"))
    assert_has(read(save(rows)), range(120))


def test_a_log_with_no_usual_interval_is_refused():
    times = np.random.default_rng(0).exponential(10, 200).cumsum()
    rows = [[time, *values(i)] for i, time in enumerate(times.tolist())]
    assert "the rows have no usual interval" in refusal(save(rows))


def test_an_interval_that_changes_within_a_file_is_refused():
    rows = [[10 * i + 2.5 * max(0, i - 200), *values(i)] for i in range(260)]
    assert "line 228: the rows near here are 12.5 apart" in refusal(save(rows))


def test_files_with_different_intervals_are_refused():
    files = save(table()), save(table(start=START + dt.timedelta(1), step=60), "b.csv")
    assert "b.csv: its rows are 60 s apart, but those of log.csv are 10 s apart" in refusal(files)


def test_files_whose_rows_alternate_in_time_are_refused():
    files = save(table()), save(table(start=START + dt.timedelta(seconds=3)), "b.csv")
    assert "b.csv, line 2: it comes just after log.csv, line 2" in refusal(files)


def test_a_last_row_with_values_but_no_time_is_named():
    log = read(save([*table(), ["", *values(8)]]))
    assert "1 with no time that can be read (at log.csv, line 10)" in log.notices[0]


def test_files_in_seconds_are_runs_of_their_own_unless_they_overlap_and_agree():
    first = save([[i, *values(i)] for i in range(5)], "a.csv")
    assert_has(read([first, save([[i, *values(i)] for i in range(3, 8)])]))
    again = save([[time, *values(i)] for time, i in enumerate([0, 7, 8])])
    assert_has(read([first, again]), range(5), [0, 7, 8])


def test_time_may_begin_anew_in_each_batch():
    rows = [[i % 4, *values(i), f"B{9 + i // 4}"] for i in SHUFFLED]
    save(rows, header=[*HEADER, "Batch"])
    assert_has(read("log.csv", COLUMNS | {"episode": "Batch"}), range(4), range(4, 8))
    assert 'name the column that tells them apart as "episode"' in refusal("log.csv")
