"""Finds the episodes in replay that ran away and were not ended, as after a reactor's ignition.

Their readings and costs are so far out that they would set every scale, and leave a model no
precision where the plant should be. So they are learned from as if they had ended in a shutdown.
Replay keeps their steps, and is judged anew in each round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from exarl_lite.data.buffers.store import EPISODE_START, TERMINAL, StepStore
from exarl_lite.trajectory import Array

# A cost is a distance from the best reward. These are multiples of the worst step's in a good
# episode: where a runaway begins, what it must reach, and the most that its end may cost.
_BEGINS, _REACHES, _LARGEST_END = 10, 100, 500
_GOOD_SHARE = 0.25  # of the episodes
_FEWEST_STEPS = 5  # far out, for an episode to be lost. Fewer may be a rare cost that passes
_FALLING_STEPS, _FALL = 3, 0.98  # a cost that has fallen so often, by such a factor, is recovering
_LONGEST_HORIZON = 1000
_NO_SLOTS = np.zeros(0, int)


class Runaways(NamedTuple):
    ends: Array = _NO_SLOTS  # the first slot of each
    end_rewards: Array = np.zeros(0)
    slots: Array = _NO_SLOTS  # all of theirs, from which no sample may start

    @contextlib.contextmanager
    def ended_in(self, store: StepStore) -> Iterator[None]:
        """Inside `with`, each is a terminated episode's last step, and the rest are loose slots."""
        kind, reward, following = store.columns["kind"], store.columns["reward"], store.following
        arrays = kind, reward, following
        before = [x[self.slots] for x in arrays]
        try:
            kind[self.slots], following[self.slots] = EPISODE_START, self.slots
            kind[self.ends], reward[self.ends] = TERMINAL, self.end_rewards
            yield
        finally:
            for array, values in zip(arrays, before, strict=True):
                array[self.slots] = values


def find_runaways(store: StepStore, gamma: float) -> Runaways:
    """An episode whose cost has gone far out is lost if that cost is not falling again.

    If at least half of those episodes are lost, all count as runaways, or the few that came back
    would still set the scales. Otherwise they are disturbances, which a policy must learn to meet.
    """
    count = len(store)
    kind, reward = store.columns["kind"][:count], store.columns["reward"][:count].astype(float)
    if not (is_usual := kind == 0).any():
        return Runaways()
    best, episode = reward[is_usual].max(), _last_slots(store.following[:count])
    cost, serial = np.where(is_usual, best - reward, 0), store.serials(np.arange(count))

    def most(values: Array) -> Array:
        """Of each episode, at its last slot."""
        np.maximum.at(found := np.full(count, -np.inf), episode, values)
        return found

    lengths, worst = np.bincount(episode, is_usual, count), most(cost)
    is_long = lengths >= np.median(lengths[lengths > 0])  # unlike most that are under way
    unit = np.quantile(worst[is_long], _GOOD_SHARE, method="lower")
    if not 0 < _REACHES * unit < worst.max():
        return Runaways()
    far_from = -most(np.where(cost > _REACHES * unit, -serial, -np.inf))
    is_calm = is_usual & (cost <= _BEGINS * unit) & (serial < far_from[episode])
    calm_until = most(np.where(is_calm, serial, -np.inf))
    # An episode that starts far out is only a hard one.
    has_left = np.isfinite(far_from) & np.isfinite(calm_until)
    (slots,) = (has_left[episode] & (serial > calm_until[episode])).nonzero()
    far_steps = np.bincount(episode, cost > _REACHES * unit, count)
    is_lost = has_left & (far_steps >= _FEWEST_STEPS) & (cost > worst / 2)
    is_lost &= ~_is_falling(cost, store.following[:count])
    is_undecided = (far_steps < _FEWEST_STEPS) & (cost > _REACHES * unit)
    if not is_lost.any() or 2 * is_lost.sum() < (has_left & ~is_undecided).sum():
        return Runaways()
    (last,) = has_left.nonzero()
    ends = store.following[calm_until[last].astype(int) % store.capacity]
    totals = np.bincount(episode[slots], cost[slots], count)[last]
    # An end must not pay by sparing the policy the costs of running well.
    spared = min(np.median(reward[is_usual]), 0) / max(1 - gamma, 1 / _LONGEST_HORIZON)
    return Runaways(ends, best + spared - np.minimum(totals, _LARGEST_END * unit), slots)


def _is_falling(cost: Array, following: Array) -> Array:
    slots = np.arange(len(cost))
    before, is_linked = slots.copy(), following != slots
    before[following[is_linked]] = slots[is_linked]
    is_falling = has_fallen = cost < _FALL * cost[before]
    for _ in range(_FALLING_STEPS - 1):
        is_falling = has_fallen & is_falling[before]
    return is_falling


def _last_slots(following: Array) -> Array:
    """For each slot, the latest of its episode."""
    while not np.array_equal(further := following[following], following):
        following = further
    return following
