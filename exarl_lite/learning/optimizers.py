"""Adam, Muon and weight decay, as pure functions of a network's flat vector of parameters.

Keras's optimizers have no stateless form on TensorFlow. A test holds this Adam equal to Keras's.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.learning.bound_network import joined, split
from exarl_lite.models.layout import Layout
from exarl_lite.models.spec import SLOTS
from exarl_lite.trajectory import Array, Tensor

_BETA_1, _BETA_2 = 0.9, 0.999
_NARROWEST = 16
_ITERATIONS, _POLYNOMIAL = 4, (3.4445, -4.775, 2.0315)
_LOOK_AHEAD = 0.1  # the newest gradient's extra share in the direction
_STEP = 0.4  # root mean square of a step's entries, in learning rates
# Keras's names for offsets and gains, which can have several axes, as a GRU's bias has.
_OFFSET_OR_GAIN = re.compile(r"(^|_)(bias|beta|gamma|scale|alpha)($|_)")
# An LRU's timescales and attention's keys of distance are stored as kernels, but are tables.
_TABLES = ("/lambda/", "/position/")


class Adam(NamedTuple):
    """Kingma and Ba (2015), after the gradient's norm has been clipped."""

    epsilon: float
    max_grad_norm: float
    muon: Muon | None = None  # which takes over some of the matrices

    def step(
        self, gradient: Tensor, mean: Tensor, mean_square: Tensor, count: Tensor, rate: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For update number `count`: what to add to the weights, the new means, and the norm."""
        norm = ops.sqrt(ops.sum(gradient * gradient))
        gradient = gradient * (self.max_grad_norm / ops.maximum(norm, self.max_grad_norm))
        mean = mean + (gradient - mean) * (1 - _BETA_1)
        mean_square = mean_square + (gradient * gradient - mean_square) * (1 - _BETA_2)
        count = ops.cast(count, "float32")
        unbias = ops.sqrt(1 - ops.power(_BETA_2, count)) / (1 - ops.power(_BETA_1, count))
        change = mean * (-rate * unbias) / (ops.sqrt(mean_square) + self.epsilon)
        if self.muon is not None:
            change = self.muon.change(change, gradient, mean, rate)
        return change, mean, mean_square, norm


class Muon:
    """Jordan et al. (2024): a step along a matrix's mean gradient, with its singular values made
    about equal, so that weak directions are learned as fast as strong ones.

    It needs no state but Adam's mean. The first matrix, narrow ones, and those of the slots and
    the `outputs` are left to Adam.
    """

    def __init__(self, shapes: Layout, outputs: Collection[str]) -> None:
        self._shapes = shapes
        self._alike: dict[tuple[int, ...], list[str]] = {}  # those of one size are one operation
        for name in _matrices(shapes)[1:]:
            if min(shapes[name]) >= _NARROWEST and name.split("/")[0] not in (*outputs, SLOTS):
                self._alike.setdefault(tuple(sorted(shapes[name])), []).append(name)

    def change(self, adams: Tensor, gradient: Tensor, mean: Tensor, rate: Tensor) -> Tensor:
        """Adam's change to the weights, with Muon's in place of it for Muon's matrices."""
        changes = split(self._shapes, adams)
        directions = split(self._shapes, mean + _LOOK_AHEAD * (gradient - mean))
        for (_, longer), names in self._alike.items():
            wide = ops.stack([self._turned(name, directions[name]) for name in names])
            steps = orthogonalised(wide) * (-rate * _STEP * math.sqrt(longer))
            for name, step in zip(names, ops.unstack(steps), strict=True):
                changes[name] = self._turned(name, step)
        return joined(list(changes.values()))

    def _turned(self, name: str, x: Tensor) -> Tensor:
        rows, columns = self._shapes[name]
        return ops.transpose(x) if rows > columns else x


def orthogonalised(x: Tensor) -> Tensor:
    """Of (count, rows, columns), with no more rows than columns: by Newton-Schulz iterations."""
    a, b, c = _POLYNOMIAL
    x = x / (ops.sqrt(ops.sum(x * x, axis=(1, 2), keepdims=True)) + 1e-12)
    for _ in range(_ITERATIONS):
        square = ops.einsum("nij,nkj->nik", x, x)
        x = a * x + ops.matmul(b * square + c * ops.matmul(square, square), x)
    return x


def _matrices(shapes: Layout) -> list[str]:
    """Attention has a bias of two axes, which is no linear map."""
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and min(shape) > 1 and not name.endswith("/bias")
    ]


def decay_mask(variables: Mapping[str, keras.Variable]) -> Array:
    """For a network's flat vector: 1 for the entries that decay, and 0 for the rest."""
    decaying = [_decays(path, variable) for path, variable in variables.items()]
    sizes = [math.prod(variable.shape) for variable in variables.values()]
    return np.repeat(np.array(decaying, np.float32), sizes)


def _decays(path: str, variable: keras.Variable) -> bool:
    """A weight of the user's with an unknown name decays unless it is a vector."""
    if _OFFSET_OR_GAIN.search(variable.name) or any(table in path for table in _TABLES):
        return False
    if path.startswith(f"{SLOTS}/"):  # they would forget the actions that are seldom taken
        return False
    return len(variable.shape) > 1
