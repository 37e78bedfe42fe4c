"""The loss of DQN and R2D2 (Kapturowski et al., 2019, section 2.3)."""

from __future__ import annotations

from typing import NamedTuple

from keras import ops

from exarl_lite.agents.batch import Batch, Networks, StepLoss
from exarl_lite.agents.dqn.algorithms import QSettings
from exarl_lite.models.keras.network import Named
from exarl_lite.models.value_rescaling import rescale, unscale
from exarl_lite.trajectory import Tensor


class QTerms(NamedTuple):
    """What an `Agent`'s loss is given. Values are in the network's units."""

    q_taken: Tensor  # (batch, time): the value of the action taken
    target: Tensor  # (batch, time): the n-step target; no gradient
    q_values: Tensor  # (batch, time, width)
    action_mask: Tensor  # (batch, time, width)


def q_loss(
    settings: QSettings, networks: Networks, batch: Batch, step_loss: StepLoss | None = None
) -> Named:
    q = networks["q"]
    q_values = q.now()["q_values"]  # (batch, time, width)
    q_taken = batch.value_of(q_values, batch.action)  # (batch, time)

    # Advantage learning (Bellemare et al., 2016) takes a share of the action's gap off the target.
    # The best action and its value stay as they are, but noise is less able to hide it.
    gap = 0.0
    if settings.advantage_learning:
        values = q.now(target=True)["q_values"]
        best = batch.value_of(values, batch.best_action(values, batch.action_mask))
        gap = settings.advantage_learning * (best - batch.value_of(values, batch.action))

    # One network chooses the action and the other values it (van Hasselt et al., 2016).
    later = q.next(target=True)["q_values"]
    selector = q.next()["q_values"] if settings.double_q else later
    bootstrap = batch.value_of(later, batch.best_action(selector, batch.next_action_mask))
    rescaled = settings.value_rescaling
    target = n_step_target(batch.reward, batch.discount, bootstrap, rescaled=rescaled) - gap

    error = target - q_taken
    if step_loss is None:
        loss = huber(error, settings.huber_delta)
    else:
        loss = step_loss(QTerms(q_taken, target, q_values, batch.action_mask))
    return {"loss": loss, "td_error": error, "q_value": q_taken}


def n_step_target(reward: Tensor, discount: Tensor, bootstrap: Tensor, *, rescaled: bool) -> Tensor:
    """reward + discount * bootstrap, where `reward` and `discount` already span the n steps.

    If the network's values are `rescaled`: h(reward + discount * h^-1(bootstrap)), as in
    Kapturowski et al. (2019), section 2.3.
    """
    if rescaled:
        return rescale(reward + discount * unscale(bootstrap, ops), ops)
    return reward + discount * bootstrap


def huber(error: Tensor, delta: float) -> Tensor:
    """Half the square of the error up to `delta`, and linear beyond."""
    size = ops.abs(error)
    return ops.where(size <= delta, 0.5 * error * error, delta * (size - 0.5 * delta))
