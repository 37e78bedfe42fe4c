"""Advantages and value targets along rollouts, as pure functions of arrays.

Arrays are (batch, time), index t being the transition out of step t. `discount` is 0 where that
ends an episode. `values` are (batch, time + 1): the last is the bootstrap value.
"""

from __future__ import annotations

from typing import Any

from keras import ops

from exarl_lite.trajectory import Tensor


def _sum_backwards(terms: Tensor, decay: Tensor, xp: Any = ops) -> Tensor:
    """x[t] = terms[t] + decay[t] * x[t + 1], with zero beyond the end.

    Each pass doubles the steps that a sum covers, which is much faster than a compiled loop.
    """
    span = 1
    while span < terms.shape[1]:
        later, further = (xp.pad(x[:, span:], ((0, 0), (0, span))) for x in (terms, decay))
        terms, decay, span = terms + decay * later, decay * further, 2 * span
    return terms


def gae(reward: Tensor, discount: Tensor, values: Tensor, lambda_: float, xp: Any = ops) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016). `xp` may also be `numpy`."""
    td_error = reward + discount * values[:, 1:] - values[:, :-1]
    return _sum_backwards(td_error, discount * lambda_, xp)


def vtrace(
    reward: Tensor, discount: Tensor, values: Tensor, ratio: Tensor, lambda_: float
) -> tuple[Tensor, Tensor]:
    """Value targets and policy-gradient advantages (Espeholt et al., 2018).

    `ratio` is the action's probability under the learned policy over that under the acting one.
    All three of the paper's clipping thresholds are 1.
    """
    rho = ops.minimum(ratio, 1.0)
    td_error = reward + discount * values[:, 1:] - values[:, :-1]
    correction = _sum_backwards(rho * td_error, discount * lambda_ * rho)
    later = ops.concatenate([correction[:, 1:], ops.zeros_like(correction[:, :1])], axis=1)
    return values[:, :-1] + correction, rho * (td_error + discount * lambda_ * later)
