"""Makes a model's spec from the settings and the env's spaces."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from exarl_lite import references
from exarl_lite.config.cores import CORES_BY_KIND
from exarl_lite.config.files import plain
from exarl_lite.config.sections import ModelSettings
from exarl_lite.config.values import AUTO
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.observations import Part
from exarl_lite.errors import UsageError
from exarl_lite.models.combinations import MOST_COMBINATIONS, can_be_joint, joint_options
from exarl_lite.models.request import (
    EPSILON_ACTING,
    OBSERVATION,
    Q_VALUES,
    Head,
    Network,
    axes_of,
    scoring_head,
)
from exarl_lite.models.spec import SLOTS, Encoder, LayerSpec, ModelSpec

_CLIP = 10.0
_SMALLEST_IMAGE_SIDE = 5
_SLOT_SIZES = {"joined": 4, "depth": 16}
_FEWEST_FOR_SLOTS = 8  # actions; the other layers can keep track of fewer
# (filters, kernel, stride), by the least side of the image. The first is Mnih et al. (2015).
_CONV_BY_SIDE = {
    64: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    16: ((16, 4, 2), (32, 3, 2)),
    _SMALLEST_IMAGE_SIDE: ((16, 3, 1), (16, 3, 1)),
}


def plan_model(
    settings: ModelSettings,
    env: EnvDescription,
    network: Network,
    *,
    agent: str,
    acting: str | None,
    seed: int,
    discounts: tuple[float, ...] = (),  # if there are several
    learns_model: bool = False,
    joint: bool = False,
    may_have_slots: bool = True,
) -> ModelSpec:
    if network.model:
        settings = _changed(settings, network.model)
    if all(head.constant for head in network.heads.values()):  # nothing reads the observation
        settings = ModelSettings(dense=(), conv_layers=(), normalize_observations=False)
    encoders = tuple(encoder_of(settings, part, index) for index, part in enumerate(env.parts))
    _refuse_idle_encoders(settings, env.parts, encoders)
    has_history = settings.has_memory and not settings.has_core_weights
    if learns_model or has_history:
        _refuse_encoders(settings, env.parts, encoders, agent if learns_model else "History")
    before, after = settings.dense, settings.head_dense
    if has_history:  # which must see the observation itself
        before, after = (), before + after
    custom_model = None
    if settings.custom_model is not None:
        source = references.name_of(settings.custom_model)
        options = {"source": source, "config": plain(settings.custom_model_config)}
        custom_model = LayerSpec("custom_model", "custom_model", options)
    width = sum(x.size for x in env.parts) if custom_model else env.width
    heads = {
        name: dataclasses.replace(head, shape=width) if head.shape == OBSERVATION else head
        for name, head in network.heads.items()
    }
    if discounts:
        heads[Q_VALUES] = dataclasses.replace(
            heads[Q_VALUES], shape=(len(discounts), *axes_of(heads[Q_VALUES]))
        )
    if network.dueling:
        q_values = heads.pop(Q_VALUES)
        state_value = dataclasses.replace(q_values, shape=(*axes_of(q_values)[:-1], 1))
        _refuse_repeats([*heads, "advantage", "state_value"])
        heads |= {"advantage": q_values, "state_value": state_value}
    scoring = scoring_head(acting, network.dueling)
    slots: tuple[LayerSpec, ...] = ()
    if scoring and may_have_slots and (joint or len(env.actions.sizes) == 1):
        slots = _slots(settings, axes_of(heads[scoring])[-1])
    joints = {scoring: joint_options(env.actions.sizes, acting == EPSILON_ACTING)} if joint else {}
    spec = ModelSpec(
        agent=agent,
        env=env,
        encoders=encoders,
        custom_model=custom_model,
        dense=tuple(_dense(settings, "dense", before)),
        use_prev_action=settings.use_prev_action,
        use_prev_reward=settings.use_prev_reward,
        trunk=(*_core(settings, env, slots), *_dense(settings, "head_dense", after)),
        heads={x: tuple(_head(settings, x, y, joints.get(x))) for x, y in heads.items()},
        clip=_CLIP if settings.normalize_observations else None,
        value_rescaling=network.value_rescaling,
        seed=seed,
        acting=acting,
        dueling=network.dueling,
        takes_action=network.takes_action,
        soft_clip=True,
        discounts=discounts,
        tracks_changes=learns_model or has_history,
        tracks_ranges=acting is not None,
        joint=joint,
    )
    _refuse_repeats(["note", *(layer.name for layer in spec.layers())])  # policy files use "note"
    return spec


def settings_of_spec(spec: ModelSpec) -> dict[str, Any]:
    """The settings that a warm start must take from its policy, whatever the defaults are."""

    def widths(layers: Sequence[LayerSpec], kinds: Container[str]) -> list[int]:
        return [layer.options["units"] for layer in layers if layer.kind in kinds]

    found: dict[str, Any] = {
        "dense": widths(spec.dense, ["dense"]),
        "head_dense": widths(spec.trunk, ["dense"]),
        "use_prev_action": spec.use_prev_action,
        "use_prev_reward": spec.use_prev_reward,
        "action_repeat": spec.env.action_repeat,
    }
    cores = [layer for layer in spec.trunk if layer.kind in CORES_BY_KIND]
    if cores and not spec.history:
        found["lstm_layers"] = widths(cores, [cores[0].kind])
    for layer in cores:
        options = CORES_BY_KIND[layer.kind].options.items()
        found |= {key: layer.options[option] for option, key in options if key != "model_type"}
    if spec.discounts:
        found["gamma"] = AUTO
    if can_be_joint(spec.env.actions):
        found["joint_actions"] = spec.joint
    layers = (*spec.dense, *spec.trunk)
    if activations := [x.options["activation"] for x in layers if "activation" in x.options]:
        found["activation"] = activations[-1]
        found["layer_norm"] = any(layer.kind == "layer_norm" for layer in layers)
    return found


def _changed(settings: ModelSettings, changes: Mapping[str, Any]) -> ModelSettings:
    try:
        checked = ModelSettings(**changes)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise UsageError(f"A Network's model cannot have {changes[name]!r} as {name}.") from None
    return settings.model_copy(update={name: getattr(checked, name) for name in changes})


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"The agent has a head {name}, but that name is taken. Rename it.")


def encoder_of(settings: ModelSettings, part: Part, index: int) -> Encoder:
    name = f"part_{index}_" if part.path else ""
    if settings.custom_model is not None:
        # Pixels and ids reach the user's model as they are: it may rescale or embed them.
        return Encoder(part.shape if part.is_float else None, ())
    flatten = LayerSpec("reshape", f"{name}flatten", {"shape": [part.size]})
    if part.kind == "categorical":
        return Encoder(None, ())  # one-hot
    if part.kind == "box" and settings.window_layers and len(part.shape) == 2:
        last = len(settings.window_layers) - 1
        lstms = (
            LayerSpec(
                "window_lstm", f"{name}window_lstm_{i}", {"units": units, "sequences": i < last}
            )
            for i, units in enumerate(settings.window_layers)
        )
        return Encoder(part.shape[1:], tuple(lstms))
    if part.kind == "box" and (convs := tuple(_conv(settings, part, name))):
        return Encoder((), convs)
    statistics_shape = (
        part.shape if part.kind == "box" and settings.normalize_observations else None
    )
    return Encoder(statistics_shape, () if len(part.shape) == 1 else (flatten,))


def _conv(settings: ModelSettings, part: Part, name: str) -> Iterator[LayerSpec]:
    rank = len(part.shape)
    if rank not in (2, 3, 4) or settings.conv_layers == ():
        return
    # Frame stacking puts its frames first. They, like leading channels, go last.
    leading = rank == 4 or (rank == 3 and _channels_first(settings, part.shape))
    height, width = part.shape[1:3] if leading else part.shape[:2]
    layers = settings.conv_layers
    if layers is None:
        side = min(height, width)
        if side < _SMALLEST_IMAGE_SIDE or (rank != 3 and part.dtype != "uint8"):
            return
        layers = next(layers for least, layers in _CONV_BY_SIDE.items() if side >= least)
    if leading:
        yield LayerSpec("permute", f"{name}channels_last", {"order": [2, 3, 1, 4][:rank]})
    if rank != 3:
        shape = [height, width, part.size // (height * width)]
        yield LayerSpec("reshape", f"{name}as_image", {"shape": shape})
    for i, (filters, kernel, stride) in enumerate(layers):
        if kernel > min(height, width):
            raise UsageError(
                f"conv_layers has a kernel of {kernel} in layer {i + 1}, where {part.name} is "
                f"{height} x {width}. Use smaller kernels or strides, or fewer layers."
            )
        options = {"filters": filters, "kernel": kernel, "stride": stride}
        yield LayerSpec("conv", f"{name}conv_{i}", options)
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
    yield LayerSpec("reshape", f"{name}flatten", {"shape": [math.prod((height, width, filters))]})


def _channels_first(settings: ModelSettings, shape: tuple[int, ...]) -> bool:
    if settings.image_channels != "auto":
        return settings.image_channels == "first"
    first, middle, last = shape
    if middle in (first, last):  # a square
        return first != middle
    return first < last


def _refuse_idle_encoders(
    settings: ModelSettings, parts: tuple[Part, ...], encoders: tuple[Encoder, ...]
) -> None:
    kinds = {layer.kind for encoder in encoders for layer in encoder.layers}
    for key, kind, needs in (
        ("window_layers", "window_lstm", "a 2-D Box of (time steps, features)"),
        ("conv_layers", "conv", "a Box of 2 to 4 axes"),
    ):
        if getattr(settings, key) and kind not in kinds:
            shapes = ", ".join(f"{part.name} is {part.kind} {part.shape}" for part in parts)
            raise UsageError(f"{key} needs {needs}, but {shapes}. Remove {key}.")


def _refuse_encoders(
    settings: ModelSettings, parts: tuple[Part, ...], encoders: tuple[Encoder, ...], subject: str
) -> None:
    for key in ("custom_model", "window_layers"):
        if getattr(settings, key):
            raise UsageError(f"{subject} reads the observation's own entries. Remove {key}.")
    for part, encoder in zip(parts, encoders, strict=True):
        if any(layer.kind == "conv" for layer in encoder.layers):
            raise UsageError(
                f"{subject} needs vectors, but {part.name} is an image of {part.shape}. If it is "
                "a small field of readings, set conv_layers to [], which flattens it."
            )


def _dense(settings: ModelSettings, prefix: str, widths: tuple[int, ...]) -> Iterator[LayerSpec]:
    for i, units in enumerate(widths):
        name = f"{prefix}_{i}"
        activation = {"activation": settings.activation}
        if settings.layer_norm:
            # With no bias, layer norm would pass on the direction of its input but not the size.
            yield LayerSpec(
                "dense", name, {"units": units, "activation": "linear", "random_bias": True}
            )
            yield LayerSpec("layer_norm", f"{name}_layer_norm", {})
            yield LayerSpec("activation", f"{name}_activation", activation)
        else:
            yield LayerSpec("dense", name, {"units": units, **activation})
        yield from _regularisers(settings, name)


def _core(
    settings: ModelSettings, env: EnvDescription, slots: Sequence[LayerSpec]
) -> Iterator[LayerSpec]:
    if (core := settings.core) is None:
        return
    if not core.has_weights:
        options = {option: settings.core_option(key) for option, key in core.options.items()}
        yield LayerSpec(core.kind, f"{core.kind}_0", {"observed": env.width, **options})
        return
    for i, units in enumerate(settings.lstm_layers):
        for part in core.stack or (core,):
            options = {option: settings.core_option(key) for option, key in part.options.items()}
            yield LayerSpec(part.kind, f"{part.kind}_{i}", {"units": units, **options})
            yield from _regularisers(settings, f"{part.kind}_{i}")
            yield from slots  # after the first layer, so that the others can reason about them
            slots = ()


def _slots(settings: ModelSettings, actions: int) -> tuple[LayerSpec, ...]:
    wanted = settings.core is not None and settings.core.has_slots and settings.use_prev_action
    if not wanted or not _FEWEST_FOR_SLOTS <= actions <= MOST_COMBINATIONS:
        return ()
    return (LayerSpec(SLOTS, SLOTS, {"actions": actions, **_SLOT_SIZES}),)


def _regularisers(settings: ModelSettings, name: str) -> Iterator[LayerSpec]:
    if settings.batch_norm:
        yield LayerSpec("batch_norm", f"{name}_batch_norm", {})
    if settings.dropout:
        yield LayerSpec("dropout", f"{name}_dropout", {"rate": settings.dropout})


def _head(
    settings: ModelSettings, name: str, head: Head, joint: Mapping[str, Any] | None
) -> Iterator[LayerSpec]:
    """A `joint` head is given the options of its last layer."""
    shape = axes_of(head)
    units = math.prod(shape)
    if head.members:
        options = {"units": units, "hidden": list(head.hidden), "gain": head.gain}
        options |= {"activation": settings.activation, "shape": [head.members, *shape]}
        yield LayerSpec("ensemble", name, options)
        return
    yield from _dense(settings, f"{name}_dense", head.hidden)
    if head.constant:
        yield LayerSpec("constant", name, {"units": units})
    elif joint:
        yield LayerSpec("joint", name, {"units": units, "gain": head.gain, **joint})
    else:
        yield LayerSpec("dense", name, {"units": units, "activation": "linear", "gain": head.gain})
    if len(shape) > 1:
        yield LayerSpec("reshape", f"{name}_reshape", {"shape": list(shape)})
