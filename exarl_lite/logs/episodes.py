"""Cuts a log's ordered rows into episodes, and says what was left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.logs.log import Log, LogError
from exarl_lite.logs.order import Order
from exarl_lite.logs.rows import Rows
from exarl_lite.logs.trips import Trips, find_trips
from exarl_lite.trajectory import Array

_BAD_CELL, _BAD_FLAG = "with a bad cell", "with a bad flag"


def cut(rows: Rows, order: Order, columns: Mapping[str, Any], measured: Sequence[str]) -> Log:
    """It takes the values out of `rows`, so that they are never held twice."""
    is_good, has_bad_flag = ~rows.is_bad[order.rows], rows.has_bad_flag[order.rows]
    flagged, terminated = np.zeros((2, len(is_good)), bool)
    trips = Trips(*np.zeros((4, 0), int))
    if "terminated" in columns:
        flags = rows.values[columns["terminated"]][order.rows]
        flagged, trips = flags == 1, find_trips(rows, order, flags)
    terminated[trips.usable] = terminated[trips.before] = True
    is_down = is_good & flagged & ~terminated
    is_usable = is_good & ~is_down
    follows = np.append(False, order.is_step & is_usable[1:] & is_usable[:-1] & ~terminated[:-1])
    is_alone = is_usable & ~follows & ~np.append(follows[1:], False) & ~terminated
    kept = is_usable & ~is_alone
    left_out = {
        _BAD_CELL: order.rows[~is_good & ~has_bad_flag],
        _BAD_FLAG: order.rows[has_bad_flag],
        "with no time that can be read": order.timeless,
        "with no sample just before or after": order.rows[is_alone],
        "after a termination": order.rows[is_down],
        "given twice": order.repeated,
    }
    if not kept.any():
        raise _no_steps(rows, order, is_down)
    notice = _of_left_out(rows, left_out) + _of_gaps(rows, order.rows[1:][order.is_gap])
    notice += _of_trips(rows, order.rows[trips.moved], order.rows[trips.lost])
    chosen, follows = order.rows[kept], follows[kept]
    following = np.where(np.append(follows[1:], False), np.roll(chosen, -1), chosen)
    further = {name: rows.values[name][following] for name in measured if name in rows.values}
    reward = rows.values[columns["reward"]][chosen] if "reward" in columns else None
    # A trip's own row may hold its penalty, or the value that broke a limit.
    before, moved = np.cumsum(kept)[trips.before] - 1, order.rows[trips.moved]
    if reward is not None:
        reward[before] += np.nan_to_num(rows.values[columns["reward"]][moved])
    for name, values in further.items():
        at_trip = rows.values[name][moved]
        values[before] = np.where(np.isnan(at_trip), values[before], at_trip)
    action = np.stack([rows.values[name][chosen] for name in columns["action"]], axis=1)
    observation = np.empty((len(columns["observation"]), len(chosen)))
    for entry, name in enumerate(columns["observation"]):
        observation[entry] = rows.values.pop(name)[chosen]
    return Log(
        observation=observation.T,
        action=action,
        reward=reward,
        episode=np.cumsum(~follows) - 1,
        terminated=terminated[kept],
        measured=further,
        place=rows.place.of(chosen),
        notices=[" ".join(notice)] if notice else [],
    )


def _of_left_out(rows: Rows, left_out: Mapping[str, Array]) -> list[str]:
    reasons = []
    for reason, own in left_out.items():
        if len(own):
            first = int(own.min())
            fault = f", where {rows.fault(first)}" if reason in (_BAD_CELL, _BAD_FLAG) else ""
            at = "at" if len(own) == 1 else "first at"
            reasons.append(f"{len(own):,} {reason} ({at} {rows.place(first)}{fault})")
    count = sum(map(len, left_out.values()))
    rows_are = "1 row is" if count == 1 else f"{count:,} rows are"
    return [f"Of the demonstrations, {rows_are} left out: {'; '.join(reasons)}."] * bool(count)


def _of_gaps(rows: Rows, after_gaps: Array) -> list[str]:
    if not len(after_gaps):
        return []
    place = rows.place(after_gaps[0])
    if len(after_gaps) == 1:
        return [f"A gap in time before {place} ends an episode."]
    return [f"{len(after_gaps):,} gaps in time each end an episode. The first is before {place}."]


def _of_trips(rows: Rows, moved: Array, lost: Array) -> list[str]:
    outcomes = {
        "the step before terminates instead": moved,
        "no step terminates, as no usable row comes just before": lost,
    }
    sentences = []
    for outcome, own in outcomes.items():
        if len(own):
            trips = "1 trip (at" if len(own) == 1 else f"{len(own):,} trips (first at"
            place = rows.place(int(own.min()))
            sentences.append(f"The row is bad at {trips} {place}), and {outcome}.")
    return sentences


def _no_steps(rows: Rows, order: Order, is_down: Array) -> LogError:
    if len(bad := order.rows[rows.is_bad[order.rows]]):
        # A later one, as the first may be a row of units.
        row = int(np.sort(bad)[min(len(bad) // 2, 20)])
        cure = "" if rows.has_bad_flag[row] else ". A used column must hold plain numbers"
        return LogError(
            rows.place(row),
            f"{rows.fault(row)}. {len(bad):,} of {len(order.rows):,} rows have a bad cell, which "
            f"leaves no two usable rows in succession{cure}",
        )
    if len(is_down) and is_down.all():
        return LogError(
            rows.sheets[0].name,
            "the terminated column is true in every row. It must be false while the plant runs",
        )
    return LogError(
        rows.sheets[0].name,
        "no row is followed by another of the same episode, so there is no step to learn from",
    )
