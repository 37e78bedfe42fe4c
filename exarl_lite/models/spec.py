"""A model as plain data. Keras and NumPy both run it, and a saved policy stores it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from exarl_lite.config.cores import HISTORY
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.observations import Part
from exarl_lite.models.request import scoring_head

CUSTOM_KINDS = ("custom_model", "custom_core")
SLOTS = "slots"
# Names of statistics.
ACTING_DISCOUNT, REWARD_SCALE = "discount/index", "reward/scale"
CHANGE_SIZE = "change/size"  # how much each entry of the scaled observation usually moves in a step
RANGE_IS_KNOWN = "range/known"  # 1 once each of the `ranged_parts` has its `low` and `high`
_MOST_RANGED_ENTRIES = 1024  # of a part. Among more, some entry would always be out of its range
FORECAST_IS_KNOWN = "forecast/known"  # likewise for the next two; see `Forecast`
FORECAST_KERNEL, FORECAST_ERROR = "forecast/kernel", "forecast/error"
_MOST_FORECAST_ENTRIES = 64
SETTLING_SPEED = "set_points/speed"  # see `Settling`
MEAN_REST = "mean_rest"  # of a precise part: what float32 rounds off its mean
# A critic with memory also gives its heads the encoders' features (Ni et al., 2022). The core's
# features are far more, so they are scaled down. Otherwise an action's effect is learned slowly.
CORE_GAIN = 0.3
NORM_EPSILON = 1e-3  # of batch norm and layer norm


class LayerSpec(NamedTuple):
    kind: str
    name: str  # unique in the model; its weights and state are named after it
    options: dict[str, Any]


class Encoder(NamedTuple):
    """How one part of the observation becomes features."""

    # The trailing axes that get a mean and scale of their own; None leaves the values alone.
    statistics_shape: tuple[int, ...] | None
    layers: tuple[LayerSpec, ...]

    def takes_pixels(self, part: Part) -> bool:
        return part.dtype == "uint8" and any(layer.kind == "conv" for layer in self.layers)


class ModelSpec(NamedTuple):
    """encoders (or custom_model) -> dense -> previous action and reward -> trunk -> heads."""

    agent: str
    env: EnvDescription
    encoders: tuple[Encoder, ...]  # one per part
    custom_model: LayerSpec | None
    dense: tuple[LayerSpec, ...]
    use_prev_action: bool
    use_prev_reward: bool
    trunk: tuple[LayerSpec, ...]  # the core's layers, then head_dense
    heads: dict[str, tuple[LayerSpec, ...]]
    clip: float | None  # bound on standardised observations
    value_rescaling: bool  # the Q head gives h(Q)
    seed: int  # of the initial weights, and of any random constants in the user's layers
    acting: str | None  # how the heads give an action; None in a network that only learns
    dueling: bool  # q_values = state_value + advantage - mean(advantage)
    takes_action: bool  # an action joins the features before the heads
    soft_clip: bool  # beyond its bound, an input grows as a logarithm instead of being clipped
    discounts: tuple[float, ...] = ()  # along the first axis of q_values, if there are several
    tracks_changes: bool = False  # the statistics include `CHANGE_SIZE`
    tracks_ranges: bool = False  # they include the range of the readings in training
    joint: bool = False  # its way to act scores each combination of choices; see `Combinations`

    def layers(self) -> Iterator[LayerSpec]:
        for encoder in self.encoders:
            yield from encoder.layers
        if self.custom_model is not None:
            yield self.custom_model
        yield from self.dense
        yield from self.trunk
        for head in self.heads.values():
            yield from head

    def head_shape(self, name: str) -> tuple[int, ...]:
        last = self.heads[name][-1].options
        return tuple(last["shape"]) if "shape" in last else (last["units"],)

    @property
    def history(self) -> LayerSpec | None:
        """Its History core, if it has one."""
        return self.trunk[0] if self.trunk and self.trunk[0].kind == HISTORY else None

    @property
    def slots(self) -> LayerSpec | None:
        """Its layer with a slot of memory for each action, if it has one."""
        return next((layer for layer in self.trunk if layer.kind == SLOTS), None)

    @property
    def scoring_head(self) -> str | None:
        return scoring_head(self.acting, self.dueling)

    @property
    def ranged_parts(self) -> dict[int, Part]:
        """By index, the parts whose range is kept: the env's Boxes, unless they are images."""
        return {
            index: part
            for index, part in enumerate(self.env.own_parts if self.tracks_ranges else ())
            if part.kind == "box" and part.size <= _MOST_RANGED_ENTRIES
            if not any(layer.kind == "conv" for layer in self.encoders[index].layers)
        }

    @property
    def forecast_parts(self) -> dict[int, Part]:
        """Those of the `ranged_parts` whose changes are checked too. See `Forecast`."""
        parts = {x: y for x, y in self.ranged_parts.items() if y.is_float and not y.precise}
        fits = sum(part.size for part in parts.values()) <= _MOST_FORECAST_ENTRIES
        return parts if fits and self.tracks_changes and self.env.actions.kind == "box" else {}

    def custom_layers(self) -> list[LayerSpec]:
        return [layer for layer in self.layers() if layer.kind in CUSTOM_KINDS]

    def uses_masks(self, statistics: Mapping[str, Any]) -> bool:
        """An env may give no mask at a reset, when everything is still legal."""
        return self.env.masks_actions or bool(statistics["action_mask/seen"])

    def statistics_layout(self) -> dict[str, tuple[int, ...]]:
        layout: dict[str, tuple[int, ...]] = dict.fromkeys(
            (REWARD_SCALE, "previous_reward/scale", "action_mask/seen"), ()
        )
        if self.discounts:
            layout[ACTING_DISCOUNT] = ()
        if self.tracks_changes:
            layout[CHANGE_SIZE] = (self.env.width,)
        for part, encoder in zip(self.env.parts, self.encoders, strict=True):
            if (shape := encoder.statistics_shape) is not None:
                layout |= {f"{part.name}/mean": shape, f"{part.name}/scale": shape}
                if part.precise:
                    layout[f"{part.name}/{MEAN_REST}"] = shape
        for part in self.ranged_parts.values():
            layout |= {RANGE_IS_KNOWN: (), f"{part.name}/low": part.shape}
            layout[f"{part.name}/high"] = part.shape
        if count := sum(part.size for part in self.forecast_parts.values()):
            inputs = count + len(self.env.actions.low) + 1
            layout |= {FORECAST_IS_KNOWN: (), FORECAST_KERNEL: (inputs, count)}
            layout[FORECAST_ERROR] = (count,)
        if set_points := self.env.control.set_points:
            layout[SETTLING_SPEED] = (len(set_points),)
        return layout


class LayerRow(NamedTuple):
    """A line of the summary. Shapes are those of one step."""

    name: str
    type: str
    input_shape: str
    output_shape: str
    parameters: int


class Blueprint(NamedTuple):
    """A spec, with the shapes and other facts that are known only once Keras has built it."""

    spec: ModelSpec
    weights: dict[str, tuple[int, ...]]  # trainable ones first
    state: dict[str, tuple[int, ...]]
    rows: tuple[LayerRow, ...]
    probes: dict[str, tuple[float, ...]]  # each custom layer's outputs for a fixed input
    presets: tuple[str, ...] = ()  # the names of the presets behind the run's defaults
