"""A log is read as it was saved: its format, its layout and the spelling of its numbers."""

import datetime as dt
import sys
import zipfile
from pathlib import Path

import duckdb
import openpyxl
import pytest

from exarl_lite.logs import formats, reading
from tests.logs.plant import (
    COLUMNS,
    HEADER,
    assert_has,
    read,
    refusal,
    save,
    table,
    text_of,
    values,
    without,
)


def european(x):
    return f"{x:,}".translate(str.maketrans(",.", ".,"))


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("log.xlsx")
    return "log.xlsx"


def parquet(rows, name="log.parquet", columns="*"):
    duckdb.connect().read_csv(save(rows)).project(columns).write_parquet("written.parquet")
    return str(Path("written.parquet").rename(name))


SPELLINGS = {
    "plain": (",", str),
    "decimal comma": (";", lambda x: str(x).replace(".", ",")),
    "tabs and decimal comma": ("\t", lambda x: str(x).replace(".", ",")),
    "points for thousands": (";", european),
    "commas for thousands": (",", lambda x: f'"{x:,}"'),
    "narrow spaces for thousands": (";", lambda x: european(x).replace(".", "\u202f")),
    "apostrophes for thousands": (";", lambda x: f"{x:,}".replace(",", "'")),
    "exponents": (";", lambda x: f"{x:.5E}".replace(".", ",")),
    "padding": ("|", lambda x: f"{x:10} "),
    "typeset minus": (",", lambda x: str(x).replace("-", "\u2212")),
    "brackets for minus": (",", lambda x: f"({-x})" if x < 0 else str(x)),
    "minus at the end": (",", lambda x: f"{-x}-" if x < 0 else str(x)),
}


@pytest.mark.parametrize(("delimiter", "number"), SPELLINGS.values(), ids=SPELLINGS)
def test_numbers_are_read_in_any_usual_spelling(delimiter, number):
    log = read(save(table(), delimiter=delimiter, number=number))
    assert_has(log)
    assert (log.notices, log.reward, log.place(7)) == ([], None, "log.csv, line 9")


@pytest.mark.parametrize(
    ("delimiter", "flows", "other", "expected"),
    [
        (";", ["1.234", "998", "1.002"], "0,5", [1234, 998, 1002]),
        (";", ["1,234", "998", "1,002"], "0,5", [1.234, 998, 1.002]),
        (";", ["1.234", "1.234.567", "2"], "1", [1234, 1234567, 2]),
        (";", ["100.260", "100.270"], "0.5", [100.26, 100.27]),
        (";", ["5.", "6."], "1", [5, 6]),
        ("\t", ["1,234", "1,235", "0,236"], "1", [1.234, 1.235, 0.236]),
        ("\t", ["1,234"] * 600 + ["1,234.5"], "1", [1234] * 600 + [1234.5]),
        ("\t", ["1,234"] * 600 + ["1,5"], "1", [1.234] * 600 + [1.5]),
    ],
    ids=range(8),
)
def test_other_cells_decide_whether_a_mark_is_decimal(delimiter, flows, other, expected):
    log = read(save([[0, 1, x, other] for x in flows], delimiter=delimiter), without("time"))
    assert log.observation[:, 1].tolist() == expected
    assert log.notices == []


@pytest.mark.parametrize(
    ("delimiter", "flows", "expected"),
    [
        (";", ["100,260", "1,235"], [100.26, 1.235]),
        (",", ["100.260", "998"], [100.26, 998]),
        ("\t", ["100.260", "1.235"], [100.26, 1.235]),
    ],
)
def test_a_guess_at_the_decimal_mark_gets_a_notice(delimiter, flows, expected):
    log = read(save([[0, 1, x, 1] for x in flows], delimiter=delimiter), without("time"))
    assert log.observation[:, 1].tolist() == expected
    (notice,) = log.notices
    assert notice.startswith(
        f'At log.csv, line 2, "FI102" is {flows[0]}. It is read as the decimal number 100.260 and '
        "not as 100260"
    )


