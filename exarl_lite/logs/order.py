"""Puts the rows of a plant's logs in order of time, with each sample once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.logs import spacing
from exarl_lite.logs.log import LogError
from exarl_lite.logs.rows import Rows
from exarl_lite.logs.times import TimeColumn, times_of
from exarl_lite.trajectory import Array


class History(NamedTuple):
    """The samples as the plant went through them, whatever their labels."""

    samples: Array  # positions in `Order.rows`
    goes_on: Array  # for each but the first: it is of the same run as the one before
    is_next: Array  # and no time is missing between them


class Order(NamedTuple):
    rows: Array  # the indices of the samples, with the bad ones
    is_step: Array  # for each but the first: it is the sample that follows the one before
    is_gap: Array  # or it would be, but for the time between them
    repeated: Array  # the indices of rows that are left out for this reason
    timeless: Array
    history: History


def in_order_of_file(rows: Rows) -> Order:
    is_sample = ~rows.is_summary & ~_is_outside(rows, rows.has_numbers & ~rows.is_summary)
    order, none = np.flatnonzero(is_sample), np.zeros(0, int)
    goes_on = np.diff(rows.sheet[order]) == 0
    follows = goes_on & (np.diff(rows.label[order]) == 0)
    history = History(np.arange(len(order)), goes_on, goes_on)
    return Order(order, follows, np.zeros_like(follows), none, none, history)


def in_order_of_time(rows: Rows, notices: list[str]) -> Order:
    columns = [x.time for x in rows.sheets if x.time]
    times = np.concatenate(times_of(columns, notices))
    _refuse_unknown_times(rows, columns, times)
    _add_repeated_hours(rows, columns, times)
    has_time = ~np.isnan(times)
    axis, series = _series(rows, columns, times)
    order, same = _sorted(rows, series, times)
    _refuse_conflicts(rows, order, same, times, columns)
    usual = _usual_intervals(rows, columns, times)
    order, repeated = order[~np.append(False, same)], order[1:][same]
    follows = np.diff(series[order]) == 0
    intervals, usual = np.diff(times[order]), usual[rows.sheet[order]]
    is_step = follows & spacing.is_step(intervals, usual[1:])
    _refuse_interleaved(rows, order, follows & ~is_step & (intervals < usual[1:]))
    history = _history(axis[order], times[order], usual, follows, is_step)
    # Rows of units and totals lie outside the samples, and are not worth a notice.
    is_layout = rows.is_summary | (_is_outside(rows, has_time) & ~rows.has_numbers)
    timeless = np.flatnonzero(~has_time & ~is_layout)
    return Order(order, is_step, follows & ~is_step, repeated, timeless, history)


def _history(axis: Array, times: Array, usual: Array, follows: Array, is_step: Array) -> History:
    """Labels that share a period are of several units, or each has its own clock."""
    samples = np.lexsort((times, axis))
    rank = np.empty_like(samples)
    rank[samples] = np.arange(len(samples))
    if (np.diff(rank)[is_step] != 1).any():
        return History(np.arange(len(samples)), follows, is_step)
    goes_on = np.diff(axis[samples]) == 0
    is_next = goes_on & spacing.is_step(np.diff(times[samples]), usual[samples[1:]])
    return History(samples, goes_on, is_next)


def _is_outside(rows: Rows, is_sample: Array) -> Array:
    """The few rows above a sheet's first sample and below its last."""
    outside = np.zeros(len(is_sample), bool)
    for start, stop in zip(rows.starts, rows.starts[1:], strict=False):
        if len(own := start + np.flatnonzero(is_sample[start:stop])):
            outside[start : own[0]] = own[0] - start <= 10
            outside[own[-1] + 1 : stop] = stop - own[-1] - 1 <= 10
    return outside


def _refuse_unknown_times(rows: Rows, columns: Sequence[TimeColumn], times: Array) -> None:
    for start, stop, column in zip(rows.starts, rows.starts[1:], columns, strict=False):
        unknown = np.isnan(times[start:stop]) & rows.has_numbers[start:stop]
        if np.isnan(times[start:stop]).all() or np.count_nonzero(unknown) > max(
            10, len(unknown) / 2
        ):
            index = int(np.argmax(unknown))
            raise LogError(
                rows.place(start + index),
                f'"{column.name}" has no time that can be read here ("{column.date(index)}"), nor '
                "in most other rows. Write times as in 2024-02-01 10:30:00, or as seconds",
            )
    dated = {y.has_offsets: x.name for x, y in zip(rows.sheets, columns, strict=True) if y.ends()}
    if len(dated) > 1:
        problem = f"its times have no offset from UTC, but those of {dated[True]} have one"
        raise LogError(dated[False], f"{problem}. Export all files in the same way")


