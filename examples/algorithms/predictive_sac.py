"""SAC with an auxiliary loss: the critics also predict what an action will lead to.

They predict the next observation, and a number that only the simulator knows and reports in `info`.
That teaches their memory what the plant is doing, beyond what the reward shows. The saved policy
needs neither this file nor `info`. See docs/algorithms.md.

python -m driver --config examples/reactor.json --agent examples/algorithms/predictive_sac.py:sac
"""

import dataclasses
from typing import Any

from pydantic import Field

from exarl_lite import Head, Loss, Network, built_in

SAC = built_in("SAC")
INFO_KEY = "error_kelvin"  # the reactor's true error, without the sensor's noise and delay


class PredictionSettings(SAC.settings):
    prediction_weight: float = Field(0.1, ge=0, description="The weight of the auxiliary loss.")


def networks(settings: Any, actions: Any) -> dict[str, Network]:
    """SAC's networks, with two more heads on the critic, which is given the action."""
    own = dict(SAC.networks(settings, actions))
    heads = {"change": Head("observation", hidden=(32,)), "info": Head(1, hidden=(32,))}
    own["critic"] = dataclasses.replace(own["critic"], heads={**own["critic"].heads, **heads})
    return own


def prediction_loss(settings: Any, networks: Any, batch: Any) -> dict[str, Any]:
    from keras import ops  # here, so that actor ranks, which also read this file, stay light

    heads = networks["critic"].now(batch.action)

    # Observations are scaled as the networks see them: (batch, time, width).
    change = batch.next_observation - batch.observation
    observation_error = ops.mean(ops.square(heads["change"] - change), axis=-1)

    # A value from `info` is in the env's units, so asinh keeps it small: (batch, time).
    # Some steps have no such value, such as those of a demonstration.
    target = ops.arcsinh(batch.extras[INFO_KEY])
    info_error = ops.where(batch.has(INFO_KEY), ops.square(heads["info"][:, :, 0] - target), 0.0)

    return {
        "loss": settings.prediction_weight * (observation_error + info_error),
        "observation_error": observation_error,  # any other name is a column of metrics.csv
        "info_error": info_error,
    }


def check(settings: Any) -> None:
    SAC.check(settings)
    if settings.return_steps != 1:
        raise ValueError("return_steps must be 1, so that next_observation is one step ahead.")


sac = dataclasses.replace(
    SAC,
    networks=networks,
    losses={**SAC.losses, "prediction": Loss(prediction_loss, network="critic")},
    info_keys=(INFO_KEY,),
    settings=PredictionSettings,
    defaults={"return_steps": 1},
    check=check,
)
