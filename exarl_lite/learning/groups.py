"""What a train step is told of each network: its loss, its optimizer and when it learns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from exarl_lite.learning.bound_network import BoundNetwork
from exarl_lite.learning.optimizers import Adam
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.trajectory import Tensor


class LossValue(NamedTuple):
    value: Tensor  # a scalar: a mean over steps
    steps: Tensor  # how many, as a float, which is this batch's weight among the learners'
    metrics: Mapping[str, Tensor]  # scalars
    priorities: Tensor | None = None  # (batch,); from at most one group, which always learns


class TargetRule(NamedTuple):
    interval: int  # in updates of its group
    tau: float


class LossInputs(NamedTuple):
    """What a compiled loss takes as arguments, so that runs which differ in it share the code."""

    noise_key: Tensor
    coefficients: Mapping[str, Tensor]  # settings, by name


# Of all the networks, a batch, the update's number and the group's `loss_inputs`.
GroupLoss = Callable[[Mapping[str, BoundNetwork], Any, Tensor, LossInputs], LossValue]


class Group(NamedTuple):
    """A network's parameters, and how they are learned."""

    network: KerasNetwork
    adam: Adam
    learning_rate: float
    target_rule: TargetRule | None = None
    period: int = 1
    delay: int = 0  # the number of updates at the start in which it does not learn
    weight_decay: float = 0.0  # of its kernels, per unit of learning rate
    fades_in: bool = False  # see `Trainer.update`
    loss: GroupLoss | None = None  # None if this trainer does not change it
    loss_inputs: LossInputs | None = None

    @property
    def always_learns(self) -> bool:
        return self.period == 1 and not self.delay

    def runs(self, updates: int) -> int:
        """In how many of the first `updates` updates it learns."""
        return max(0, updates - self.delay) // self.period
