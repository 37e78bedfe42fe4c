"""R2D2's invertible squashing of values (Pohlen et al., 2018). `xp` is numpy or `keras.ops`."""

from __future__ import annotations

from typing import Any

from exarl_lite.trajectory import Tensor

_EPSILON = 1e-3


def rescale(x: Tensor, xp: Any) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + eps x."""
    return xp.sign(x) * (xp.sqrt(xp.abs(x) + 1) - 1) + _EPSILON * x


def unscale(y: Tensor, xp: Any) -> Tensor:
    """The inverse of h. The usual form divides by eps, and loses digits in float32."""
    k = xp.abs(y) + 1 + _EPSILON
    root = 2 * k / (xp.sqrt(1 + 4 * _EPSILON * k) + 1)
    return xp.sign(y) * (root * root - 1)
