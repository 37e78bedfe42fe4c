"""What a policy pays for moving its action, so that it does not chatter for next to no gain.

The price grows with the log of each change. So a hard switch costs little more than a moderate one,
while chatter costs at every step. Only steps that cost little pay in full, which leaves the policy
free to find its way to those, as in a swing-up. A cost is a distance from the best reward.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from keras import ops

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import NetworkOnBatch
from exarl_lite.models.forecast import scaled_bounds
from exarl_lite.trajectory import Array, Tensor

# Extras of minibatches, which have neither rewards nor next steps.
PRICE, NEXT_MEAN = "_price of a change", "_next mean"
_SETTLED_COST = 0.1  # of the usual one
_SMALL_CHANGE = 0.02  # where an action's bounds are -1 and 1. Smaller ones cost next to nothing
_BETTER_THAN_BEST = 0.05  # a share of the rewards, so that a rare bonus does not set the price


def size_of(change: Tensor) -> Tensor:
    """(..., dimensions) -> (...)."""
    return ops.mean(ops.log1p(ops.square(change / _SMALL_CHANGE)), axis=-1) / 2


def price_of(cost: Tensor, usual_cost: Tensor) -> Tensor:
    """Of a change of size 1, on steps with this `cost`."""
    low_cost = _SETTLED_COST * usual_cost + 1e-12
    return usual_cost * low_cost / (low_cost + cost)


def prices_in_round(reward: Array, goes_on: Array) -> Array:
    """For each step. One that ends its episode has no next action, and pays nothing."""
    if not goes_on.any():
        return np.zeros_like(reward)
    cost = np.maximum(np.quantile(reward[goes_on], 1 - _BETTER_THAN_BEST) - reward, 0)
    return goes_on * price_of(cost, cost[goes_on].mean())


def prices_in_batch(batch: Batch, gamma: float = 1.0, return_steps: int = 1) -> Tensor:
    """As `prices_in_round`, from a batch's own rewards. They are sums of up to `return_steps`."""
    goes_on, reward = ops.logical_and(batch.discount > 0, batch.is_valid), batch.reward
    if return_steps > 1:  # a sum is shorter before a time limit, and its discount tells by how much
        steps = (1 - batch.discount) / (1 - gamma) if gamma < 1 else float(return_steps)
        reward = reward / ops.maximum(steps, 1.0)
    rewards = ops.reshape(ops.where(goes_on, reward, ops.min(reward)), (-1,))
    best = ops.top_k(rewards, 1 + int(_BETTER_THAN_BEST * rewards.shape[0]))[0][-1]
    cost = ops.where(goes_on, ops.relu(best - reward), 0.0)
    return ops.where(goes_on, price_of(cost, batch.mean(cost)), 0.0)


def sizes_of_changes(
    policy: NetworkOnBatch, batch: Batch, next_mean: Callable[[], Tensor]
) -> Tensor:
    """(batch, time), for the policy's best actions. A batch of single steps needs `next_mean`."""
    actions = Actions(policy.spec.env.actions)
    control, bounds = Control(policy.spec.env.control, actions, ops), scaled_bounds(actions)

    def best(mean: Tensor) -> Tensor:
        is_squashed = policy.spec.acting != "gaussian"
        return (
            ops.tanh(mean) if is_squashed else ops.minimum(ops.maximum(mean, bounds[0]), bounds[1])
        )

    own = best(policy.now()["mean"])
    if control.spec.rate:
        inputs = control.split(batch.steps.observation[-1])
        return size_of((control.applied(own, inputs) - inputs.held) * inputs.is_held)
    if own.shape[1] == 1:  # twice, because the gradient reaches only the first of the two actions
        return 2 * size_of((best(next_mean()) - own) * control.reach)
    within = 1 - ops.cast(batch.steps.episode_start[:, 1:], "float32")
    return ops.pad(within * size_of((own[:, 1:] - own[:, :-1]) * control.reach), ((0, 0), (0, 1)))
