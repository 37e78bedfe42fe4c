"""How a critic's heads stand for a value: as a number, or as shares of bins."""

from __future__ import annotations

from typing import Any

import numpy as np
from keras import ops

from exarl_lite.agents.continuous.algorithms import USUAL_REWARD, bins_of
from exarl_lite.models.keras.network import Named
from exarl_lite.trajectory import Tensor

# In units of reward_size. Below the first, bins are evenly spaced; above it, on a log scale.
_SMALL, _LEAST_RANGE, _MOST_RANGE = 0.03, 500, 10_000
_ACTORS_UNIT = 0.3
_USUAL_REWARDS_UNIT = 3
_JITTER = 0.1  # of a learned median around zero, which must not shake the value of an episode's end


class ScalarValue:
    adds_entropy = True  # to a target

    def of(self, heads: Named) -> Tensor:
        """(batch, time, critics)."""
        return ops.concatenate(_critics(heads), axis=-1)

    def loss(self, heads: Named, target: Tensor) -> Tensor:
        """(batch, time, critics)."""
        return ops.square(ops.expand_dims(target, -1) - self.of(heads))

    def origin(self, heads: Named, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The value from which the heads count, and the loss by which that is learned."""
        return 0.0, 0.0

    def objective(self, heads: Named, cost: Tensor = 0.0) -> Tensor:
        """What the actor raises, (batch, time). The `cost` comes off the value."""
        return ops.mean(self.of(heads), axis=-1) - cost


class TwoHotValue(ScalarValue):
    """A target is split between the two bins beside it, which keeps its mean (Hafner et al., 2023).

    A squared error is ruled by the largest values, such as the cost of a shutdown, and hides the
    small costs of running well. Cross-entropy is not. For the same reason the actor raises the
    value's signed square root, which has the same best action. Its entropy is then in other units
    than the rewards, so it stays out of the targets.
    """

    adds_entropy = False

    def __init__(self, count: int, reward_size: float, gamma: float, steps: int = 1) -> None:
        self._for_ever = 1 / max(1 - gamma, 1 / _MOST_RANGE)
        self._in_a_target = sum(gamma**step for step in range(steps))
        largest = max(_LEAST_RANGE, self._for_ever)
        places = np.linspace(-1, 1, count) * np.log1p(largest / _SMALL)
        centres = reward_size * _SMALL * np.sign(places) * np.expm1(np.abs(places))
        self._centres, self._size = centres.astype(np.float32), reward_size
        self._prior = -np.abs(places).astype(np.float32)  # so that far bins start with no more say
        gaps = np.diff(self._centres)
        self._below, self._above = np.append(gaps[0], gaps), np.append(gaps, gaps[-1])

    def _logits(self, heads: Named) -> Tensor:
        return ops.stack(_critics(heads), axis=2) + self._prior  # (batch, time, critics, bins)

    def origin(self, heads: Named, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Bins are fine only near zero. So where most rewards are above it, as with a bonus for
        each step, they count from the median reward earned for ever. No best action changes.
        """
        usual = heads[USUAL_REWARD][:, :, 0] * (_USUAL_REWARDS_UNIT * self._size)
        clear = ops.relu(ops.minimum(usual, 2 * (usual - _JITTER * self._size)))
        origin = ops.stop_gradient(clear) * self._for_ever
        return origin, ops.abs(reward / self._in_a_target - usual)

    def of(self, heads: Named) -> Tensor:
        return ops.sum(ops.softmax(self._logits(heads)) * self._centres, axis=-1)

    def loss(self, heads: Named, target: Tensor) -> Tensor:
        target = ops.clip(target, *self._centres[[0, -1]].tolist())
        offset = target[:, :, None, None] - self._centres
        shares = ops.relu(1 - ops.maximum(-offset / self._below, offset / self._above))
        return -ops.sum(shares * ops.log_softmax(self._logits(heads)), axis=-1)

    def objective(self, heads: Named, cost: Tensor = 0.0) -> Tensor:
        value = super().objective(heads, cost) / (_ACTORS_UNIT * self._size)
        return 2 * self._size * ops.sign(value) * (ops.sqrt(1 + ops.abs(value)) - 1)


def _critics(heads: Named) -> list[Tensor]:
    """The heads q1, q2 and so on. A variant of the agent may have added others."""
    return [x for name, x in heads.items() if name[0] == "q" and name[1:].isdigit()]


def values_for(settings: Any) -> ScalarValue:
    count = bins_of(settings)
    if count == 1:
        return ScalarValue()
    return TwoHotValue(count, settings.reward_size, settings.gamma, settings.return_steps)
