"""Cuts a log's ordered rows into episodes, and says what was left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.logs.log import Log, LogError
from exarl_lite.logs.order import Order
from exarl_lite.logs.rows import Rows
from exarl_lite.trajectory import Array


def cut(rows: Rows, order: Order, columns: Mapping[str, Any], measured: Sequence[str]) -> Log:
    """It takes the values out of `rows`, so that they are never held twice."""
    is_good = ~rows.is_bad[order.rows]
    flagged = np.zeros(len(is_good), bool)
    if "terminated" in columns:
        flagged = rows.values[columns["terminated"]][order.rows] == 1
    # A flag may stay set for as long as the plant is down.
    is_down = is_good & flagged & np.append(False, flagged[:-1] & order.is_step)
    follows = np.append(False, order.is_step & is_good[1:] & is_good[:-1] & ~flagged[:-1])
    is_alone = is_good & ~follows & ~np.append(follows[1:], False) & ~flagged
    kept = is_good & ~is_alone & ~is_down
    left_out = {
        "with a bad cell": order.rows[~is_good],
        "with no time that can be read": order.timeless,
        "with no sample just before or after": order.rows[is_alone],
        "after a termination": order.rows[is_down],
        "given twice": order.repeated,
    }
    if not kept.any():
        raise _no_steps(rows, order)
    notice = _of_left_out(rows, left_out) + _of_gaps(rows, order.rows[1:][order.is_gap])
    chosen, follows = order.rows[kept], follows[kept]
    following = np.where(np.append(follows[1:], False), np.roll(chosen, -1), chosen)
    further = {name: rows.values[name][following] for name in measured if name in rows.values}
    reward = rows.values[columns["reward"]][chosen] if "reward" in columns else None
    action = np.stack([rows.values[name][chosen] for name in columns["action"]], axis=1)
    observation = np.empty((len(columns["observation"]), len(chosen)))
    for entry, name in enumerate(columns["observation"]):
        observation[entry] = rows.values.pop(name)[chosen]
    return Log(
        observation=observation.T,
        action=action,
        reward=reward,
        episode=np.cumsum(~follows) - 1,
        terminated=flagged[kept],
        measured=further,
        place=rows.place.of(chosen),
        notices=[" ".join(notice)] if notice else [],
    )


def _of_left_out(rows: Rows, left_out: Mapping[str, Array]) -> list[str]:
    reasons = []
    for reason, own in left_out.items():
        if len(own):
            first = int(own.min())
            fault = f", where {rows.fault(first)}" if reason == "with a bad cell" else ""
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


def _no_steps(rows: Rows, order: Order) -> LogError:
    if len(bad := order.rows[rows.is_bad[order.rows]]):
        # A later one, as the first may be a row of units.
        row = int(np.sort(bad)[min(len(bad) // 2, 20)])
        return LogError(
            rows.place(row),
            f"{rows.fault(row)}. {len(bad):,} of {len(order.rows):,} rows have a bad cell, which "
            "leaves no two usable rows in succession. A used column must hold plain numbers",
        )
    return LogError(
        rows.sheets[0].name,
        "no row is followed by another of the same episode, so there is no step to learn from",
    )