@pytest.mark.parametrize(
    ("delimiter", "flows", "words"),
    [
        ("\t", ["1,234", "1,450"], 'line 2: "FI102" is 1,234, which may mean 1.234 or 1234'),
        (";", ["100.260", "100.270"], '"FI102" is 100.260, which may mean 100.260 or 100260'),
        (";", ["998", "1,002"], 'line 3: "FI102" is 1,002, which may mean'),
        ("\t", ["998"] * 1000 + ["1.002"] * 600, 'line 1002: "FI102" is 1.002, which may mean'),
        (";", ["998", "1.002"], 'line 3: "FI102" is 1.002, which may mean 1.002 or 1002'),
        (";", ["1,5", "2,5", "0.125"], 'line 4: "FI102" is 0.125 here, but 1,5 at log.csv, line 2'),
    ],
)
def test_a_number_that_can_be_read_in_two_ways_is_refused(delimiter, flows, words):
    rows = [[0, 1, x, 1] for x in flows]
    assert words in refusal(save(rows, delimiter=delimiter), without("time"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_as_windows_saves_it(encoding):
    header = ["Time", "TI101 [°C]", "Kühlung", "TV101"]
    text = text_of([header, *table()], ";", european)
    Path("LOG.TXT").write_text(text, encoding, newline="\r\n")
    assert_has(read("LOG.TXT", COLUMNS | {"observation": header[1:3]}))


@pytest.mark.parametrize("columns", [COLUMNS, without("time")], ids=["time", "no time"])
def test_titles_units_blank_rows_and_totals_are_passed_over(columns):
    header, rows = [" time ", "ti101", "FI 102", "TV101", "Note"], table()
    rows[2].append('"Bad; see the\nshift book"')
    above = [["Plant 3, line 2", "", "", ""], ["TI101", "FI102", "TV101"], [], header]
    below = [[], ["Average", *values(3.5)], ["End of report"]]
    rows = [*above, ["", "K", "l/h", "%"], *rows[:4], ["", "", "", ""], header, *rows[4:], *below]
    log = read(save(rows, header=["sep=;"], delimiter=";", number=european), columns)
    assert_has(log)
    assert [log.place(0), log.place(4)] == ["log.csv, line 7", "log.csv, line 14"]
    assert ['add "time": "time"' in x for x in log.notices] == [True] * ("time" not in columns)


def test_a_long_title_with_commas_does_not_decide_the_delimiter():
    title = [[f"Tag {i}, its description, its unit"] for i in range(120)]
    assert_has(read(save([*title, HEADER, *table()], header=[], delimiter=";", number=european)))


def test_names_that_differ_only_in_case_are_told_apart():
    columns = {"time": "t", "observation": ["T", "F"], "action": ["u"]}
    assert_has(read(save(table(), header=["t", "T", "F", "u"]), columns))


def test_a_row_with_a_cell_too_many_is_left_out():
    rows = table()
    rows[3][1] = "353,25"
    log = read(save(rows))
    assert_has(log, range(3), range(4, 8))
    assert "line 5, where it has more cells than there are names" in log.notices[0]


LONG = [["Time", "Tag", "Value"], *([x[0], y, 1.5] for x in table() for y in HEADER[1:])]
WRONG = {
    "a wrong name": (
        [["Time", "TI101", "FI-102", "TV101"], *table()],
        'no column "FI102", which log_columns names. Did you mean "FI-102"? Its columns are '
        '"Time", "TI101", "FI-102", "TV101".',
    ),
    "a name twice": ([[*HEADER, "TI101"], *table()], "line 1: columns 2 and 5 are both named"),
    "no names": (table(), "it has no row of column names"),
    "no values": ([HEADER], "it has no rows of values"),
    "nothing": ([], "it has no rows of values"),
    "a row for each tag": (LONG, 'line 2: "TI101" is in a cell here.*a column for each tag'),
    "another order": ([HEADER, *table(), HEADER[::-1]], "line 10: the names of the columns come"),
    "an open quote": ([HEADER, [*table()[0], '"2 in'], *table()], "line 2: a cell runs on"),
    "units in cells": ([HEADER, *([*x[:3], "5 %"] for x in table())], '"TV101" is "5 %". 8 of 8'),
}


@pytest.mark.parametrize(("rows", "words"), WRONG.values(), ids=WRONG)
def test_a_file_that_is_no_such_log_is_refused_with_the_cause(rows, words):
    Path("log.csv").write_text(text_of(rows))
    message = refusal("log.csv")
    assert message.startswith("demonstrations, log.csv")
    assert all(x in message for x in words.split(".*")), message


def test_without_log_columns_the_columns_are_listed_with_an_example():
    message = refusal(save([[], HEADER, ["s", "K", "l", "%"], *table()], header=["Title"]), None)
    assert '"Time", "TI101", "FI102", "TV101"' in message
    assert '{"time": "Time", "observation": ["TI101", "FI102"], "action": ["TV101"]}' in message


def test_every_sheet_that_has_the_columns_is_read():
    rows = table(time=lambda x: x)
    rows[2][1], rows[5][2] = "#N/A", "1195,5"
    first = [[], [], ["Report"], HEADER, *rows[:4]]
    log = read(workbook(notes=[["Made by", "PI"]], March=first, April=[HEADER, *rows[4:]]))
    assert_has(log, range(2), range(3, 8))
    assert 'at log.xlsx, sheet "March", row 7, where "TI101"' in log.notices[0]


def test_a_sheet_that_lacks_a_column_is_named_and_one_with_none_is_not():
    may = [[*HEADER[:3], "TV101.CV"], *table(range(8, 16))]
    log = read(workbook(notes=[["Made by", "PI"]], April=[HEADER, *table()], May=may))
    assert_has(log)
    (notice,) = log.notices
    assert 'all of log.xlsx, sheet "May" is left out: it has no column "TV101"' in notice
    assert 'Did you mean "TV101.CV"?' in notice
    assert 'sheet "May": it has no column "TV101"' in refusal(workbook(April=[HEADER], May=may))


def test_parquet_is_read_by_its_name_and_not_by_a_pattern():
    parquet(table(range(20, 30)), "log1.parquet")
    rows = table()
    rows[5][2] = ""
    columns = 'Time::TIMESTAMPTZ AS Time, [1] AS other, TV101::DECIMAL(4, 1) AS "a\'""b", #2, #3'
    log = read(parquet(rows, "log[1].parquet", columns), COLUMNS | {"action": ["a'\"b"]})
    assert_has(log, range(5), range(6, 8))
    assert 'log[1].parquet, row 6, where "FI102" is empty' in log.notices[0]


def test_files_of_three_formats_that_overlap_give_one_episode():
    files = [parquet(table(range(5, 8))), workbook(a=[HEADER, *table(range(3), time=lambda x: x)])]
    assert_has(read([*files, save(table(range(2, 6)))]))


@pytest.mark.parametrize(
    ("name", "words"),
    [("a.xlsx", "as a workbook"), ("a.parquet", "as a Parquet file"), ("a.csv", "it is not text")],
)
def test_a_damaged_or_missing_file_is_refused(name, words):
    assert refusal(name) == f"demonstrations, {name}: there is no such file."
    Path(name).write_bytes(b"PK\3\4" + bytes(range(256)) * 9)
    assert words in refusal(name)


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "clevercsv", None)
    assert 'needs clevercsv. Install that with pip install ".[logs]"' in refusal(save(table()))


def test_a_text_file_over_the_limit_is_refused_unread():
    with Path("log.csv").open("wb") as file:
        file.truncate(1_000_000_001)
    assert "1,000,000,001 bytes, and the limit is 1,000,000,000" in refusal("log.csv")


def test_a_workbook_is_judged_by_what_it_unpacks_to(monkeypatch):
    monkeypatch.setattr(formats, "MOST_EXCEL_BYTES", 100_000)
    with zipfile.ZipFile(workbook(a=[HEADER, *table()]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", " " * 100_000)
    assert "bytes once it is unpacked" in refusal("log.xlsx")


def test_a_stray_cell_far_out_in_a_sheet_does_not_fill_the_memory():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ30000"] = dt.date(2024, 1, 1)
    book.save("log.xlsx")
    assert "21,060,000 cells in a sheet, up to ZZ30000" in refusal("log.xlsx")


def test_cells_are_counted_in_the_used_columns(monkeypatch):
    monkeypatch.setattr(formats, "MOST_CELLS", 31)
    assert "32 cells in the used columns" in refusal(parquet(table()))
    assert "more than 31 cells" in refusal(save(table()))
    assert_has(read(parquet(table()), without("time")))


def test_a_log_is_read_again_only_if_it_or_the_settings_change():
    first = read(save(table()))
    assert read("log.csv").observation is first.observation
    with pytest.raises(ValueError, match="read-only"):
        first.observation[0] = 0
    assert read("log.csv", COLUMNS | {"observation": ["FI102"]}).observation[0] == 1200.5
    assert_has(second := read(save(table(range(9)))), range(9))
    reading.forget_logs()
    assert read("log.csv").observation is not second.observation
