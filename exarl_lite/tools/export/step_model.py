"""One greedy step of a policy as a plain Keras model, for export.

It holds only Keras's own layers and ops (and the user's), so it loads without this package.
Every input `x` that has an output `next_x` is state: zero at an episode's start, then fed back.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from exarl_lite.envs.actions import Actions, Leaf
from exarl_lite.envs.control.arithmetic import Control, Inputs
from exarl_lite.envs.control.spec import half_ranges
from exarl_lite.envs.names import Entries
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.centring import exact_mean
from exarl_lite.models.forecast import Forecast
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.known_range import KnownRange, fade
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.request import Q_VALUES, VALUE
from exarl_lite.models.spec import ACTING_DISCOUNT, REWARD_SCALE, Blueprint
from exarl_lite.models.trim import Trim
from exarl_lite.models.value_rescaling import unscale
from exarl_lite.tools.export.precision import part_needs_float64
from exarl_lite.trajectory import Tensor


def step_model(network: KerasNetwork, blueprint: Blueprint, snapshot: Snapshot) -> keras.Model:
    """`blueprint` is the stored one, which gives the order of the snapshot's weights."""
    spec, actions = network.spec, Actions(network.spec.env.actions)
    weights = layout.views(blueprint.weights, snapshot.weights)
    for name, variable in (network.trainable | network.moving).items():
        variable.assign(weights[name])
    network.use_plain_layers()
    statistics = layout.views(spec.statistics_layout(), snapshot.statistics)
    inputs: Named = {}

    def add_input(name: str, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        inputs[name] = keras.Input(shape, dtype=dtype, name=name)
        return inputs[name]

    def add_part(name: str, part: Part) -> Tensor:
        exact = "float64" if part_needs_float64(part, statistics) else "float32"
        return add_input(name, part.shape, exact if part.is_float else part.dtype)

    def centred(x: Tensor, part: Part) -> Tensor:
        """As `Centring` does it."""
        if part.precise and f"{part.name}/mean" in statistics:
            exact = x.dtype if part.is_float else "float64"
            x = ops.cast(x, exact) - exact_mean(part, statistics).astype(exact)
        return ops.cast(x, "float32") if part.precise else x

    given = list(map(add_part, tensor_names(spec.env.own_parts), spec.env.own_parts))
    parts, previous = list(map(centred, given, spec.env.own_parts)), []
    known, control = KnownRange(spec, statistics), Control(spec.env.control, actions, ops)
    trim, carried = Trim(spec, statistics, known, ops), dict[str, Tensor]()
    forecast = Forecast(spec, statistics, known, ops)
    if spec.use_prev_action or forecast.size or (trim.size and trim.saturates):
        add_input("previous_action", (actions.width,))
    if spec.use_prev_action:
        previous.append(inputs["previous_action"])
    if control.spec.is_used:
        added = _control_inputs(control, actions, given, add_input)
        parts.append(control.join(added))
    distance: Tensor = known.distance(given, ops) if known.ranges else None
    if forecast.size:
        seen, in_range = [*given, *parts[len(given) :]], ops.cast(distance <= 1, "float32")
        kept = add_input("forecast", (forecast.size,))
        moved, carried["forecast"] = forecast.step(kept, seen, inputs["previous_action"], in_range)
        distance = ops.maximum(distance, moved)
    if trim.size:
        distance = 0 * parts[-1][:, 0] if distance is None else distance
        before = add_input("trim", (trim.size,)), parts[-1], inputs.get("previous_action")
        carried |= {"integrals": added.integrals, "trim": trim.updated(*before, distance)}
        parts = list(trim.shifted(parts, carried["trim"]))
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

    outputs = {f"next_{name}": piece for name, piece in (next_state | carried).items()}
    distance = 0 * running[:, 0] if distance is None else distance
    outputs["unfamiliar"] = distance > 1
    reward_scale = float(statistics[REWARD_SCALE])

    def as_return(values: Tensor) -> Tensor:
        return (unscale(values, ops) if spec.value_rescaling else values) / reward_scale

    distribution = distribution_of(spec)
    action = distribution.best(heads, mask)
    if VALUE in heads:
        outputs["value"] = heads[VALUE][:, 0] / reward_scale
    outputs |= distribution.details(heads, mask, as_return)
    if control.spec.residual:
        action = ops.clip(action, -1.0, 1.0) * fade(distance, ops)
    if "previous_action" in inputs:
        outputs["next_previous_action"] = network.preprocessing.action(action)
    if control.spec.moves_actions:
        action = control.applied(action, added)
    if control.spec.rate:
        outputs |= {"next_held_action": action, "next_is_held": ops.ones_like(added.is_held)}
    outputs = {**_for_env(actions, action), **outputs}
    return keras.Model(inputs, outputs, name="policy")


def _control_inputs(
    control: Control, actions: Actions, parts: Sequence[Tensor], add_input: Callable[..., Tensor]
) -> Inputs:
    spec, added = control.spec, Inputs(None, None, None, None, None)
    if spec.set_points:
        exact = "float64" if any(x.dtype == "float64" for x in parts) else "float32"

        def value(entry: Entries) -> Tensor:
            return ops.cast(entry.of(parts, ops), exact)

        each = [
            value(x.reading) - (np.array([x.value], exact) if x.target is None else value(x.target))
            for x in spec.set_points
        ]
        errors = ops.cast(ops.concatenate(each, axis=1), "float32")
        integrals = control.integrated(add_input("integrals", (len(each),)), errors)
        added = added._replace(errors=errors, integrals=integrals)
    if spec.rate:
        held = add_input("held_action", (actions.dimensions,))
        added = added._replace(held=held, is_held=add_input("is_held", (1,)))
    if spec.residual:
        real = "float64" if actions.need_float64 else "float32"
        base = add_input("base_action", (actions.dimensions,), real)
        base = (base - actions.affine[0].astype(real)) / half_ranges(actions).astype(real)
        added = added._replace(base=ops.clip(ops.cast(base, "float32"), -1.0, 1.0))
    return added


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
    (origin, step), bits = actions.affine, 64 if actions.need_float64 else 32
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
