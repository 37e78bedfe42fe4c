"""The sizes of the rewards in replay, by which a learned model scales what it predicts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exarl_lite.data.buffers.returns import clipped
from exarl_lite.data.buffers.store import EPISODE_START, TERMINAL, StepStore
from exarl_lite.learning.replicas import Replicas
from exarl_lite.trajectory import Array, Tensor

STORED_NAME = "outcome_scales"  # in a checkpoint
_LEAST_UNIT = 0.02  # of the spread


class OutcomeScales(NamedTuple):
    """The first four describe the rewards of steps that did not terminate their episode."""

    centre: Tensor = 0.0  # the median
    unit: Tensor = 1.0  # how far a usual reward is from the median
    spread: Tensor = 1.0  # the standard deviation, which rare large costs dominate
    best: Tensor = 0.0
    end_mean: Tensor = 0.0  # of the rewards of steps that did
    end_spread: Tensor = 0.0
    can_end: Tensor = 0.0  # 1 once any step has terminated
    duration_spread: Tensor = 0.0  # the root mean square of the steps' log durations
    steps: Tensor = 1.0  # how many are stored, by all learners

    def in_rewards_times(self, factor: Tensor) -> OutcomeScales:
        count = self._fields.index("can_end")
        return OutcomeScales(*(x * factor for x in self[:count]), *self[count:])


def measured(store: StepStore, limit: float | None, replicas: Replicas) -> OutcomeScales:
    """All learners call this together. Their medians are averaged. `limit` clips the rewards."""
    kind, durations = store.columns["kind"][: len(store)], store.columns.get("duration")
    rewards = clipped(store.columns["reward"][: len(store)], limit).astype(float)
    usual, ends = rewards[kind == 0], rewards[kind == TERMINAL]
    logs = np.zeros(1) if durations is None else np.log(durations[: len(store)].clip(1e-6))
    (steps,) = replicas.totals(int(np.count_nonzero(kind != EPISODE_START)))

    def mean(own: Array) -> float:
        total, count = replicas.totals(own.sum(), len(own))
        return total / max(count, 1)

    def median(own: Array) -> float:
        return mean(np.full(len(own), np.median(own) if len(own) else 0))

    centre, end_mean = median(usual), mean(ends)
    end_spread = mean((ends - end_mean) ** 2) ** 0.5
    spread = mean((usual - mean(usual)) ** 2) ** 0.5 or abs(centre) or end_spread or 1.0
    return OutcomeScales(
        centre,
        1.5 * median(abs(usual - centre)) + _LEAST_UNIT * spread,
        spread,
        replicas.gather(np.array(usual.max(initial=centre))).max(),
        end_mean,
        end_spread,
        mean(np.ones(len(ends))),
        mean(logs**2) ** 0.5,
        max(steps, 1),
    )
