"""95% intervals of means, by Student's t."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    mean: float
    margin: float  # half the width of the mean's 95% interval; infinite for a single value

    @property
    def interval(self) -> list[float] | None:
        bounds = [self.mean - self.margin, self.mean + self.margin]
        return bounds if math.isfinite(self.margin) else None

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.mean:.4g} (one value, so no interval)"
        return f"{self.mean:.4g} +- {self.margin:.2g} (95% interval)"


def margin(deviation: Any, count: Any) -> Any:
    """Both arguments may be arrays. `count` is at least 2."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(count - 1, 0.975) * deviation / count**0.5


def estimate(values: Sequence[float]) -> Estimate:
    half = float(margin(stdev(values), len(values))) if len(values) > 1 else math.inf
    return Estimate(fmean(values), half)


def paired_difference(one: Sequence[float], other: Sequence[float]) -> Estimate:
    """Both played the same episodes, so that much of their luck cancels out."""
    return estimate([x - y for x, y in zip(one, other, strict=True)])


def is_clearly_above(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the means of two independent samples differ by more than their margins."""
    if not (one and other) or fmean(one) <= fmean(other):
        return False
    high, low = estimate(one), estimate(other)
    return high.mean - low.mean > math.hypot(high.margin, low.margin)
