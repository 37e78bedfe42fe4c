"""Running statistics of a stream of values, which all learners keep alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from exarl_lite.learning.replicas import ALONE, Replicas
from exarl_lite.trajectory import Array

EXTREMES = 16  # kept on each side; a value counts in full once this many are as extreme
# A burst of outliers, as from a stuck sensor, must not pass for a value that recurs. So one
# outlier counts per `_STEPS_PER_EVENT` env steps, and at most `_EVENTS_PER_UPDATE` in an update.
_STEPS_PER_EVENT, _EVENTS_PER_UPDATE = 64, 4
_FIRST_VALUES = 2000
_STORED = ("count", "mean", "variance", "seen", "calm", "extremes")

Bounds = tuple[Array, Array]


def _rows(pieces: Sequence[Array], width: int) -> Array:
    if len(pieces) == 1:
        return pieces[0].astype(np.float64, order="C").reshape(-1, width)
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
        """Add the values of all learners. Each learner passes its own."""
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
    """Moments that a few outliers cannot move far, while values that recur count in full.

    Each entry's most extreme values are kept. The least extreme of those give its `usual` range,
    and `widen` makes from that range the bounds to which new values are clipped.

    The first values show only a part of the range. So among those, a burst within the bounds of
    `widen_at_first` counts in full, as when a set point first changes.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        widen: Callable[[Array, Array], Bounds],
        *,
        precise: bool = False,
        widen_at_first: Callable[[Array, Array], Bounds] | None = None,
        only_extremes: bool = False,  # are read, so the mean and variance may leave out values
    ) -> None:
        super().__init__(shape, precise=precise)
        self._widen, self._widen_at_first = widen, widen_at_first
        self._only_extremes, self.seen = only_extremes, 0
        self.steps_since_outlier = _STEPS_PER_EVENT  # since an outlier last counted
        # (EXTREMES, 2, entries), most extreme first: the lowest values negated, and the highest.
        self.extremes = np.full((EXTREMES, 2, self.mean.size), -np.inf)
        self.extremes_changed = False  # by the last update

    @property
    def usual(self) -> Bounds:
        """Each entry's range. While there are few values, a quarter on each side is left out."""
        low, high = self.extremes[min(EXTREMES - 1, self.seen // 4)]
        return -low, high

    @property
    def values(self) -> Array:
        """The extremes as they came, (values, entries)."""
        held = self.extremes[: self.seen]
        return np.concatenate([-held[:, 0], held[:, 1]])

    def estimate_extremes(self) -> None:
        """For moments from a saved policy: put the extremes at three standard deviations."""
        spread = 3 * np.sqrt(self.variance)
        if self.count > EXTREMES:
            self.extremes[:] = np.reshape([spread - self.mean, spread + self.mean], (2, -1))
            self.seen = self.count

    def update(self, pieces: Sequence[Array], replicas: Replicas = ALONE, steps: int = 0) -> None:
        """`steps` is the number of env steps that gave these values."""
        rows = _rows(pieces, self.mean.size)
        low, high = self.extremes[-1]
        beyond = np.count_nonzero(rows > high) or np.count_nonzero(rows < -low)
        count, any_beyond, all_steps = replicas.totals(len(rows), int(beyond), steps)
        self.steps_since_outlier += int(all_steps)
        self.extremes_changed = bool(count) and (bool(any_beyond) or self.seen <= 4 * EXTREMES)
        if not self.extremes_changed:
            self.seen += int(count)
            if not self._only_extremes:
                self._add(rows, count, replicas)
            return

        # The first few values are all among the extremes, so they are clipped anew as more come.
        first = self.extremes[: self.seen, 1] if self.count == self.seen <= EXTREMES else None
        rare = rows[((rows > high) | (rows < -low)).any(axis=1)]
        own = _most_extreme(np.stack([-rare, rare], axis=1))
        new = _most_extreme(np.concatenate(replicas.gather(own)))
        furthest = np.maximum(self.extremes[0], new[0])
        if self.seen > EXTREMES:
            self._limit_outliers(new)
        self.extremes = _most_extreme(np.concatenate([self.extremes, new]))
        self.extremes[0] = furthest
        self.seen += int(count)
        bounds = self._widen(*self.usual)
        if first is not None:
            self.count, self.mean, self.variance = 0, 0 * self.mean, 0 * self.variance
            self._add(first.clip(*bounds), len(first), ALONE)
        self._add(rows.clip(*bounds), count, replicas)

    def get_state(self, name: str) -> dict[str, Array]:
        values = self.count, self.mean, self.variance, self.seen, self.steps_since_outlier
        arrays = zip(_STORED, (*map(np.asarray, values), self.extremes), strict=True)
        return {f"{name}_{key}": x for key, x in arrays}

    def set_state(self, stored: Mapping[str, Array], name: str) -> None:
        count, self.mean, self.variance, seen, calm, self.extremes = (
            np.array(stored[f"{name}_{key}"]) for key in _STORED
        )
        self.count, self.seen, self.steps_since_outlier = int(count), int(seen), int(calm)

    def _limit_outliers(self, new: Array) -> None:
        low, high = self._widen(*self.usual)
        outliers = new > np.stack([-low, high])
        if self._widen_at_first is not None and self.seen < _FIRST_VALUES:
            low, high = self._widen_at_first(*self.usual)
            outliers &= (new > np.stack([-low, high])) | (new == 0)  # as a dead sensor reads
        if outliers.any():
            events = min(self.steps_since_outlier // _STEPS_PER_EVENT, _EVENTS_PER_UPDATE)
            new[events:][outliers[events:]] = -np.inf
            self.steps_since_outlier *= not events


def _most_extreme(values: Array) -> Array:
    """The `EXTREMES` highest along axis 0, in falling order and padded with minus infinity."""
    padded = np.concatenate([values, np.full((EXTREMES, *values.shape[1:]), -np.inf)])
    return np.sort(np.partition(padded, -EXTREMES, axis=0)[-EXTREMES:], axis=0)[::-1]
