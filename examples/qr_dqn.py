"""An algorithm of your own: quantile-regression DQN (Dabney et al., 2018).

It learns each action's whole distribution of returns, as a set of quantiles, and acts on their
mean. `Algorithm` provides replay, memory, MPI, checkpoints and exports. See docs/algorithms.md.

python -m driver --agent examples/qr_dqn.py:qr_dqn --quantiles 16
"""

from typing import Any

from pydantic import BaseModel, Field

from exarl_lite import Algorithm, Head, Network


class QuantileSettings(BaseModel):
    quantiles: int = Field(32, ge=1, le=1000, description="Quantiles of each action's return.")
    kappa: float = Field(1.0, gt=0, description="Error beyond which the quantile loss is linear.")


def networks(settings: Any, actions: Any) -> dict[str, Network]:
    # "greedy_q" averages over all axes of the head but the last, so here over the quantiles.
    head = Head((settings.quantiles, actions.width), gain=0.1)
    return {"q": Network(heads={"q_values": head}, target=True, dueling=True)}


def quantile_loss(settings: Any, networks: Any, batch: Any) -> dict[str, Any]:
    from keras import ops  # imported here, because actors read this file and need no Keras

    q = networks["q"]
    taken = batch.value_of(q.now()["q_values"], batch.action)  # (batch, time, quantiles)

    # Double Q: the online network chooses the next action, and the target network values it.
    best = batch.best_action(q.next()["q_values"], batch.next_action_mask)
    later = batch.value_of(q.next(target=True)["q_values"], best)
    target = batch.reward[:, :, None] + batch.discount[:, :, None] * later

    # Equations 9 and 10 of the paper. The axes are (batch, time, quantile, target quantile).
    error = target[:, :, None, :] - taken[:, :, :, None]
    size, kappa = ops.abs(error), settings.kappa
    huber = ops.where(size <= kappa, 0.5 * error * error, kappa * (size - 0.5 * kappa))
    levels = (ops.arange(settings.quantiles, dtype="float32")[:, None] + 0.5) / settings.quantiles
    weight = ops.abs(levels - ops.cast(error < 0, "float32"))

    return {
        "loss": ops.sum(ops.mean(weight * huber, axis=3), axis=2),
        "td_error": ops.mean(error, axis=(2, 3)),  # for prioritized replay
        "q_value": ops.mean(taken, axis=2),
        "quantile_spread": ops.std(taken, axis=2),  # an extra key becomes a column of metrics.csv
    }


qr_dqn = Algorithm(
    acting="greedy_q",
    data="replay",
    networks=networks,
    losses={"q": quantile_loss},
    settings=QuantileSettings,
)
