"""A policy's network as C statements, with its weights as constant arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.centring import exact_mean
from exarl_lite.models.combinations import Combinations, combined
from exarl_lite.models.history import LARGEST_CHANGE, per_usual_change, span_weights
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.cores import lru_factors
from exarl_lite.models.numpy.layers import Weights, weights_of
from exarl_lite.models.numpy.slots import HALF_COUNT, TERMS, TRACE_DECAY
from exarl_lite.models.preprocessing import PREVIOUS_BOUND
from exarl_lite.models.spec import (
    ACTING_DISCOUNT,
    CHANGE_SIZE,
    NORM_EPSILON,
    Blueprint,
    Encoder,
    LayerSpec,
)
from exarl_lite.tools.export.c_program import Program, Vector, number
from exarl_lite.tools.export.precision import part_needs_float64
from exarl_lite.trajectory import Array

_ACTIVATIONS = {"relu": "relu", "tanh": "tangent", "elu": "elu", "sigmoid": "sigmoid"}


class CNetwork:
    """It reads `reward` and `state` too. All checks come before `state` is changed."""

    def __init__(self, program: Program, blueprint: Blueprint, snapshot: Snapshot) -> None:
        self._c, self._spec = program, blueprint.spec
        self._weights = layout.views(blueprint.weights, snapshot.weights)
        self._statistics = layout.views(self._spec.statistics_layout(), snapshot.statistics)
        doubles = any(part_needs_float64(part, self._statistics) for part in self._spec.env.parts)
        self.observation_type = "double" if doubles else "float"
        self._limit = "soft_clipped" if self._spec.soft_clip else "clipped"
        self._layers: dict[str, Callable[[Vector, Weights, LayerSpec], Vector]] = {
            "dense": self._dense_layer,
            "activation": lambda x, _, layer: self._activated(x, layer.options["activation"]),
            "layer_norm": lambda x, w, layer: self._layer_norm(x, w, layer.name, ""),
            "batch_norm": self._batch_norm,
            "dropout": lambda x, *_: x,
            "reshape": lambda x, _, layer: x._replace(shape=tuple(layer.options["shape"])),
            "permute": self._permute,
            "conv": self._convolution,
            "constant": lambda _, w, layer: self._constant(w["value"], layer.name),
            "joint": lambda x, w, layer: self._dense(x, w["kernel"], w["bias"], layer.name),
            "slots": self._slots,
            "window_lstm": self._window_lstm,
            "lstm": self._lstm,
            "gru": self._gru,
            "history": self._history,
            "lru": lambda x, w, layer: self._residual_layer(x, w, layer, self._lru),
            "attention": lambda x, w, layer: self._residual_layer(x, w, layer, self._attention),
        }

    def features(self, parts: Sequence[Vector]) -> Vector:
        spec, encoded = self._spec, []
        for raw, part, encoder in zip(parts, spec.env.parts, spec.encoders, strict=True):
            encoded.append(self._chain(self._preprocessed(raw, part, encoder), encoder.layers))
        x = self._chain(self._c.joined(encoded), spec.dense)
        self._previous = self._previous_inputs()
        return self._chain(self._c.joined([x, *self._previous]), spec.trunk)

    def head(self, features: Vector, name: str) -> Vector:
        """The head as a flat vector. Picking a discount and averaging are folded into weights."""
        *hidden, last = (x for x in self._spec.heads[name] if x.kind != "reshape")
        x, shape, weights = self._chain(features, hidden), self._spec.head_shape(name), {}
        for key, values in self._weights_of(last).items():
            values = combined(values, last.options) if last.kind == "joint" else values
            values = values.reshape(*values.shape[:-1], *shape)
            if self._spec.discounts and len(shape) > 1:
                values = values.take(int(self._statistics[ACTING_DISCOUNT]), -len(shape))
            weights[key] = values.mean(axis=tuple(range(key == "kernel", values.ndim - 1)))
        y = self._layers[last.kind](x, weights, last)
        if self._spec.slots is None or name != self._spec.scoring_head:
            return y
        added = self._slot_scores(features, self._spec.slots)
        return self._c.fill(added, f"{added.at('i')} + {y.at('i')}")

    def _weights_of(self, layer: LayerSpec) -> Weights:
        return weights_of(layer.name, self._weights)

    def _chain(self, x: Vector, layers: Sequence[LayerSpec]) -> Vector:
        for layer in layers:
            x = self._layers[layer.kind](x, self._weights_of(layer), layer)
        return x

    def _constant(self, values: Array, about: str) -> Vector:
        return Vector(self._c.constant(values, about), values.shape)

    def _preprocessed(self, raw: Vector, part: Part, encoder: Encoder) -> Vector:
        c = self._c
        if part.sizes:
            return self._one_hot(raw, part.sizes, part.starts, "if (!{}) return POLICY_BAD_INPUT;")
        if encoder.statistics_shape is None:
            if self.observation_type == "float":
                return raw
            return c.fill(c.local(*part.shape), f"(float){raw.at('i')}")
        exact = exact_mean(part, self._statistics)
        mean = c.constant(exact, f"{part.name}/mean", self.observation_type)
        scale = self._constant(self._statistics[f"{part.name}/scale"], f"{part.name}/scale")
        entry = f"i % {scale.size}"
        value = f"(float)({raw.at('i')} - {mean}[{entry}]) * {scale.at(entry)}"
        if self._spec.clip is not None:
            limit = "clipped" if encoder.takes_pixels(part) else self._limit
            value = f"{limit}({value}, {number(self._spec.clip)})"
        return c.fill(c.local(*part.shape), value)

    def _one_hot(self, x: Vector, sizes: Sequence[int], starts: Sequence[int], form: str) -> Vector:
        y, offset = self._c.local(sum(sizes), zeroed=True), 0
        for entry, (size, start) in enumerate(zip(sizes, starts, strict=True)):
            call = f"one_hot({y} + {offset}, (float)({x.at(entry)} - ({start})), {size})"
            self._c.emit(form.format(call))
            offset += size
        return y

    def _previous_inputs(self) -> list[Vector]:
        """The previous action and reward as inputs. Both are zero at an episode's start."""
        c, actions, inputs = self._c, Actions(self._spec.env.actions), []
        action, bound = Vector("state->previous_action", (actions.dimensions,)), PREVIOUS_BOUND
        if self._spec.use_prev_action and actions.continuous:
            inputs.append(c.fill(c.local(action.size), f"clipped({action.at('i')}, {bound})"))
        elif self._spec.use_prev_action:
            starts = [0] * action.size
            inputs.append(
                self._one_hot(action, actions.spec.sizes, starts, "if (state->steps) {};")
            )
        if self._spec.use_prev_reward:
            scaled = f"reward * {number(self._statistics['previous_reward/scale'])}"
            inputs.append(
                c.fill(c.local(1), f"state->steps ? {self._limit}({scaled}, {bound}) : 0")
            )
        return inputs

    def _dense(self, x: Vector, kernel: Array, bias: Array | None, about: str) -> Vector:
        c, y = self._c, self._c.local(kernel.shape[1])
        weights = c.constant(kernel, f"{about}: kernel")
        offsets = "NULL" if bias is None else c.constant(bias, f"{about}: bias")
        c.call("dense", y, x, weights, offsets, x.size, y.size)
        return y

    def _activated(self, x: Vector, name: str) -> Vector:
        return x if name == "linear" else self._c.fill(x, f"{_ACTIVATIONS[name]}({x.at('i')})")

    def _dense_layer(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        y = self._dense(x, w["kernel"], w["bias"], layer.name)
        return self._activated(y, layer.options["activation"])

    def _layer_norm(self, x: Vector, w: Weights, name: str, prefix: str) -> Vector:
        c, y = self._c, self._c.local(x.size)
        gamma, beta = (c.constant(w[prefix + key], f"{name}: {key}") for key in ("gamma", "beta"))
        c.call("layer_norm", y, x, gamma, beta, x.size, number(NORM_EPSILON))
        return y

    def _batch_norm(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        factor = w["gamma"] / np.sqrt(w["moving_variance"] + NORM_EPSILON)
        mean, scale, beta = (
            self._c.constant(values, f"{layer.name}: {key}")
            for key, values in (("mean", w["moving_mean"]), ("scale", factor), ("beta", w["beta"]))
        )
        value = f"({x.at('i')} - {mean}[i]) * {scale}[i] + {beta}[i]"
        return self._c.fill(self._c.local(x.size), value)

    def _permute(self, x: Vector, _: Weights, layer: LayerSpec) -> Vector:
        order = [axis - 1 for axis in layer.options["order"]]
        shape = [x.shape[axis] for axis in order]
        terms = (
            f"i / {math.prod(shape[to + 1 :])} % {shape[to]} * {math.prod(x.shape[axis + 1 :])}"
            for to, axis in enumerate(order)
        )
        return self._c.fill(self._c.local(*shape), x.at(" + ".join(terms)))

    def _convolution(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        c, (side, stride) = self._c, (layer.options["kernel"], layer.options["stride"])
        y = c.local(*((n - side) // stride + 1 for n in x.shape[:2]), layer.options["filters"])
        weights = (c.constant(w[key], f"{layer.name}: {key}") for key in ("kernel", "bias"))
        c.call("convolution", y, x, *weights, *x.shape[1:], side, stride, *y.shape)
        return y

    def _lstm_step(self, x: Vector, h: Vector, cell: Vector, w: Weights, name: str) -> None:
        gates = self._dense(x, w["kernel"], w["bias"], name)
        recurrent = self._c.constant(w["recurrent_kernel"], f"{name}: recurrent_kernel")
        self._c.call("add_product", gates, h, recurrent, h.size, gates.size)
        self._c.call("lstm", h, cell, gates, h.size)

    def _lstm(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        h, cell = (self._c.remembered(layer.options["units"]) for _ in range(2))
        self._lstm_step(x, h, cell, w, layer.name)
        return h

    def _window_lstm(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        c, (rows, width), units = self._c, x.shape, layer.options["units"]
        h, cell = (c.local(units, zeroed=True) for _ in range(2))
        y = c.local(rows, units) if layer.options["sequences"] else h
        c.emit(f"for (int row = 0; row < {rows}; row++) {{")
        self._lstm_step(x.part(f"row * {width}", width), h, cell, w, layer.name)
        if y is not h:
            c.fill(y.part(f"row * {units}", units), h.at("i"))
        c.emit("}")
        return y

    def _gru(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        h = self._c.remembered(layer.options["units"])
        from_x = self._dense(x, w["kernel"], w["bias"][0], layer.name)
        from_h = self._dense(h, w["recurrent_kernel"], w["bias"][1], f"{layer.name}, recurrent")
        self._c.call("gru", h, from_x, from_h, h.size)
        return h

    def _history(self, x: Vector, _: Weights, layer: LayerSpec) -> Vector:
        c, observed, memory = self._c, layer.options["observed"], layer.options["memory"]
        sums, gains = span_weights(layer.options, x.size)
        last, records = c.remembered(observed), c.remembered(x.size + 1, memory)
        factors = per_usual_change(self._statistics[CHANGE_SIZE])
        factor = self._constant(factors, f"{layer.name}: per usual change")
        change = f"clipped(({x.at('i')} - {last.at('i')}) * {factor.at('i')}, {LARGEST_CHANGE}f)"
        new = c.joined([x, c.fill(c.local(1), "1")])
        c.fill(new._replace(shape=(observed,)), change)
        c.fill(last, x.at("i"))
        newest = f"state->steps ? {new.at(f'i / {memory}')} : 0"
        c.fill(records, f"i % {memory} < {memory - 1} ? {records.at('i + 1')} : {newest}")
        y, kernel = c.local(*gains.shape), c.constant(sums, f"{layer.name}: spans")
        c.emit(f"for (int row = 0; row < {len(gains)}; row++)")
        spans = sums.shape[1]
        own = y.part(f"row * {spans}"), records.part(f"row * {memory}")
        c.call("dense", *own, kernel, "NULL", memory, spans)
        gain = self._constant(gains, f"{layer.name}: gains")
        return c.joined([last, c.fill(y, f"{y.at('i')} * {gain.at('i')}")])

    def _residual_layer(
        self,
        x: Vector,
        w: Weights,
        layer: LayerSpec,
        remember: Callable[[Vector, Weights, LayerSpec], Vector],
    ) -> Vector:
        def dense(name: str, x: Vector) -> Vector:
            return self._dense(x, w[f"{name}/kernel"], w[f"{name}/bias"], f"{layer.name} {name}")

        x = dense("embed", x)
        read = dense("output", remember(self._layer_norm(x, w, layer.name, "norm/"), w, layer))
        self._c.fill(x, f"{x.at('i')} + {read.at('i')}")
        hidden = dense("expand", self._layer_norm(x, w, layer.name, "expand_norm/"))
        added = dense("contract", self._activated(hidden, "relu"))
        return self._c.fill(x, f"{x.at('i')} + {added.at('i')}")

    def _lru(self, now: Vector, w: Weights, layer: LayerSpec) -> Vector:
        c, h = self._c, self._c.remembered(2 * now.size)
        given = self._dense(now, w["input/kernel"], None, f"{layer.name} input")
        gate = self._dense(now, w["gate/kernel"], w["gate/bias"], f"{layer.name} gate")
        gate = self._activated(gate, "relu")
        c.fill(given, f"{given.at('i')} * {gate.at('i')}")
        factors = c.constant(np.concatenate(lru_factors(w)), f"{layer.name}: lambda and size")
        c.call("lru", h, given, factors, now.size)
        return h

    def _slots(self, x: Vector, w: Weights, layer: LayerSpec) -> Vector:
        c, (action, *reward) = self._c, self._previous
        actions, joined, depth = (layer.options[key] for key in ("actions", "joined", "depth"))
        taken = self.combinations(action, " * ") if self._spec.joint else action.at("i")
        taken_now = c.fill(c.local(actions), taken)
        last, count, trace = (c.remembered(actions) for _ in range(3))
        sums = c.remembered(joined + 2 * depth, actions)
        given = c.joined([x, *reward])
        written = self._dense(given, w["write/kernel"], w["write/bias"], f"{layer.name} write")
        value, slot = self._activated(written, "tanh").at(f"i / {actions}"), f"i % {actions}"
        flag = f"i < {(joined + depth) * actions} ? {taken_now.at(slot)} : {last.at(slot)}"
        c.fill(sums, f"{sums.at('i')} + {value} * ({flag})")
        c.fill(last, taken_now.at("i"))
        c.fill(count, f"{count.at('i')} + {last.at('i')}")
        c.fill(trace, f"{number(TRACE_DECAY)} * {trace.at('i')} + {last.at('i')}")
        self._slot_state = count, trace, sums.part(joined * actions, 2 * depth, actions)
        mean = f"{sums.at('i')} / fmaxf({count.at(slot)}, 1)"
        table = np.concatenate([w[f"table_{i}/kernel"] for i in range(joined)])
        y = self._dense(c.fill(c.local(joined * actions), mean), table, None, f"{layer.name} table")
        return c.fill(y, f"{y.at('i')} + {x.at('i')}")

    def _slot_scores(self, x: Vector, layer: LayerSpec) -> Vector:
        c, w, (count, trace, sums) = self._c, self._weights_of(layer), self._slot_state
        query = self._dense(x, w["query/kernel"], w["query/bias"], f"{layer.name} query")
        index = int(self._statistics[ACTING_DISCOUNT]) if self._spec.discounts else 0
        own = np.s_[..., index :: len(w["gains/bias"]) // TERMS]
        gains = self._dense(x, w["gains/kernel"][own], w["gains/bias"][own], f"{layer.name} gains")
        read, tries = c.local(count.size), count.at("i")
        c.call("dense", read, query, sums, "NULL", *sums.shape)
        mean = f"{read.at('i')} * {number(layer.options['depth'] ** -0.5)} / fmaxf({tries}, 1)"
        often, lately = f"{tries} / ({tries} + {number(HALF_COUNT)})", trace.at("i")
        terms = f"fminf({tries}, 1)", often, f"fminf({lately}, 1)", mean
        weighted = (f"{gains.at(k)} * {term}" for k, term in enumerate(terms))
        return c.fill(read, " + ".join([mean, *weighted]))

    def combinations(self, of_choices: Vector, operator: str) -> str:
        """An expression of the combination i, which joins the entries of its choices."""
        actions = Combinations(self._spec.env.actions, joint=True)
        places = zip(
            actions.actions.offsets, actions.strides, self._spec.env.actions.sizes, strict=True
        )
        return operator.join(of_choices.at(f"{x} + i / {y} % {size}") for x, y, size in places)

    def _attention(self, now: Vector, w: Weights, layer: LayerSpec) -> Vector:
        c, name, units = self._c, layer.name, now.size
        heads, span = layer.options["heads"], layer.options["memory"] + 1
        steps, depth = c.remembered(span, 2 * units), units // heads
        count = f"(state->steps < {span} ? state->steps + 1 : {span})"
        kernel = np.concatenate([w["key/kernel"], w["value/kernel"]], axis=1)
        new = self._dense(now, kernel, None, f"{name} key and value")
        older = f"sizeof(float) * {new.size} * (size_t)({count} - 1)"
        c.call("memmove", steps.part(new.size), steps, older)
        c.fill(steps._replace(shape=new.shape), new.at("i"))
        query = self._dense(now, w["query/kernel"], w["query/bias"], f"{name} query")
        read = c.local(units)
        for head in range(heads):
            start = head * depth
            own = query.part(start, depth)
            newest_first = (w[f"position/{key}"][head][..., ::-1] for key in ("kernel", "bias"))
            kernel, bias = newest_first
            logits = self._dense(own, kernel, bias, f"{name} position, head {head}")
            c.call("attend", read.part(start), logits, own, steps.part(start), count, depth, units)
        return read
