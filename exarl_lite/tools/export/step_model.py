"""One greedy step of a policy as a plain Keras model, for export.

It holds only Keras's own layers and ops (and the user's), so it loads without this package.
Every input `x` that has an output `next_x` is state: zero at an episode's start, then fed back.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.request import Q_VALUES, VALUE
from exarl_lite.models.spec import ACTING_DISCOUNT, REWARD_SCALE, Blueprint
from exarl_lite.models.value_rescaling import unscale
from exarl_lite.trajectory import Tensor


def step_model(network: KerasNetwork, blueprint: Blueprint, snapshot: Snapshot) -> keras.Model:
    """`blueprint` is the stored one, which gives the order of the snapshot's weights."""
    spec, actions = network.spec, Actions(network.spec.env.actions)
    weights = layout.views(blueprint.weights, snapshot.weights)
    for name, variable in (network.trainable | network.moving).items():
        variable.assign(weights[name])
    statistics = layout.views(spec.statistics_layout(), snapshot.statistics)
    inputs: Named = {}

    def add_input(name: str, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        inputs[name] = keras.Input(shape, dtype=dtype, name=name)
        return inputs[name]

    named = zip(input_names(spec.env.parts), spec.env.parts, strict=True)
    parts = [add_input(name, part.shape, part.dtype) for name, part in named]
    previous = []
    if spec.use_prev_action:
        previous.append(add_input("previous_action", (actions.width,)))
    if spec.use_prev_reward:
        previous.append(network.preprocessing.reward(add_input("previous_reward", ()), statistics))
    mask = (
        add_input("action_mask", (actions.choices,), "bool")
        if spec.uses_masks(statistics)
        else None
    )
    state = {name: add_input(name, shape) for name, shape in blueprint.state.items()}

    observation = network.preprocessing.observation(parts, statistics)
    running = ops.ones_like(
        ops.reshape(observation[0], (-1, _width(observation[0])))[:, :1], "float32"
    )
    heads, next_state = network.on_rows(observation, previous, running, state, training=False)
    if spec.discounts:
        heads[Q_VALUES] = heads[Q_VALUES][:, int(statistics[ACTING_DISCOUNT])]

    outputs = {f"next_{name}": piece for name, piece in next_state.items()}
    reward_scale = float(statistics[REWARD_SCALE])

    def as_return(values: Tensor) -> Tensor:
        return (unscale(values, ops) if spec.value_rescaling else values) / reward_scale

    distribution = distribution_of(spec)
    action = distribution.best(heads, mask)
    if VALUE in heads:
        outputs["value"] = heads[VALUE][:, 0] / reward_scale
    outputs |= distribution.details(heads, mask, as_return)
    if spec.use_prev_action:
        outputs["next_previous_action"] = network.preprocessing.action(action)
    outputs = {"action": _for_env(actions, action), **outputs}
    return keras.Model(inputs, outputs, name="policy")


def input_names(parts: Sequence[Part]) -> list[str]:
    """In the characters that all three formats allow. A key in another script gives its number."""
    names: list[str] = []
    for index, part in enumerate(parts):
        name = re.sub(r"[^a-z0-9]+", "_", part.name.lower())
        if not part.name.isascii() and name.endswith("_"):
            name += str(index)
        while name in names:
            name += "_"
        names.append(name)
    return names


def _width(rows: Tensor) -> int:
    return int(np.prod(rows.shape[1:]))


def _for_env(actions: Actions, action: Tensor) -> Tensor:
    """As `Actions.to_env`: float32 for a Box of floats, else int32."""
    origin, step = actions.affine
    if actions.spec.low:
        low, high = (bound.astype(np.float32) for bound in actions.bounds)
        largest = np.finfo(np.float32).max
        value = ops.cast(action, "float32") * step.astype(np.float32) + origin.astype(np.float32)
        value = ops.minimum(ops.maximum(value, low.clip(-largest)), high.clip(None, largest))
        if np.dtype(actions.spec.dtype).kind != "f":
            value = ops.cast(ops.round(value), "int32")
    else:
        value = action + origin.astype(np.int32)
    return ops.reshape(value, (-1, *actions.spec.shape))
