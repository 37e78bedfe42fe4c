"""Plays the policy in the model, from real steps, so that a gradient flows through all of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from exarl_lite.agents.model_based import limits, pessimism
from exarl_lite.agents.model_based.algorithm import MEMBERS, MODEL
from exarl_lite.agents.model_based.known_inputs import KnownInputs
from exarl_lite.agents.model_based.predictions import (
    LARGEST_OBSERVATION,
    NOISE_PER_SCALE,
    Heads,
    change_of,
    disagreement_of,
    log_noise_of,
    prediction_of,
)
from exarl_lite.backend import interface as backend
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import NetworkOnBatch, Networks
from exarl_lite.models.keras.network import Named
from exarl_lite.models.numpy.distributions import noise_near_limits
from exarl_lite.models.request import CAUTION
from exarl_lite.trajectory import Tensor

_FEWEST_ROWS = 32
# Imagined actions begin with this much more noise, which falls by e in so many real steps. It
# costs no real step, and it lets the policy leave a poor first habit.
_FIRST_NOISE, _NOISE_STEPS = 0.8, 600
_LARGEST_GRADIENT = 8.0  # of a row, as a multiple of the usual one


class Imagined(NamedTuple):
    """Tensors are (rows, steps + 1, ...), but there is no reward or discount for the last step."""

    inputs: Named  # for `apply`, from the state that `first_rows` gives
    mean: Tensor  # the policy's action before tanh
    action: Tensor
    reward: Tensor  # expected, so it includes the chance of an end
    discount: Tensor
    caution_loss: Tensor = 0.0  # one number


def first_rows(batch: Batch, tensors: Named) -> Named:
    """The rows of a batch from which the model plays: half of them, but at least 32."""
    size = batch.action.shape[0]
    rows = max(size // 2, min(size, _FEWEST_ROWS))
    return {name: x[:rows] for name, x in tensors.items()}


def imagine(settings: Any, networks: Networks, batch: Batch) -> Imagined:
    """Each row stays with one member, so the policy must suit every member's idea of the plant."""
    actor, model = networks["actor"], networks[MODEL]
    first = {name: x[:, :1] for name, x in first_rows(batch, batch.inputs).items()}
    (rows, _, width), dimensions = first["observation"].shape, batch.action.shape[-1]
    length = settings.imagined_steps + 1
    member = np.eye(MEMBERS, dtype=np.float32)[np.arange(rows) % MEMBERS, None, :, None]
    known, is_offline = known_inputs(model), settings.env is None
    first_noise = 0.0 if is_offline else _FIRST_NOISE * ops.exp(-batch.scales.steps / _NOISE_STEPS)
    spread = settings.action_noise + first_noise
    spread = spread + (known.control.noise_gain - 1) * settings.action_noise
    starts = ops.cast(first["episode_start"], "float32")
    starts = ops.concatenate([starts, ops.zeros((rows, length - 1))], axis=1)

    def step(carry: Any, given: tuple[Tensor, ...]) -> tuple[Any, Tensor]:
        observation, previous_action, actors_state, models_state = carry
        start, action_noise, noise = given
        inputs = {"observation": observation, "previous_action": previous_action}
        inputs["episode_start"] = start
        policy, actors_state = actor.apply(inputs, actors_state)
        caution = [policy[CAUTION]] if settings.limits else []
        if caution:
            action_noise = action_noise * noise_near_limits(ops.stop_gradient(caution[0]), ops)
        action = ops.tanh(policy["mean"]) + action_noise
        action = action + ops.stop_gradient(ops.clip(action, -1, 1) - action)
        heads, models_state = model.apply(inputs, models_state, action)
        change = ops.sum(member * change_of(heads), axis=2)
        following = next_observation(batch, observation, heads, change, noise)
        following = _gradient_limited(known.corrected(observation, action, following))
        doubt = [disagreement_of(heads, known.is_predicted, ops)] if is_offline else []
        seen = ops.concatenate([observation, policy["mean"], action, *caution, *doubt], axis=-1)
        return (following, action, actors_state, models_state), seen[:, 0]

    states = (first_rows(batch, network.prepared_for_loop().state) for network in (actor, model))
    carry = first["observation"], first["previous_action"], *states
    given = (
        ops.transpose(starts)[:, :, None],
        spread * batch.noise((length, rows, 1, dimensions)),
        batch.noise((length, rows, 1, width)),
    )
    seen = ops.transpose(backend.scan(step, carry, given)[1], (1, 0, 2))
    if is_offline:
        seen, disagreement = seen[..., :-1], seen[:, :-1, -1:]
    ends = [width + x * dimensions for x in range(2 + bool(settings.limits))]
    observation, mean, action, *caution = ops.split(seen, ends, axis=-1)
    previous = ops.concatenate([first["previous_action"], action[:, :-1]], axis=1)
    inputs = {"observation": observation, "previous_action": previous, "episode_start": starts}
    heads = outcome_heads(model, inputs, carry[-1])
    loss = limits.caution_loss(caution[0], heads, batch) if caution else 0.0
    reward, discount = reward_and_discount(settings, batch, heads)
    if is_offline:
        later = observation[:, 1:]
        reward -= pessimism.cost_of_doubt(model, batch, known.is_predicted, disagreement, later)
    return Imagined(inputs, mean, action, reward, discount, loss)


