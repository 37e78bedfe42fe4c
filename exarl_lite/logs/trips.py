"""Finds the trips in a log's `terminated` column, which may stay true while the plant is down."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exarl_lite.logs.order import Order
from exarl_lite.logs.rows import Rows
from exarl_lite.trajectory import Array


class Trips(NamedTuple):
    """Each array holds positions in `Order.rows`."""

    usable: Array  # the rows at which the flag turns true, if they are good
    moved: Array  # those that are bad, but come straight after a good one
    before: Array  # that good one, for each of `moved`
    lost: Array  # the other bad ones


def find_trips(rows: Rows, order: Order, flags: Array) -> Trips:
    """`flags` has an entry for each of `order.rows`, which is 1, 0 or NaN."""
    samples, goes_on, is_next = order.history
    own, flags = order.rows[samples], flags[samples]
    label, is_true, is_good = rows.label[own], flags == 1, ~rows.is_bad[own]
    # In a row that an outage left blank, an empty flag does not mean that the plant runs again.
    known = np.flatnonzero(is_true | ((flags == 0) & rows.has_numbers[own]))
    run = np.cumsum(np.append(False, ~goes_on))
    is_trip = np.zeros(len(own), bool)
    is_trip[known[1:]] = is_true[known[1:]] & ~is_true[known[:-1]] & (np.diff(run[known]) == 0)
    same_batch = goes_on & (np.diff(label) == 0)
    if not (same_batch & is_true[1:] & is_true[:-1]).any():
        # This flag is never held, so a batch of one flagged row is no part of a shutdown.
        is_trip |= is_true & ~np.append(False, same_batch) & ~np.append(same_batch, False)
    is_step = is_next & (same_batch | rows.unlabelled[own[1:]])
    can_move = np.append(False, is_step & is_good[:-1] & ~is_true[:-1])
    moved = np.flatnonzero(is_trip & ~is_good & can_move)
    lost = is_trip & ~is_good & ~can_move
    return Trips(samples[is_trip & is_good], samples[moved], samples[moved - 1], samples[lost])
