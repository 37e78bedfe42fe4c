"""Adam (Kingma and Ba, 2015) on one flat vector, as a pure function.

Keras's optimizers have no stateless form on TensorFlow. A test holds this equal to Keras's Adam.
"""

from __future__ import annotations

from typing import NamedTuple

from keras import ops

from exarl_lite.learning.muon import Muon
from exarl_lite.trajectory import Tensor

_BETA_1, _BETA_2 = 0.9, 0.999


class Adam(NamedTuple):
    learning_rate: float
    epsilon: float
    max_grad_norm: float
    muon: Muon | None = None  # which takes over some of the matrices

    def step(
        self,
        gradient: Tensor,
        mean: Tensor,
        mean_square: Tensor,
        count: Tensor,
        factor: Tensor = 1.0,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For update number `count`: what to add to the weights, the new means, and the norm.

        `factor` is on the learning rate.
        """
        norm = ops.sqrt(ops.sum(gradient * gradient))
        gradient = gradient * (self.max_grad_norm / ops.maximum(norm, self.max_grad_norm))
        mean = mean + (gradient - mean) * (1 - _BETA_1)
        mean_square = mean_square + (gradient * gradient - mean_square) * (1 - _BETA_2)
        count = ops.cast(count, "float32")
        unbias = ops.sqrt(1 - ops.power(_BETA_2, count)) / (1 - ops.power(_BETA_1, count))
        change = (
            mean * (-self.learning_rate * factor * unbias) / (ops.sqrt(mean_square) + self.epsilon)
        )
        if self.muon is not None:
            change = self.muon.change(change, gradient, mean, self.learning_rate * factor)
        return change, mean, mean_square, norm
