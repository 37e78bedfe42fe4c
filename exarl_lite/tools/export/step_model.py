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

from exarl_lite.envs.actions import Actions, Leaf
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.centring import exact_mean
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.request import Q_VALUES, VALUE
from exarl_lite.models.spec import ACTING_DISCOUNT, REWARD_SCALE, Blueprint
from exarl_lite.models.value_rescaling import unscale
from exarl_lite.tools.export.precision import actions_need_float64, part_needs_float64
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

    def add_part(name: str, part: Part) -> Tensor:
        """Adds the input, and centres it as `Centring` does."""
        exact = "float64" if part_needs_float64(part, statistics) else "float32"
        x = add_input(name, part.shape, exact if part.is_float else part.dtype)
        if not part.precise:
            return x
        if f"{part.name}/mean" in statistics:
            x = ops.cast(x, exact) - exact_mean(part, statistics).astype(exact)
        return ops.cast(x, "float32")

    parts = list(map(add_part, tensor_names(spec.env.parts), spec.env.parts))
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
    width = int(np.prod(observation[0].shape[1:]))
    running = ops.ones_like(ops.reshape(observation[0], (-1, width))[:, :1], "float32")
    heads, next_state = network.on_rows(
        observation, previous, running, state, statistics, training=False
    )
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
    outputs = {**_for_env(actions, action), **outputs}
    return keras.Model(inputs, outputs, name="policy")


def tensor_names(parts: Sequence[Part | Leaf]) -> list[str]:
    """Names that all three formats allow. A non-ASCII key is replaced by its number."""
    names: list[str] = []
    for index, part in enumerate(parts):
        name = re.sub(r"[^a-z0-9]+", "_", part.name.lower())
        if not part.name.isascii() and name.endswith("_"):
            name += str(index)
        while name in names:
            name += "_"
        names.append(name)
    return names


def _for_env(actions: Actions, action: Tensor) -> Named:
    """The action outputs, as `Actions.by_name` gives them. They have 32 bits if that is enough."""
    (origin, step), bits = actions.affine, 64 if actions_need_float64(actions) else 32
    real, whole = f"float{bits}", f"int{bits}"
    if actions.spec.low:
        largest = np.finfo(np.float32).max
        low, high = (bound.clip(-largest, largest).astype(real) for bound in actions.bounds)
        value = ops.cast(action, real) * step.astype(real) + origin.astype(real)
        value = ops.minimum(ops.maximum(value, low), high)
    else:
        value = ops.cast(action, whole) + origin.astype(whole)
    outputs = {}
    for name, leaf in zip(tensor_names(actions.leaves), actions.leaves, strict=True):
        own = value[:, leaf.entries] if leaf.path else value
        if actions.spec.low and np.dtype(leaf.dtype).kind != "f":
            own = ops.cast(ops.round(own), whole)
        outputs[name] = ops.reshape(own, (-1, *leaf.shape))
    return outputs
