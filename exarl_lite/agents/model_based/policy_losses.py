"""The losses of ModelBased's policy, of its critics, and of its trust in the model.

The policy follows the gradient of lambda-returns through the model (Heess et al., 2015; Hafner et
al., 2020). Lambda follows the trust. At 0, the policy and the critics learn as in DDPG with twin
critics, from real steps alone.
"""

from __future__ import annotations

from typing import Any

from keras import ops

from exarl_lite.agents.continuous.losses import critic_errors
from exarl_lite.agents.continuous.values import values_for
from exarl_lite.agents.model_based import limits
from exarl_lite.agents.model_based.algorithm import LARGEST_LAMBDA, MODEL
from exarl_lite.agents.model_based.imagination import (
    Imagined,
    first_rows,
    followed_by,
    imagine,
    known_inputs,
    next_observation,
    outcome_heads,
    reward_and_discount,
)
from exarl_lite.agents.model_based.predictions import change_of
from exarl_lite.backend import interface as backend
from exarl_lite.learning import smoothing
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import Networks
from exarl_lite.models.keras.network import Named
from exarl_lite.trajectory import Tensor

_FREE_MEAN, _SATURATION_COST = 2.5, 0.03  # before tanh, where a mean far out gets no gradient


def actor_loss(settings: Any, networks: Networks, batch: Batch) -> Named:
    critic, imagined = networks["critic"], imagine(settings, networks, batch)
    heads, _ = critic.apply(imagined.inputs, first_rows(batch, critic.state), imagined.action)
    values = _value(settings, heads) + _origin(settings, heads)
    returns = policy_returns(imagined, values, settings.model_lambda, _trust(networks))
    if settings.action_smoothing:
        returns = returns - _trust(networks) * _chatter_cost(settings, networks, batch, imagined)
    returns = returns / batch.scales.unit
    saturation = ops.sum(ops.square(ops.relu(ops.abs(imagined.mean) - _FREE_MEAN)), axis=(1, 2))
    weight = ops.maximum(1.0, ops.stop_gradient(ops.std(returns)) / settings.imagined_steps)
    loss = (
        ops.mean(_SATURATION_COST * weight * saturation - returns) + weight * imagined.caution_loss
    )
    return {"loss": loss + ops.zeros_like(batch.reward)}


def _chatter_cost(settings: Any, networks: Networks, batch: Batch, imagined: Imagined) -> Tensor:
    """For each rollout."""
    known, action = known_inputs(networks[MODEL]), ops.tanh(imagined.mean)
    if known.control.spec.moves_actions:
        action = known.control.applied(action, known.inputs(imagined.inputs["observation"]))
    usual_cost = batch.mean((1 - batch.terminated) * ops.relu(batch.scales.best - batch.reward))
    prices = smoothing.price_of(ops.relu(batch.scales.best - imagined.reward), usual_cost)
    sizes = smoothing.size_of(action[:, 1:] - action[:, :-1])
    reached = _reached(LARGEST_LAMBDA * imagined.discount)
    return settings.action_smoothing * ops.sum(reached * ops.stop_gradient(prices) * sizes, axis=1)


def critic_loss(settings: Any, networks: Networks, batch: Batch) -> Named:
    """The critics learn from real steps, and from imagined ones as far as the model is trusted."""
    critic, values, trust = networks["critic"], values_for(settings), _trust(networks)
    action = ops.tanh(networks["actor"].next()["mean"])
    later = ops.min(values.of(critic.next(action, target=True)), axis=-1)
    real = critic_errors(settings, networks, batch, later, -_penalty(settings, networks, batch))

    imagined, state = imagine(settings, networks, batch), first_rows(batch, critic.state)
    heads, _ = critic.apply(imagined.inputs, state, imagined.action)
    targets_heads, _ = critic.apply(imagined.inputs, state, imagined.action, target=True)
    origin = _origin(settings, heads)
    estimates = _value(settings, targets_heads) + origin
    _, targets = lambda_returns(imagined, estimates, LARGEST_LAMBDA * trust)
    targets = ops.stop_gradient(targets - origin[:, :-1])
    errors = ops.mean(values.loss({x: y[:, :-1] for x, y in heads.items()}, targets), axis=-1)
    reached = _reached(imagined.discount)
    in_model = ops.sum(reached * errors) / ops.sum(reached)
    return {"loss": (1 - batch.fresh) * real["loss"] + trust * in_model, "q_value": real["q_value"]}


