"""The whole model as text: inputs, state, every layer in order, and the heads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.names import listed
from exarl_lite.envs.observations import Part
from exarl_lite.models import layout
from exarl_lite.models.numpy.distributions import DISTRIBUTIONS
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import Blueprint, Encoder, ModelSpec

_DUELING = {
    "advantage": "with state_value: q_values = state_value + advantage - mean(advantage)",
    "state_value": "the dueling network's value of the state",
}
_JOINT = "  {} has an output for each combination of the {} choices."


def summarize(blueprint: Blueprint, others: Mapping[str, Blueprint] | None = None) -> str:
    """`others` are the networks that only learn."""
    texts = [_network(f"Model of {blueprint.spec.agent}", blueprint)]
    texts += [
        _network(f"Its network {name}, which does not act", x) for name, x in (others or {}).items()
    ]
    return "\n\n".join(texts)


def _network(title: str, blueprint: Blueprint) -> str:
    spec = blueprint.spec
    rows = [(*row[:4], f"{row.parameters:,}") for row in blueprint.rows]
    state = [(name, str(shape)) for name, shape in blueprint.state.items()]
    roles = {VALUE: "the critic", **DISTRIBUTIONS[spec.acting].heads} if spec.acting else {}
    roles |= _DUELING if spec.dueling else {}
    heads = [
        (name, str(spec.head_shape(name)), roles.get(name, "for the loss")) for name in spec.heads
    ]
    return "\n".join(
        [
            f"{title}. Shapes are those of one step; batch and time come first.",
            *([f"Presets: {', '.join(blueprint.presets)}"] if blueprint.presets else []),
            "",
            "Inputs",
            *_table(list(_inputs(spec))),
            "",
            "State, carried from step to step and zero at an episode's start",
            *(_table(state) if state else ["  none: this model has no memory core"]),
            "",
            "Layers",
            *_table([("name", "type", "input", "output", "parameters"), *rows], right=True),
            "",
            "Heads",
            *_table(heads),
            *[f"  The first axis has the discounts {list(spec.discounts)}."] * bool(spec.discounts),
            *[_JOINT.format(spec.scoring_head, spec.env.actions.sizes)]
            * (spec.joint and bool(spec.acting)),
            *[action_repeat_notice(spec)] * bool(spec.acting and spec.env.action_repeat > 1),
            *(control_notices(spec) if spec.acting else ()),
            "",
            f"Parameters: {layout.size(blueprint.weights):,}",
        ]
    )


def action_repeat_notice(spec: ModelSpec) -> str:
    return (
        f"Hold each action for {spec.env.action_repeat} steps of the simulator, as in training, "
        "and pass on the sum of their rewards."
    ) + " Act anew as soon as the mask forbids it." * spec.env.masks_actions


def control_notices(spec: ModelSpec) -> Iterator[str]:
    set_points, rate, residual = spec.env.control
    if rate:
        each = ", ".join(f"{x:g}" for x in (rate if len({*rate}) > 1 else rate[:1]))
        yield f"Its action changes by at most {each} in a step."
    if set_points:
        yield f"It has integral action on {listed([x.name for x in set_points])}."
    if residual:
        yield f"It corrects your controller's action by at most {residual:g} of half its range."


def _inputs(spec: ModelSpec) -> Iterator[tuple[str, ...]]:
    for part, encoder in zip(spec.env.parts, spec.encoders, strict=True):
        yield part.name, str(part.shape), part.dtype, _treatment(spec, part, encoder)
    actions = Actions(spec.env.actions)
    joins = "joins the features" + (f" before {spec.trunk[0].name}" if spec.trunk else "")
    form = "as is" if actions.continuous else "one-hot"
    if spec.takes_action:
        yield "action", str((actions.width,)), "float32", f"{form}; joins before the heads"
    if spec.use_prev_action:
        yield "previous_action", str((actions.width,)), "float32", f"{form}; {joins}"
    if spec.use_prev_reward:
        yield "previous_reward", "(1,)", "float32", f"scaled; {joins}"
    if core := spec.history:
        kept = f"the last {core.options['memory']} steps' changes and inputs, summed by age"
        yield core.name, "", "float32", kept
    if spec.env.masks_actions and spec.acting:
        yield "action_mask", str((actions.choices,)), "bool", "rules out illegal actions"


def _treatment(spec: ModelSpec, part: Part, encoder: Encoder) -> str:
    if encoder.statistics_shape is not None and spec.clip is not None:
        soft = spec.soft_clip and not encoder.takes_pixels(part)
        limited = "logarithmic beyond" if soft else "clipped to"
        return f"standardised, then {limited} +-{spec.clip:g}"
    if part.kind == "categorical" and spec.custom_model is None:
        return f"one-hot, {sum(part.sizes)} wide"
    return "divided by 255" if encoder.takes_pixels(part) else "as is"


def _table(rows: Sequence[Sequence[str]], *, right: bool = False) -> list[str]:
    """Aligned columns; `right` is for a last column of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=False))
        lines.append("  " + "  ".join([*padded, last.rjust(widths[-1]) if right else last]))
    return lines
