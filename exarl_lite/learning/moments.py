"""Running statistics of a stream of values, which all learners keep alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from exarl_lite.learning.replicas import ALONE, Replicas
from exarl_lite.trajectory import Array

RECURS = 16  # a value recurs once this many have been as far out on its side
# Wild values in a burst, as of a stuck sensor or of all envs at once, are few events: one in so
# many env steps counts, and so many in an update.
_STEPS_PER_EVENT, _EVENTS_PER_UPDATE = 64, 4

Bounds = tuple[Array, Array]


def _rows(pieces: Sequence[Array], width: int) -> Array:
    return np.concatenate([np.zeros((0, width)), *(x.reshape(-1, width) for x in pieces)])


class Moments:
    """Mean and variance of all values so far (Chan et al., 1979), in float64.

    Values that are `precise` use all of float64's digits, so their sum is rounded. A second pass
    corrects the mean, or a constant would seem to vary.
    """

    def __init__(self, shape: tuple[int, ...], *, precise: bool = False) -> None:
        self.count, self.precise = 0, precise
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, pieces: Sequence[Array], replicas: Replicas = ALONE) -> None:
        """With the values of all learners, each of which passes its own."""
        rows = _rows(pieces, self.mean.size)
        self._add(rows, replicas.totals(len(rows))[0], replicas)

    def _add(self, rows: Array, count: float, replicas: Replicas) -> None:
        shape = self.mean.shape
        if not count:
            return
        mean = replicas.total(rows.sum(axis=0)) / count
        if self.precise:
            mean = mean + replicas.total((rows - mean).sum(axis=0)) / count
        rows -= mean
        variance = replicas.total(np.square(rows, out=rows).sum(axis=0)) / count
        self.count += int(count)
        shift, share = mean.reshape(shape) - self.mean, count / self.count
        self.mean = self.mean + shift * share
        kept = self.variance + shift * shift * share
        self.variance = kept * (1 - share) + variance.reshape(shape) * share


class RobustMoments(Moments):
    """A few values, however large, cannot move these far. Values that recur count in full.

    It keeps each entry's most extreme values. The least extreme of those are the `usual` range,
    from which `widen` makes the bounds to which new values are clipped.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        widen: Callable[[Array, Array], Bounds],
        *,
        precise: bool = False,
    ) -> None:
        super().__init__(shape, precise=precise)
        self._widen = widen
        self.seen = 0
        self.steps_since_outlier = _STEPS_PER_EVENT  # env steps since a wild value last counted
        # (RECURS, 2, entries), most extreme first: the lowest values negated, and the highest.
        self.extremes = np.full((RECURS, 2, self.mean.size), -np.inf)
        self.moved = False  # whether the last update may have changed `usual` or `extremes`

    @property
    def usual(self) -> Bounds:
        """By entry. While there are few values, it leaves out a quarter of them on each side."""
        low, high = self.extremes[min(RECURS - 1, self.seen // 4)]
        return -low, high

    @property
    def values(self) -> Array:
        """The extremes as they came, (values, entries)."""
        held = self.extremes[: self.seen]
        return np.concatenate([-held[:, 0], held[:, 1]])

    def inherit(self) -> None:
        """The moments have come from elsewhere, without their extremes."""
        spread = 3 * np.sqrt(self.variance)
        if self.count > RECURS:
            self.extremes[:] = np.reshape([spread - self.mean, spread + self.mean], (2, -1))
            self.seen = self.count

    def update(self, pieces: Sequence[Array], replicas: Replicas = ALONE, steps: int = 0) -> None:
        """`steps` are the env steps that the values came in."""
        rows = _rows(pieces, self.mean.size)
        low, high = self.extremes[-1]
        beyond = np.count_nonzero(rows > high) or np.count_nonzero(rows < -low)
        count, any_beyond, all_steps = replicas.totals(len(rows), int(beyond), steps)
        self.steps_since_outlier += int(all_steps)
        self.moved = bool(count) and (bool(any_beyond) or self.seen <= 4 * RECURS)
        if not self.moved:
            self.seen += int(count)
            self._add(rows, count, replicas)
            return

        # The first few values are all among the extremes, so they are clipped anew as more come.
        first = self.extremes[: self.seen, 1] if self.count == self.seen <= RECURS else None
        own = _most_extreme(np.stack([-rows, rows], axis=1))
        new = _most_extreme(np.concatenate(replicas.gather(own)))
        furthest = np.maximum(self.extremes[0], new[0])
        if self.seen > RECURS:
            self._limit_outliers(new)
        self.extremes = _most_extreme(np.concatenate([self.extremes, new]))
        self.extremes[0] = furthest
        self.seen += int(count)
        bounds = self._widen(*self.usual)
        if first is not None:
            self.count, self.mean, self.variance = 0, 0 * self.mean, 0 * self.variance
            self._add(first.clip(*bounds), len(first), ALONE)
        self._add(rows.clip(*bounds), count, replicas)

    def _limit_outliers(self, new: Array) -> None:
        low, high = self._widen(*self.usual)
        if (wild := new > np.stack([-low, high])).any():
            events = min(self.steps_since_outlier // _STEPS_PER_EVENT, _EVENTS_PER_UPDATE)
            new[events:][wild[events:]] = -np.inf
            self.steps_since_outlier *= not events


def _most_extreme(values: Array) -> Array:
    """The `RECURS` highest along axis 0, in falling order. Minus infinity makes up the number."""
    padded = np.concatenate([values, np.full((RECURS, *values.shape[1:]), -np.inf)])
    return np.sort(np.partition(padded, -RECURS, axis=0)[-RECURS:], axis=0)[::-1]
