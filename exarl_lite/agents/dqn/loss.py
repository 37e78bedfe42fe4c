"""The loss of DQN and R2D2 (Kapturowski et al., 2019, section 2.3)."""

from __future__ import annotations

from typing import NamedTuple

from keras import ops

from exarl_lite.agents.dqn.algorithms import QSettings
from exarl_lite.learning.batch import Batch, StepLoss
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.keras.network import Named
from exarl_lite.models.value_rescaling import rescale, unscale
from exarl_lite.trajectory import Tensor

_SMALLEST_LOSS = 1e-4  # so that a discount with nothing left to learn gets no endless weight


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
    passes = {"now": q.now(), "later": q.next(target=True)}
    if settings.advantage_learning:
        passes["now by target"] = q.now(target=True)
    if settings.double_q:
        passes["later by online"] = q.next()
    given = {name: heads["q_values"] for name, heads in passes.items()}
    given |= {"reward": batch.reward, "discount": batch.discount}
    if len(batch.reward.shape) == 2:
        return _one_discount(settings, batch, given, step_loss)
    # Each discount has values and best actions of its own.
    apart = {name: ops.unstack(x, axis=2) for name, x in given.items()}
    results = [
        _one_discount(settings, batch, dict(zip(apart, own, strict=True)), step_loss)
        for own in zip(*apart.values(), strict=True)
    ]
    return {
        "loss": _balanced([result["loss"] for result in results], batch),
        "td_error": sum(ops.abs(result["td_error"]) for result in results) / len(results),
        "q_value": results[-1]["q_value"],
    }


def _balanced(losses: list[Tensor], batch: Batch) -> Tensor:
    """Their mean, with each brought to one size: long discounts would drown the rest."""
    sizes = ops.stack([batch.mean(ops.abs(loss)) for loss in losses])
    sizes = ops.stop_gradient(sizes) + _SMALLEST_LOSS
    weights = ops.exp(ops.mean(ops.log(sizes))) / sizes
    return ops.mean(ops.stack(losses, axis=-1) * weights, axis=-1)


def _one_discount(
    settings: QSettings, batch: Batch, given: Named, step_loss: StepLoss | None
) -> Named:
    q_values = given["now"]  # (batch, time, width)
    q_taken = batch.value_of(q_values, batch.action)  # (batch, time)

    # Advantage learning (Bellemare et al., 2016) takes a share of the action's gap off the target.
    # The best action and its value stay as they are, but noise is less able to hide it.
    gap = 0.0
    if settings.advantage_learning:
        values = given["now by target"]
        best = batch.best_value(values, batch.action_mask)
        gap = settings.advantage_learning * (best - batch.value_of(values, batch.action))

    # One network chooses the action and the other values it (van Hasselt et al., 2016).
    selector = given.get("later by online", given["later"])
    bootstrap = batch.value_of(given["later"], batch.best_action(selector, batch.next_action_mask))
    rescaled = settings.value_rescaling
    target = n_step_target(given["reward"], given["discount"], bootstrap, rescaled=rescaled) - gap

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
