"""Reads the logs among `demonstrations`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import paths, references
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError
from exarl_lite.logs import episodes, formats, order
from exarl_lite.logs.log import Log
from exarl_lite.logs.rewards import rewards_of
from exarl_lite.logs.rows import Rows
from exarl_lite.logs.samples import Samples, read_samples

_latest: list[tuple[Any, Log]] = []  # at most one, with all that it depends on


def is_log(path: str | os.PathLike[str]) -> bool:
    """It goes by the ending of the name."""
    return Path(path).suffix.lower() in (*formats.TEXT, *formats.EXCEL, *formats.PARQUET)


def read_logs(settings: Settings, measured: Sequence[str] = ()) -> Log:
    """`measured` are further columns to read, where the files have them.

    The result is kept for the next call, until `forget_logs`.
    """
    files = list(dict.fromkeys(map(paths.absolute, filter(is_log, settings.demonstration_sources))))
    if not files:
        raise UsageError("demonstrations names no log, which is a CSV, Parquet or Excel file.")
    function: Any = settings.reward_function
    if function is not None:
        function = references.load(function, "reward_function")
    columns, bounds = settings.log_columns, settings.action_bounds or ()
    key = [*map(_version, files)], repr(columns), repr(bounds), [*measured], function
    if not _latest or _latest[0][0] != key:
        forget_logs()
        _latest.append((key, _read(files, columns, measured, bounds, function)))
    log = _latest[0][1]
    return log._replace(measured=dict(log.measured), notices=list(log.notices))


def forget_logs() -> None:
    _latest.clear()


def _version(path: Path) -> tuple[Any, ...]:
    try:
        status = path.stat()
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(
    files: Sequence[Path],
    columns: Mapping[str, Any] | None,
    measured: Sequence[str],
    action_bounds: Sequence[Sequence[float]],
    function: Callable[..., Any] | None,
) -> Log:
    notices: list[str] = []
    if columns and function is not None and "reward" in columns:
        notices.append(
            f'reward_function gives the rewards, so the column "{columns["reward"]}" is not read.'
        )
        columns = {key: x for key, x in columns.items() if key != "reward"}
    sheets: list[Samples] = []
    for path in files:
        sheets += read_samples(path, columns, measured, notices)
        cells = sum(len(x.lines) * len(x.values) for x in sheets)
        what = "cells in the used columns, with the files before it"
        formats.refuse_beyond(sheets[-1].name, cells, formats.MOST_CELLS, what)
    assert columns is not None
    for name in [x.unused_time for x in sheets if x.unused_time][:1]:
        notices.append(
            'log_columns names no "time", so the rows are taken in the order of the file, and gaps '
            f'are not found. To change that, add "time": "{name}".'
        )
    rows = Rows(sheets, columns, action_bounds)
    ordered = (
        order.in_order_of_time(rows, notices) if "time" in columns else order.in_order_of_file(rows)
    )
    log = episodes.cut(rows, ordered, columns, measured)
    if function is not None:
        log = log._replace(reward=rewards_of(log, function))
    for array in (*log[:5], *log.measured.values()):
        if array is not None:
            array.flags.writeable = False
    return log._replace(notices=[*notices, *log.notices])