def known_inputs(model: NetworkOnBatch) -> KnownInputs:
    return KnownInputs(model.spec, model.statistics, ops)


def outcome_heads(model: NetworkOnBatch, inputs: Named, state: Named) -> Named:
    """The heads that tell the outcome of each step of `inputs` but the last. See `predictions`."""
    action = inputs["previous_action"]
    if not state:
        return model.apply(inputs["observation"][:, :-1], state, action[:, 1:])[0]
    return {name: x[:, 1:] for name, x in model.apply(inputs, state, action)[0].items()}


def followed_by(first: Named, observation: Tensor, action: Tensor) -> Named:
    """The inputs of one step, and then of those to which each `action` led."""
    later = {"observation": observation, "previous_action": action}
    later["episode_start"] = ops.zeros_like(action[:, :, 0], first["episode_start"].dtype)
    return {name: ops.concatenate([first[name][:, :1], x], axis=1) for name, x in later.items()}


def next_observation(
    batch: Batch, observation: Tensor, heads: Heads, change: Tensor, noise: Tensor
) -> Tensor:
    """`noise` is standard normal. The policy gains nothing by going where it seems smaller."""
    size = NOISE_PER_SCALE * ops.stop_gradient(ops.exp(log_noise_of(heads, ops)))
    following = observation + (change + size * noise) * batch.change_size
    return ops.clip(following, -LARGEST_OBSERVATION, LARGEST_OBSERVATION)


def reward_and_discount(settings: Any, batch: Batch, heads: Heads) -> tuple[Tensor, Tensor]:
    """From `outcome_heads`, averaged over the members. The reward is less the limits' penalty."""
    reward, end, end_reward, duration = (
        ops.mean(x, axis=-1) for x in prediction_of(heads, batch.scales, ops)
    )
    discount = ops.power(float(settings.gamma), ops.stop_gradient(duration))
    reward = (1 - end) * reward + end * end_reward
    if settings.limits:
        reward = reward - limits.penalty_of(limits.risk_of(heads, batch), batch)
    return reward, (1 - end) * discount


def _limited(_: Any, gradients: tuple[Tensor]) -> tuple[Tensor]:
    """In an unstable or chaotic plant, a few rows' gradients grow until they drown the rest."""
    (gradient,) = gradients
    size = ops.sqrt(ops.sum(ops.square(gradient), axis=-1, keepdims=True)) + 1e-20
    usual = ops.square(ops.mean(ops.sqrt(size)))
    return (gradient * ops.minimum(1.0, _LARGEST_GRADIENT * usual / size),)


def _gradient_limited(x: Tensor) -> Tensor:
    return backend.with_gradient(lambda x: ((x + 0,), ()), _limited)(x)[0]
