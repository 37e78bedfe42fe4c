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


def n_step_sums(reward: Array, discount: Array, valid: Array, n: int) -> NStep:
    """Inputs are (batch, length + n - 1), per transition; outputs are (batch, length).

    `discount` is 0 for a transition that terminates. `valid` is false for padding at the end.
    """
    length = reward.shape[1] - n + 1
    if np.count_nonzero(valid) < valid.size:
        reward, discount = np.where(valid, reward, 0), np.where(valid, discount, 1)
    total, carried = (x[:, :length].astype(np.float32) for x in (reward, discount))
    count = valid[:, :length].astype(np.int32)
    for k in range(1, n):
        total += carried * reward[:, k : k + length]
        carried *= discount[:, k : k + length]
        count += valid[:, k : k + length]
    return NStep(total, carried, count)