def trust_loss(settings: Any, networks: Networks, batch: Batch) -> Named:
    """Finds the mix of model and critics that best predicts the values after fresh steps.

    The plant's own noise is in both errors alike, so it does not lower the model's share. Errors
    in entries of the observation that do not matter for the reward do not lower it either.
    """
    actor, model, critic = (networks[x] for x in ("actor", MODEL, "critic"))
    first, action = {name: x[:, :1] for name, x in batch.inputs.items()}, batch.action[:, :1]
    heads, _ = model.apply(first, model.state, action)

    # The real next step, and two predicted ones with opposite noise.
    change, noise = ops.mean(change_of(heads), axis=2), batch.noise(first["observation"].shape)
    predicted = (
        next_observation(batch, first["observation"], heads, change, x) for x in (noise, -noise)
    )
    exact = (known_inputs(model).corrected(first["observation"], action, x) for x in predicted)
    following = ops.concatenate([batch.next_observation[:, :1], *exact])
    inputs = followed_by(_thrice(first), following, ops.concatenate([action] * 3))
    next_action = ops.tanh(actor.apply(inputs, _thrice(actor.state))[0]["mean"][:, 1:])
    actions = ops.concatenate([inputs["previous_action"][:, 1:], next_action], axis=1)
    heads, _ = critic.apply(inputs, _thrice(critic.state), actions)
    now, later = ops.split(_value(settings, heads) + _origin(settings, heads), 2, axis=1)
    heads = outcome_heads(model, inputs, _thrice(model.state))
    reward, discount = reward_and_discount(settings, batch, heads)
    _, one, other = ops.split(reward + discount * later, 3)
    real = (batch.reward - _penalty(settings, networks, batch))[:, :1]
    real += batch.discount[:, :1] * ops.split(later, 3)[0]

    estimate = ops.split(now, 3)[0]
    by_model, by_env = (one + other) / 2 - estimate, real - estimate
    share = 1 - networks["trust"].now()["shortfall"][:, :1, 0]
    size = ops.abs(by_model) + ops.abs(by_env - by_model / 2)  # so that no step counts for much
    size = size + ops.square(ops.mean(ops.sqrt(ops.abs(by_model)))) + 1e-9
    weight, errors = batch.fresh[:, :1] / ops.square(size), by_env - share * by_model
    errors -= ops.sum(weight * errors) / (ops.sum(weight) + 1e-30)  # an offset moves no action
    errors = weight * ops.square(errors)
    return {"loss": errors + ops.zeros_like(batch.reward), "model_trust": _trust(networks)}


def policy_returns(imagined: Imagined, values: Tensor, own_lambda: float, trust: Tensor) -> Tensor:
    """What the policy raises, for each rollout.

    A low lambda would leave the later steps with no weight. So each of those adds its own return,
    by as much as gives it the weight that it has with `LARGEST_LAMBDA`. The policy then practises
    in states that only the model has reached, with gradients that stay short (Kubo et al., 2025).
    """
    share, most = own_lambda * trust, LARGEST_LAMBDA * trust
    first, targets = lambda_returns(imagined, values, share)
    if own_lambda >= LARGEST_LAMBDA:
        return first
    later = (values[:, :-1] + share * (targets - values[:, :-1]))[:, 1:]
    steps = ops.arange(later.shape[1], dtype="float32")
    weights = (most - share) * ops.power(most, steps) * _reached(imagined.discount)[:, 1:]
    return first + ops.sum(weights * later, axis=1)


def _reached(discount: Tensor) -> Tensor:
    """The discount on each step, from the first."""
    return ops.stop_gradient(
        ops.pad(ops.cumprod(discount[:, :-1], axis=1), ((0, 0), (1, 0)), "constant", 1)
    )


def lambda_returns(imagined: Imagined, values: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The first step's return, and each step's target for the value of its action.

    At each step, the return is `share` of the way from the critics' value to that target.
    """

    def step(later: Tensor, given: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        value, reward, discount = given
        target = reward + discount * later
        return value + share * (target - value), target

    in_time = tuple(map(ops.transpose, (values[:, :-1], imagined.reward, imagined.discount)))
    first, targets = backend.scan(step, values[:, -1], in_time, reverse=True)
    return first, ops.transpose(targets)


def _penalty(settings: Any, networks: Networks, batch: Batch) -> Tensor:
    """For the real steps' broken limits."""
    if not settings.limits:
        return 0.0
    return limits.real_penalty(settings, networks[MODEL].now(batch.action), batch)


def _trust(networks: Networks) -> Tensor:
    """From 0 to 1. It is 1 while the model predicts at least as well as the critics."""
    share = 1 - ops.mean(networks["trust"].now(training=False)["shortfall"])
    return ops.clip(2 * share, 0, 1)


def _value(settings: Any, heads: Named) -> Tensor:
    return ops.mean(values_for(settings).of(heads), axis=-1)


def _origin(settings: Any, heads: Named) -> Tensor:
    zeros = ops.zeros_like(heads["q1"][:, :, 0])
    return zeros + values_for(settings).origin(heads, zeros)[0]


def _thrice(tensors: Named) -> Named:
    return {name: ops.concatenate([x] * 3) for name, x in tensors.items()}
