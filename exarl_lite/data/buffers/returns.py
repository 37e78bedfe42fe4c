"""The part of an n-step return that needs no network."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exarl_lite.trajectory import Array


class NStep(NamedTuple):
    """The return from step t is `reward + discount * V(step t + steps)`."""

    reward: Array
    discount: Array
    steps: Array  # n, or fewer near the end of what is known


def clipped(reward: Array, limit: float | None) -> Array:
    return reward if limit is None else reward.clip(-limit, limit)


def discounts_ahead(discount: Array, steps: Array, n: int) -> tuple[Array, ...]:
    """On what is earned 1 to n - 1 steps ahead. Each is 0 where the return has ended by then.

    `discount` is as for `n_step_sums`, and `steps` is what that gives.
    """
    length, carried, discounts = steps.shape[1], np.ones((), np.float32), []
    steps = steps.reshape(steps.shape + (1,) * (discount.ndim - steps.ndim))
    for k in range(1, n):
        carried = carried * discount[:, k - 1 : k - 1 + length]
        discounts.append(carried * (k < steps))
    return tuple(discounts)


def n_step_sums(reward: Array, discount: Array, valid: Array, n: int) -> NStep:
    """Inputs are (batch, length + n - 1), per transition; outputs are (batch, length).

    `discount` is 0 for a transition that terminates. It may have a last axis of discounts, which
    the sums then have too. A sum ends before the first transition that is not `valid`.
    """
    length, has_gaps = reward.shape[1] - n + 1, np.count_nonzero(valid) < valid.size
    if n == 1 and not has_gaps and discount.ndim == reward.ndim:
        return NStep(reward, discount, valid.astype(np.int32))
    widen = np.s_[..., None] if discount.ndim > reward.ndim else np.s_[...]
    shape = len(reward), length, *discount.shape[2:]
    total, carried = np.zeros(shape, np.float32), np.ones(shape, np.float32)
    going, count = valid[:, :length], np.full(shape[:2], 0 if has_gaps else n, np.int32)
    for k in range(n):
        paid, kept = reward[:, k : k + length][widen], discount[:, k : k + length]
        if has_gaps:
            going = going & valid[:, k : k + length]
            paid, kept = np.where(going[widen], paid, 0), np.where(going[widen], kept, 1)
            count += going
        total += carried * paid
        carried *= kept
    return NStep(total, carried, count)
