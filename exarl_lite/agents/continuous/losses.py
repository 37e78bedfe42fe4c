"""The losses of SAC (Haarnoja et al., 2018) and TD3 (Fujimoto et al., 2018)."""

from __future__ import annotations

import math
from typing import Any

from keras import ops

from exarl_lite.agents.continuous.algorithms import SACSettings, TD3Settings
from exarl_lite.agents.continuous.values import values_for
from exarl_lite.learning import smoothing
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.keras.network import Named
from exarl_lite.models.numpy.distributions import LOG_SQRT_2PI
from exarl_lite.trajectory import Tensor

_ENTROPY_PER_DIMENSION = -0.5
_ENTROPY_WITH_LIMITS = -1.6  # a policy keeps as far from a limit as its noise needs
_FREE_MEAN, _SATURATION_COST = 2.5, 1e-3  # before tanh; see `td3_actor_loss`


def sac_critic_loss(settings: SACSettings, networks: Networks, batch: Batch) -> Named:
    """The target has the entropy of every step that it passes, as one-step targets in turn do."""
    actor = networks["actor"]
    action, log_prob = batch.sample(actor.next())
    values = values_for(settings)
    later = ops.min(values.of(networks["critic"].next(action, target=True)), axis=-1)
    bonus = 0.0
    if values.adds_entropy:
        later = later - _temperature(settings, networks) * log_prob
        for steps, discount in enumerate(batch.discounts_ahead, 1):
            _, passed = batch.sample(actor.ahead(steps))
            bonus -= discount * _temperature(settings, networks) * passed
    return critic_errors(settings, networks, batch, later, bonus)


def sac_actor_loss(settings: SACSettings, networks: Networks, batch: Batch) -> Named:
    action, log_prob = batch.sample(networks["actor"].now())
    value = _objective(settings, networks, batch, action)
    return {"loss": _temperature(settings, networks) * log_prob - value, "entropy": -log_prob}


def sac_temperature_loss(settings: Any, networks: Networks, batch: Batch) -> Named:
    """It falls while the entropy is above its target, and else rises."""
    log_factor = networks["temperature"].now()["log_factor"][:, :, 0]
    excess = ops.zeros_like(log_factor)
    if settings.learn_temperature:
        _, log_prob = batch.sample(networks["actor"].now())
        excess = -log_prob - target_entropy(settings, batch.action.shape[-1])
    return {"loss": log_factor * excess, "temperature": _temperature(settings, networks)}


def target_entropy(settings: Any, dimensions: int) -> float:
    if settings.target_entropy is not None:
        return settings.target_entropy
    at_first = math.log(settings.initial_noise or 1) + LOG_SQRT_2PI + 0.5
    usual = _ENTROPY_WITH_LIMITS if settings.limits else _ENTROPY_PER_DIMENSION
    return dimensions * min(usual, at_first)


def _temperature(settings: SACSettings, networks: Networks) -> Tensor:
    return settings.temperature * ops.exp(networks["temperature"].now()["log_factor"][:, :, 0])


def td3_critic_loss(settings: TD3Settings, networks: Networks, batch: Batch) -> Named:
    action = ops.tanh(networks["actor"].next(target=True)["mean"])
    if settings.target_noise:
        most = settings.target_noise_clip
        noise = ops.clip(settings.target_noise * batch.noise(action.shape), -most, most)
        action = ops.clip(action + noise, -1, 1)
    values = values_for(settings)
    later = ops.min(values.of(networks["critic"].next(action, target=True)), axis=-1)
    return critic_errors(settings, networks, batch, later)


def td3_actor_loss(settings: TD3Settings, networks: Networks, batch: Batch) -> Tensor:
    """A mean far out on the tanh would get no gradient, and so could never come back."""
    mean = networks["actor"].now()["mean"]
    value = _objective(settings, networks, batch, ops.tanh(mean))
    saturation = ops.sum(ops.square(ops.relu(ops.abs(mean) - _FREE_MEAN)), axis=-1)
    return _SATURATION_COST * saturation - value


def _objective(settings: Any, networks: Networks, batch: Batch, action: Tensor) -> Tensor:
    actor, cost = networks["actor"], 0.0
    if settings.action_smoothing:
        prices = smoothing.prices_in_batch(batch, settings.gamma, settings.return_steps)
        sizes = smoothing.sizes_of_changes(actor, batch, lambda: actor.next()["mean"])
        cost = settings.action_smoothing * prices * sizes
    return values_for(settings).objective(networks["critic"].now(action), cost)


def critic_errors(
    settings: Any, networks: Networks, batch: Batch, bootstrap: Tensor, bonus: Tensor = 0.0
) -> Named:
    values, heads = values_for(settings), networks["critic"].now(batch.action)
    origin, origins_loss = values.origin(heads, batch.reward)
    target = batch.reward + bonus + batch.discount * (bootstrap + origin) - origin
    estimates = values.of(heads)
    return {
        "loss": ops.mean(values.loss(heads, target), axis=-1) + origins_loss,
        "td_error": ops.mean(ops.abs(ops.expand_dims(target, -1) - estimates), axis=-1),
        "q_value": ops.mean(estimates, axis=-1) + origin,
    }
