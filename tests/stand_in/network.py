"""A network's blueprint, worked out without Keras. A test holds it equal to Keras's."""

import itertools
import math

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.models import layout
from exarl_lite.models.history import span_weights
from exarl_lite.models.spec import Blueprint


def _dense(name, inputs, units, *, bias=True):
    return {f"{name}/kernel": (inputs, units)} | ({f"{name}/bias": (units,)} if bias else {})


def _vectors(name, parts, width):
    return {f"{name}/{part}": (width,) for part in parts}


class StandInNetwork:
    """It has the real network's weights and state, but no rows for the model's summary."""

    KINDS = frozenset(
        (
            *("dense", "constant", "activation", "dropout", "layer_norm", "batch_norm"),
            *("reshape", "permute", "conv", "window_lstm", "lstm", "gru", "attention", "lru"),
            *("history", "ensemble"),
        )
    )

    def __init__(self, spec):
        self.custom, self._weights, self._moving, self._state = {}, {}, {}, {}
        shapes = ((sum(part.sizes),) if part.sizes else part.shape for part in spec.env.parts)
        encoded = sum(
            self._add_all(x.layers, shape) for x, shape in zip(spec.encoders, shapes, strict=True)
        )
        action = Actions(spec.env.actions).width
        width = self._add_all(spec.dense, (encoded,))
        width += action * spec.use_prev_action + spec.use_prev_reward
        width = self._add_all(spec.trunk, (width,))
        if spec.takes_action:
            width += action + encoded * bool(self._state and not spec.history)
        for layers in spec.heads.values():
            self._add_all(layers, (width,))
        self.blueprint = Blueprint(spec, self._weights | self._moving, self._state, (), {})

    def check_same_as(self, original):
        assert self.blueprint.weights == original.weights

    def initial_weights(self):
        """Small random kernels, so that actions depend on observations and on the seed."""
        rng, shapes = np.random.default_rng(self.blueprint.spec.seed), self.blueprint.weights
        flat = np.zeros(layout.size(shapes), np.float32)
        for name, values in layout.views(shapes, flat).items():
            if name.endswith("kernel"):
                values[...] = rng.normal(
                    0, 0.3 / math.sqrt(math.prod(values.shape[:-1])), values.shape
                )
            elif name.endswith(("gamma", "variance")):
                values[...] = 1
        return flat

    def _add_all(self, layers, shape):
        """Returns the width of their output."""
        for layer in layers:
            shape = self._add(*layer, shape)
        return math.prod(shape)

    def _add(self, kind, name, options, shape):
        """Notes a layer's weights and state, and returns the shape of its output."""
        weights, width, units = self._weights, shape[-1] if shape else 1, options.get("units")
        match kind:
            case "reshape":
                return tuple(options["shape"])
            case "permute":
                return tuple(shape[axis - 1] for axis in options["order"])
            case "conv":
                side, filters = options["kernel"], options["filters"]
                weights[f"{name}/kernel"] = (side, side, width, filters)
                weights[f"{name}/bias"] = (filters,)
                return (*((x - side) // options["stride"] + 1 for x in shape[:2]), filters)
            case "dense":
                weights |= _dense(name, width, units)
            case "constant":
                weights[f"{name}/value"] = (units,)
            case "layer_norm" | "batch_norm":
                weights |= _vectors(name, ("gamma", "beta"), width)
                if kind == "batch_norm":
                    self._moving |= _vectors(name, ("moving_mean", "moving_variance"), width)
            case "lstm" | "gru" | "window_lstm":
                gates = units * (3 if kind == "gru" else 4)
                weights[f"{name}/kernel"] = (width, gates)
                weights[f"{name}/recurrent_kernel"] = (units, gates)
                weights[f"{name}/bias"] = (2, gates) if kind == "gru" else (gates,)
                pieces = {"lstm": "hc", "gru": "h", "window_lstm": ""}[kind]
                self._state |= {f"{name}_{piece}": (units,) for piece in pieces}
            case "history":
                observed, memory = options["observed"], options["memory"]
                shapes = {"last": (observed,), "begun": (1,), "records": (width + 1, memory)}
                self._state |= {f"{name}_{piece}": x for piece, x in shapes.items()}
                return (observed + span_weights(options, width)[1].size,)
            case "ensemble":
                members, widths = options["shape"][0], (width, *options["hidden"], units)
                for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
                    weights[f"{name}/kernel_{i}"] = (members, inputs, outputs)
                    weights[f"{name}/bias_{i}"] = (members, 1, outputs)
            case "attention" | "lru":
                self._add_residual_layer(kind, name, options, width)
        return (units,) if units else shape

    def _add_residual_layer(self, kind, name, options, width):
        weights, units = self._weights, options["units"]
        weights |= _dense(f"{name}/embed", width, units)
        weights |= _vectors(f"{name}/norm", ("gamma", "beta"), units)
        if kind == "attention":
            heads, memory, read = options["heads"], options["memory"], units
            for part in ("query", "key", "value"):
                weights |= _dense(f"{name}/{part}", units, units, bias=part == "query")
            weights[f"{name}/position/kernel"] = (heads, units // heads, memory + 1)
            weights[f"{name}/position/bias"] = (heads, memory + 1)
            self._state |= {f"{name}_memory": (memory, units), f"{name}_filled": (memory,)}
        else:
            read = 2 * units
            for part, inputs in (("input", units), ("gate", units), ("lambda", 1)):
                weights |= _dense(f"{name}/{part}", inputs, read, bias=part == "gate")
            self._state |= {f"{name}_{piece}": (units,) for piece in ("real", "imaginary")}
        weights |= _dense(f"{name}/output", read, units)
        weights |= _vectors(f"{name}/expand_norm", ("gamma", "beta"), units)
        weights |= _dense(f"{name}/expand", units, units) | _dense(f"{name}/contract", units, units)
