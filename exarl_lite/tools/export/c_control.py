"""The C versions of `KnownRange`, `Forecast`, `Control` and `Trim`, and `policy_applied`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import FORGETTING, Control, Inputs
from exarl_lite.envs.control.spec import half_ranges
from exarl_lite.envs.names import Entries
from exarl_lite.models import trim
from exarl_lite.models.forecast import Forecast
from exarl_lite.models.known_range import KnownRange
from exarl_lite.models.spec import ModelSpec
from exarl_lite.tools.export.c_program import Program, Vector, number
from exarl_lite.trajectory import Array

_OWN = "state->previous_action"


class CControl:
    """`observe` changes nothing in `state`, because the network's checks come after it."""

    def __init__(self, c: Program, spec: ModelSpec, statistics: Mapping[str, Array]) -> None:
        self._c, self._spec, self._actions = c, spec, Actions(spec.env.actions)
        self._control, self._known = (
            Control(spec.env.control, self._actions),
            KnownRange(spec, statistics),
        )
        self._trim = trim.Trim(spec, statistics, self._known)
        self._starts = np.cumsum([0, *(part.size for part in spec.env.own_parts)]).tolist()
        widths, dimensions = self._control.widths, self._actions.dimensions
        self._last = c.remembered(sum(widths))  # the `Inputs` of the latest step
        self._held = c.remembered(widths.held + widths.is_held)  # for the next step
        self._kept_trim = c.remembered(self._trim.size)
        self._forecast = Forecast(spec, statistics, self._known)
        self._kept_forecast = c.remembered(self._forecast.size)
        self._asked = c.remembered(dimensions * bool(self._trim.size))

    def _split(self, joined: Vector) -> Inputs:
        starts = np.cumsum([0, *self._control.widths]).tolist()
        return Inputs(
            *(joined.part(x, y) for x, y in zip(starts, self._control.widths, strict=False))
        )

    def _reading(self, entry: Entries) -> str:
        return f"(double)observation[{self._starts[entry.part] + entry.start}]"

    def _scaled(self, entry: int) -> str:
        """The entry of `action`, within its bounds and on the network's scale."""
        actions, value = self._actions, f"(double)action[{entry}]"
        for limit, bounds in (("fmax", actions.spec.low), ("fmin", actions.spec.high)):
            if bounds and bounds[entry] is not None:
                value = f"{limit}({value}, {bounds[entry]!r})"
        origin, step = float(actions.affine[0][entry]), float(half_ranges(actions)[entry])
        value = f"({value} - {origin!r}) / {step!r}"
        return f"(float)({value})" if actions.continuous else f"(float)rint({value})"

    def observe(self, kind: str) -> list[Vector]:
        """Sets `distance`. Returns the parts that the network is to see, whose type is `kind`."""
        c, env = self._c, self._spec.env
        parts = [
            Vector(f"observation + {x}", y.shape)
            for x, y in zip(self._starts, env.own_parts, strict=False)
        ]
        c.emit("float distance = 0;")
        for index, ranges in self._known.ranges.items():
            name = env.parts[index].name
            low, high, factor = (
                c.constant(x, f"{name}: {y}") for x, y in zip(ranges, ranges._fields, strict=True)
            )
            outside = f"outside((float){parts[index].at('i')}, {low}[i], {high}[i], {factor}[i])"
            c.emit(f"for (int i = 0; i < {parts[index].size}; i++)")
            c.emit(f"    distance = fmaxf(distance, {outside});")
        if env.control.is_used:
            parts.append(self._control_inputs())
        if self._forecast.size:
            self._check_forecast(parts)
        if self._trim.size:
            return self._trimmed(parts, self._split(self._inputs).errors, kind)
        return parts

    def _check_forecast(self, parts: list[Vector]) -> None:
        c, own, kept, spec = self._c, self._forecast, self._kept_forecast, self._control.spec
        count, dimensions = len(own.low), self._actions.dimensions
        names = "low", "per_margin", "error", "on_readings", "on_action", "bias"
        low, factor, error, on_readings, on_action, bias = (
            c.constant(getattr(own, x), f"forecast: {x}") for x in names
        )
        readings = c.local(count)
        given = c.joined([self._as_floats(parts[index]) for index in own.parts])
        c.fill(readings, f"clipped({given.at('i')} - {low}[i], 1e30f)")
        if spec.rate:
            moved = self._held.at("i")
        elif spec.residual:
            reach = c.constant(self._control.reach, "residual")
            moved = f"clipped({kept.at(f'{count} + i')} + {_OWN}[i] * {reach}[i], 1)"
        else:
            least, most = (c.constant(x, "bounds") for x in own.bounds)
            moved = f"fminf(fmaxf({_OWN}[i], {least}[i]), {most}[i])"
        expected, self._new_forecast = c.local(count), c.local(own.size)
        action = c.fill(c.local(dimensions), moved)
        c.call("dense", expected, action, on_action, kept, dimensions, count)
        known = c.fill(c.local(count), f"distance <= 1 ? {readings.at('i')} : 0")
        later = self._new_forecast.part(0, count)
        c.call("dense", later, known, on_readings, bias, count, count)
        c.fill(later, f"{later.at('i')} + {known.at('i')}")
        if spec.residual:
            c.fill(
                self._new_forecast.part(count, dimensions), self._split(self._inputs).base.at("i")
            )
        c.emit(f"{self._new_forecast.at(own.size - 1)} = distance <= 1;")
        miss = f"{readings.at('i')} - {expected.at('i')}"
        surprise = f"outside({miss}, -{error}[i], {error}[i], {factor}[i])"
        c.emit(f"for (int i = 0; i < {count}; i++)")
        c.emit(f"    distance = fmaxf(distance, {kept.at(own.size - 1)} * {surprise});")

    def _as_floats(self, part: Vector) -> Vector:
        return self._c.fill(self._c.local(part.size), f"(float){part.at('i')}")

    def _control_inputs(self) -> Vector:
        c, env = self._c, self._spec.env
        self._inputs = c.local(self._last.size)
        new, last = self._split(self._inputs), self._split(self._last)
        for i, (_, reading, target, value) in enumerate(env.control.set_points):
            wanted = repr(value) if target is None else self._reading(target)
            c.emit(f"{new.errors.at(i)} = (float)({self._reading(reading)} - {wanted});")
            before = last.integrals.at(i)
            change = f"{number(FORGETTING)} * ({new.errors.at(i)} - {before})"
            c.emit(f"{new.integrals.at(i)} = {before} + {change};")
        if self._held.size:
            c.fill(new.held._replace(shape=self._held.shape), self._held.at("i"))
        c.emit(*(f"{new.base.at(i)} = {self._scaled(i)};" for i in range(new.base.size)))
        return self._inputs

    def _trimmed(self, parts: list[Vector], errors: Vector, kind: str) -> list[Vector]:
        c, own, kept = self._c, self._trim, self._kept_trim
        names = "first_error", "extra_gain", "small_error", "largest"
        constants = ", ".join(c.constant(getattr(own, x), f"trim: {x}") + "[i]" for x in names)
        sizes = [f"fabsf({_OWN}[{i}])" for i in range(self._actions.dimensions)]
        for i in range((base := self._split(self._inputs).base).size):
            applied = f"{base.at(i)} + {_OWN}[{i}] * {number(self._control.reach[i])}"
            sizes[i] = f"fmaxf({sizes[i]}, fabsf({applied}))"
        tests = [f"{size} >= {number(trim.SATURATED)}" for size in sizes]
        self._new_trim = c.local(own.size)
        c.fill(self._new_trim, f"{kept.at('i')} * (distance > 1 ? {number(trim.DECAY)} : 1)")
        trims, integrals = (self._new_trim.part(x, own.count) for x in (0, own.count))
        c.emit(f"const int is_saturated = {' && '.join(tests) if own.saturates else 0};")
        given = f"{trims.at('i')}, {errors.at('i')}, {number(trim.GAIN)}, {constants}, is_saturated"
        c.fill(trims, f"trimmed({given})")
        change = f"{number(FORGETTING)} * ({trims.at('i')} - {integrals.at('i')})"
        c.fill(integrals, f"{integrals.at('i')} + {change}")
        for index, shift in own.shifts.items():
            moved = c.local(
                *parts[index].shape, kind=kind if parts[index] is not self._inputs else "float"
            )
            parts[index] = c.fill(moved, parts[index].at("i"))
            for point, entry in np.argwhere(shift).tolist():
                sign = "+" if shift[point, entry] > 0 else "-"
                c.emit(f"{moved.at(entry)} {sign}= {self._new_trim.at(point)};")
        return parts

    def _window(self, inputs: Inputs, entry: int) -> tuple[str, str]:
        if not self._control.spec.rate:
            return "-1.0f", "1.0f"
        rate = f"(2 * (1 - {inputs.is_held.at(0)}) + {number(self._control.rate[entry])})"
        held = inputs.held.at(entry)
        return f"fmaxf({held} - {rate}, -1)", f"fminf({held} + {rate}, 1)"

    def _affine(self, inputs: Inputs, entry: int) -> tuple[str, str]:
        if self._control.spec.residual:
            return inputs.base.at(entry), number(self._control.reach[entry])
        low, high = self._window(inputs, entry)
        return f"(({low} + {high}) / 2)", f"(({high} - {low}) / 2)"

    def act(self) -> Vector:
        """Follows the choice of the policy's own action. Returns the applied one."""
        c, spec, dimensions = self._c, self._control.spec, self._actions.dimensions
        applied = own = Vector(_OWN, (dimensions,))
        if spec.residual:
            c.fill(own, f"clipped({own.at('i')}, 1) * fmaxf(1 - distance, 0)")
        if spec.moves_actions:
            applied, inputs = c.local(dimensions), self._split(self._inputs)
            for i in range(dimensions):
                (origin, step), (low, high) = self._affine(inputs, i), self._window(inputs, i)
                wanted = f"{origin} + clipped({own.at(i)}, 1) * {step}"
                c.emit(f"{applied.at(i)} = fminf(fmaxf({wanted}, {low}), {high});")
        if self._forecast.size:
            c.fill(self._kept_forecast, self._new_forecast.at("i"))
        if spec.is_used:
            c.fill(self._last, self._inputs.at("i"))
        if spec.rate:
            c.fill(self._held, f"i < {dimensions} ? {applied.at('i')} : 1")
        if self._trim.size:
            c.fill(self._kept_trim, self._new_trim.at("i"))
            asked = f"clipped({applied.at('i')}, 1)" if self._trim.saturates else applied.at("i")
            c.fill(self._asked, asked)
        return applied

    def applied(self) -> Iterator[str]:
        """The statements of `policy_applied`, after its action has been found to be finite."""
        actions, spec, last = self._actions, self._control.spec, self._split(self._last)
        entries = range(actions.dimensions)
        yield f"const float given[POLICY_ACTIONS] = {{{', '.join(map(self._scaled, entries))}}};"
        for i, size in enumerate(actions.spec.sizes):
            yield f"if (given[{i}] < 0 || given[{i}] > {size - 1}) return POLICY_BAD_INPUT;"
        if spec.rate:
            yield from (f"{self._held.at(i)} = given[{i}];" for i in entries)
            yield f"{self._held.at(actions.dimensions)} = 1;"
        yield "if (!state->steps) return POLICY_OK;"
        for i in entries:
            origin, step = self._affine(last, i) if spec.moves_actions else ("0", "1")
            yield f"{_OWN}[{i}] = (given[{i}] - {origin}) / {step};"
        if self._trim.size:
            tests = (
                f"fabsf(given[{i}] - {self._asked.at(i)}) > {number(self._trim.overruled[i])}"
                for i in entries
            )
            yield f"if ({' || '.join(tests)})"
            yield f"    for (int i = 0; i < {self._trim.size}; i++)"
            yield f"        {self._kept_trim.at('i')} *= {number(trim.DECAY)};"
        yield "return POLICY_OK;"
