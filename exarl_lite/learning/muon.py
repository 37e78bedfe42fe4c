"""Muon (Jordan et al., 2024), for the matrices within a flat vector.

Muon steps along a matrix's mean gradient with all its singular values made about equal, so that
weak directions are learned as fast as strong ones. It needs no state but Adam's mean.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from keras import ops

from exarl_lite.learning.passes import joined, split
from exarl_lite.models.layout import Layout
from exarl_lite.trajectory import Tensor

_NARROWEST = 16
_ITERATIONS, _POLYNOMIAL = 4, (3.4445, -4.775, 2.0315)
_LOOK_AHEAD = 0.1  # the newest gradient's extra share in the direction
_STEP = 0.4  # root mean square of a step's entries, in learning rates


def _matrices(shapes: Layout) -> list[str]:
    """Attention has a bias of two axes, which is no linear map."""
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and min(shape) > 1 and not name.endswith("/bias")
    ]


class Muon:
    """The first matrix, narrow ones and those of the `outputs` are left to Adam."""

    def __init__(self, shapes: Layout, outputs: Collection[str]) -> None:
        self._shapes = shapes
        self._alike: dict[tuple[int, ...], list[str]] = {}  # those of one size are one operation
        for name in _matrices(shapes)[1:]:
            if min(shapes[name]) >= _NARROWEST and name.split("/")[0] not in outputs:
                self._alike.setdefault(tuple(sorted(shapes[name])), []).append(name)

    def change(self, adams: Tensor, gradient: Tensor, mean: Tensor, rate: Tensor) -> Tensor:
        """Adam's change to the weights, with its own matrices' in place."""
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
