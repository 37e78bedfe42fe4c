"""Opens CSV, Excel and Parquet files as rows of cells."""

from __future__ import annotations

import csv
import itertools
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import paths
from exarl_lite.logs.log import LogError

TEXT, EXCEL, PARQUET = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm", ".xls"), (".parquet", ".pq")
MOST_BYTES = 1_000_000_000  # of text, or of the used columns of Parquet once they are unpacked
MOST_EXCEL_BYTES = 300_000_000  # unpacked. A sheet is held in memory whole
MOST_EXCEL_CELLS = 20_000_000  # up to a sheet's last row and column, empty ones too
MOST_CELLS = 100_000_000  # in the used columns of all files
FEWER = "Export a shorter period, a longer interval or fewer columns"
_SAMPLE_BYTES = 65_536
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_EXTENT = re.compile(rb'<dimension ref="(?:\w+:)?([A-Z]+)(\d+)"')

Row = tuple[int, Sequence[Any]]  # its number as the user sees it, and its cells


class Sheet(NamedTuple):
    """A text file, a Parquet file or one sheet of a workbook."""

    name: str
    unit: str  # what the user calls a row of it
    rows: Iterator[Row]
    delimiter: str = ""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def sheets_of(path: Path, is_used: Callable[[str], bool]) -> Iterator[Sheet]:
    """A sheet can be read until the next is asked for. Unused columns may be left out of rows."""
    name, suffix = str(paths.for_display(path)), path.suffix.lower()
    if not path.is_file():
        raise LogError(name, "there is no such file")
    if suffix in PARQUET:
        return _parquet(path, name, is_used)
    return _excel(path, name) if suffix in EXCEL else _text(path, name)


def refuse_beyond(name: str, size: int, most: int, what: str) -> None:
    if size > most:
        raise LogError(name, f"it has {size:,} {what}, and the limit is {most:,}. {FEWER}")


def _text(path: Path, name: str) -> Iterator[Sheet]:
    refuse_beyond(name, path.stat().st_size, MOST_BYTES, "bytes")
    import chardet
    import clevercsv

    with path.open("rb") as raw:
        start = raw.read(_SAMPLE_BYTES).rstrip(b"\0")  # which a logger leaves when it loses power
    found = chardet.detect(start, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    if found["encoding"] is None:
        raise LogError(name, "it is not text. If it is a workbook, give it the ending .xlsx")
    with path.open(encoding=found["encoding"], errors="backslashreplace") as file:
        lines = file.readlines(_SAMPLE_BYTES)
        # The commas of a long title must not outweigh the delimiter of the values.
        values = (i for i, x in enumerate(lines) if sum(map(str.isdigit, x)) > len(x) / 3)
        sample = "".join(lines[max(0, next(values, 0) - 2) :][:100]).replace("\0", "")
        dialect = clevercsv.Detector().detect(sample, delimiters=[*",;\t| "])
        delimiter = (dialect and dialect.delimiter) or ","
        file.seek(0)
        # The standard reader is used for its count of lines, which a quoted cell may span.
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)

        def rows() -> Iterator[Row]:
            last = 0
            try:
                for cells in reader:
                    if reader.line_num > last + 1 and _holds_rows(cells, delimiter):
                        raise csv.Error
                    yield last + 1, cells
                    last = reader.line_num
            except csv.Error:
                problem = "a cell runs on over the rows below. Close or remove its quotation mark"
                raise LogError(f"{name}, line {last + 1}", problem) from None

        yield Sheet(name, "line", rows(), delimiter)


def _holds_rows(cells: Sequence[str], delimiter: str) -> bool:
    """Whether a cell has taken in further rows, as one does after a quote that is never closed."""
    later = (line for cell in cells for line in cell.split("\n")[1:])
    starts = (re.findall(rf"(?:^|[{delimiter}])-?\d", line) for line in later)
    return any(len(x) >= 2 for x in starts)


def _excel(path: Path, name: str) -> Iterator[Sheet]:
    import python_calamine as calamine

    def rows(sheet: Any) -> Iterator[Row]:
        if sheet.height:
            yield from enumerate(sheet.iter_rows(), 1)

    try:
        _refuse_large_workbook(path, name)
        with calamine.CalamineWorkbook.from_path(path) as book:
            for about in book.sheets_metadata:
                is_shown = about.visible == calamine.SheetVisibleEnum.Visible
                if is_shown and about.typ == calamine.SheetTypeEnum.WorkSheet:
                    sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
                    yield Sheet(f'{name}, sheet "{about.name}"', "row", rows(sheet))
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise LogError(
            name,
            f"it cannot be read as a workbook ({error}). Save it again from Excel, without a "
            "password. If it is text, give it the ending .csv",
        ) from None


def _refuse_large_workbook(path: Path, name: str) -> None:
    refuse_beyond(name, path.stat().st_size, MOST_EXCEL_BYTES, "bytes")
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        refuse_beyond(name, size, MOST_EXCEL_BYTES, "bytes once it is unpacked")
        for member in archive.namelist():
            with archive.open(member) as file:
                extent = _EXTENT.search(file.read(4096))
            if extent:
                width = sum((x - 64) * 26**i for i, x in enumerate(reversed(extent[1])))
                what = f"cells in a sheet, up to {extent[1].decode()}{extent[2].decode()}"
                refuse_beyond(name, width * int(extent[2]), MOST_EXCEL_CELLS, what)


def _parquet(path: Path, name: str, is_used: Callable[[str], bool]) -> Iterator[Sheet]:
    import duckdb

    def refusal(error: Exception) -> LogError:
        cause = str(error).splitlines()[0].replace(link, name)
        return LogError(name, f"it cannot be read as a Parquet file ({cause})")

    def rows() -> Iterator[Row]:
        try:
            yield from _parquet_rows(database, link, name, is_used)
        except duckdb.Error as error:
            raise refusal(error) from None

    offline: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=offline) as database:
        database.execute("SET enable_progress_bar = false")
        # DuckDB takes a name with * or [ for a pattern, and a folder named a=1 for a column.
        link = f"{folder}/log.parquet"
        Path(link).symlink_to(path)
        yield Sheet(name, "row", rows())


def _parquet_rows(
    database: Any, link: str, name: str, is_used: Callable[[str], bool]
) -> Iterator[Row]:
    table = database.read_parquet(link)
    used = [i for i, column in enumerate(table.columns) if is_used(column)]
    yield 0, [*(table.columns[i] for i in used), *itertools.filterfalse(is_used, table.columns)]
    if not used:
        return
    sizes = "SELECT path_in_schema, num_values, total_uncompressed_size FROM parquet_metadata(?)"
    chunks = [x for x in database.execute(sizes, [link]).fetchall() if is_used(x[0])]
    refuse_beyond(name, sum(x[1] for x in chunks), MOST_CELLS, "cells in the used columns")
    refuse_beyond(name, sum(x[2] for x in chunks), MOST_BYTES, "bytes once it is unpacked")
    # Columns are chosen by position, so that no name is read as SQL.
    is_float = [table.types[i].id in ("float", "double", "decimal") for i in used]
    casts = (
        f"#{i + 1}::{'DOUBLE' if x else 'VARCHAR'}" for i, x in zip(used, is_float, strict=True)
    )
    chosen = database.execute(f"SELECT {', '.join(casts)} FROM read_parquet(?)", [link])
    blocks = iter(lambda: chosen.fetchmany(2048), [])
    yield from enumerate(itertools.chain.from_iterable(blocks), 1)