def _add_repeated_hours(rows: Rows, columns: Sequence[TimeColumn], times: Array) -> None:
    """Local times after the clocks were put back become an hour later, in all files."""
    second_passes: dict[int, tuple[float, Array]] = {}  # by week
    for start, stop, column in zip(rows.starts, rows.starts[1:], columns, strict=False):

        def differ(one: int, other: int, start: int = start) -> bool:
            return any(rows.differing(np.array(start + one), np.array(start + other)).values())

        if column.kind == "date" and not column.has_offsets:
            for last, again in spacing.repeated_hours(times[start:stop], differ):
                week = round(last / (7 * 24 * spacing.HOUR))
                earlier = second_passes.get(week, (last, again[:0]))[1]
                second_passes[week] = last, np.append(earlier, start + again)
    is_dated = np.array([x.kind == "date" for x in columns])[rows.sheet]
    for _, (last, again) in sorted(second_passes.items(), reverse=True):
        is_later = is_dated & (times > last)
        is_later[again] = True
        times[is_later] += spacing.HOUR


def _series(rows: Rows, columns: Sequence[TimeColumn], times: Array) -> tuple[Array, Array]:
    """By row: its time axis, and a number for its run, which rises with the time that run began.

    Times without a date may begin anew in each file. Such files are one run only if they overlap
    and agree wherever they do.
    """
    is_dated = np.array([x.kind == "date" for x in columns])[rows.sheet]
    axis = np.where(is_dated, 0, 1)
    if len(columns) > 1 and not is_dated.all():
        order, same = _sorted(rows, axis * (rows.label.max() + 1) + rows.label, times)
        same &= ~is_dated[order[1:]] & (np.diff(rows.sheet[order]) != 0)
        if not same.any() or np.any([*rows.differing(order[:-1][same], order[1:][same]).values()]):
            axis *= rows.sheet + 1
    keys, series = np.unique(axis * (rows.label.max() + 1) + rows.label, return_inverse=True)
    first = np.full(len(keys), np.inf)
    np.fmin.at(first, series, times)
    return axis, np.argsort(np.lexsort((first, keys // (rows.label.max() + 1))))[series]


def _sorted(rows: Rows, series: Array, times: Array) -> tuple[Array, Array]:
    """The rows that have a time, and for each but the first whether the one before has the same."""
    order = np.lexsort((rows.is_bad, times, series))
    order = order[~np.isnan(times[order])]
    return order, (np.diff(series[order]) == 0) & (np.diff(times[order]) == 0)


def _refuse_conflicts(
    rows: Rows, order: Array, same: Array, times: Array, columns: Sequence[TimeColumn]
) -> None:
    one, other = order[:-1][same], order[1:][same]
    differing = rows.differing(one, other)
    conflicts = np.any([*differing.values()], axis=0)
    for pair in np.flatnonzero(conflicts)[:1]:
        name = next(name for name, x in differing.items() if x[pair])
        values, (first, second) = rows.values[name], sorted((one[pair], other[pair]))
        column, cure = columns[rows.sheet[first]], "Remove the row that is wrong"
        is_local = column.kind == "date" and not column.has_offsets
        if is_local and spacing.may_be_repeated_hour(times[one[conflicts]]).all():
            cure += ". If the clocks were put back then, export the times in UTC or with offsets"
        elif np.count_nonzero(conflicts) > len(order) / 4:
            cure = (
                "That is so for many rows. If they are of several batches or units, name the "
                'column that tells them apart as "episode" in log_columns. If the times lack their '
                "seconds or date, or there is a row for each tag, export the log again with full "
                "times and a column for each tag"
            )
        raise LogError(
            rows.place(second),
            f'it has the same time as {rows.place(first)}, but "{name}" is '
            f"{values[second]:.10g} here and {values[first]:.10g} there. {cure}",
        )


def _refuse_interleaved(rows: Rows, order: Array, is_early: Array) -> None:
    """Rows that alternate between two files would give steps that the plant never took."""
    pairs = np.flatnonzero(is_early & (np.diff(rows.sheet[order]) != 0))
    if len(pairs) >= 2 * len(rows.sheets):
        raise LogError(
            rows.place(order[pairs[0] + 1]),
            f"it comes just after {rows.place(order[pairs[0]])}, as the two files cover the same "
            "period at other times. Leave the overlap out of one. If they are of two units, name "
            'a column that tells them apart as "episode" in log_columns',
        )


def _usual_intervals(rows: Rows, columns: Sequence[TimeColumn], times: Array) -> Array:
    """By sheet. Plain numbers may be in any unit, so they are compared only with one another."""
    units = np.array(["" if x.kind == "number" else " s" for x in columns])
    usual = np.zeros(len(columns))
    for index, (start, stop) in enumerate(zip(rows.starts, rows.starts[1:], strict=False)):
        order = start + np.lexsort((times[start:stop], rows.label[start:stop]))
        intervals = np.diff(times[order])
        counts = (intervals > 0) & (np.diff(rows.label[order]) == 0)
        place = rows.place.of(order[1:][counts])
        usual[index] = spacing.usual_interval(intervals[counts], place, units[index])
    for unit in set(units.tolist()):
        alike = np.flatnonzero(units == unit).tolist()
        spacing.refuse_other_intervals([rows.sheets[i].name for i in alike], [*usual[alike]], unit)
        usual[alike] = np.where(np.isnan(usual[alike]), np.fmax.reduce(usual[alike]), usual[alike])
    return usual
