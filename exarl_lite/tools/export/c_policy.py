"""Writes a policy as C99, with a Fortran module that calls it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from exarl_lite.envs.actions import Actions
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.distributions import LOG_STD_RANGE, SAMPLING_EPSILON, SAMPLING_NOISE
from exarl_lite.models.request import LOG_STD
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.models.summary import action_repeat_notice, control_notices
from exarl_lite.tools.export import c_templates
from exarl_lite.tools.export.c_control import CControl
from exarl_lite.tools.export.c_network import CNetwork
from exarl_lite.tools.export.c_program import Program, Vector, in_comment, number

_TESTS = {"float": "all_finite", "double": "all_in_range"}
_LONGEST_NAME = 63  # that Fortran allows
_MOST_STEPS = 1_000_000_000  # the step count stops here, so that it cannot overflow


def c_policy(
    blueprint: Blueprint, snapshot: Snapshot, notes: Mapping[str, float]
) -> tuple[dict[str, str], list[str]]:
    """Returns the text of each file by name, and lines that say how to call the policy."""
    spec, samples = blueprint.spec, bool(notes.get("samples"))
    for layer in spec.custom_layers():
        raise UsageError(
            f"--format c has only the built-in layers, but this policy has your own {layer.kind}, "
            f"{layer.options['source']}. Use --format onnx, which C can run through ONNX Runtime."
        )
    actions, program = Actions(spec.env.actions), Program()
    sizes = {
        "POLICY_OBSERVATIONS": sum(part.size for part in spec.env.own_parts),
        "POLICY_ACTIONS": actions.dimensions,
        "POLICY_CHOICES": actions.choices,
        "POLICY_ACTION_REPEAT": spec.env.action_repeat,
        "POLICY_SAMPLES": int(samples),
        "POLICY_RESIDUAL": int(bool(spec.env.control.residual)),
    }
    network = CNetwork(program, blueprint, snapshot)
    types = {  # of the arrays of `policy_act`
        "observation": network.observation_type,
        "action": "double" if actions.need_float64 else "float",
    }
    check_action = (
        f"if (!{_TESTS[types['action']]}(action, POLICY_ACTIONS)) return POLICY_BAD_INPUT;"
    )
    _check_inputs(program, spec, actions, _TESTS[network.observation_type])
    program.emit(*[check_action] * bool(spec.env.control.residual))
    control = CControl(program, spec, layout.views(spec.statistics_layout(), snapshot.statistics))
    features = network.features(control.observe(network.observation_type))
    if actions.continuous:
        _act_in_box(program, network, features, spec, samples=samples)
    else:
        epsilon = notes.get("epsilon") or SAMPLING_EPSILON
        _choose(program, network, features, spec, epsilon if samples else None)
    _to_env(program, actions, control.act(), types["action"])
    program.emit(f"state->steps += state->steps < {_MOST_STEPS};")
    program.emit("return distance > 1 ? POLICY_UNFAMILIAR : POLICY_OK;")
    sizes["POLICY_STACK_BYTES"] = program.stack_bytes
    usage = list(_usage(spec, types, program.stack_bytes, samples=samples))

    body = "\n".join(_indented(program.statements))
    applied = "\n".join(_indented([check_action, *control.applied()]))
    sizes |= _named_entries(spec)
    fields = types | {
        "agent": in_comment(spec.agent),
        "usage": "\n".join(f" * {in_comment(x)}" for x in usage),
        "defines": "\n".join(f"#define {name} {size}" for name, size in sizes.items()),
        "parameters": "\n".join(
            f"  integer, parameter, public :: {name} = {size}" for name, size in sizes.items()
        ),
        "memory": max(1, program.memory_size),
        "type_check": c_templates.TYPE_CHECK.format(**types) if "double" in types.values() else "",
        "parts": "\n\n".join([*program.constants, *_functions(body + applied)]),
        "applied": applied,
        "body": body,
    }
    return {
        "policy.h": c_templates.HEADER.format(**fields),
        "policy.c": c_templates.SOURCE.format(**fields),
        "policy_module.f90": c_templates.MODULE.format(**fields),
    }, usage


def _named_entries(spec: ModelSpec) -> dict[str, int]:
    """A constant for each entry that the env has named, with its index from 0."""
    found: dict[str, int] = {}
    for prefix, names in zip(("POLICY_READING_", "POLICY_OUTPUT_"), spec.env.names, strict=True):
        for index, name in enumerate(names):
            words = re.findall(r"[A-Z0-9]+", name.upper()) or [str(index)]
            constant = (prefix + "_".join(words))[: _LONGEST_NAME - 10]
            while constant in found:
                constant += f"_{index}"
            found[constant] = index
    return found


def _usage(
    spec: ModelSpec, types: dict[str, str], stack_bytes: int, *, samples: bool
) -> Iterator[str]:
    order = "in the units of the env, with the last axis running fastest"
    yield f"Observation, as {types['observation']}s {order}:"
    start = 0
    for part in spec.env.own_parts:
        yield f"  {start} to {start + part.size - 1}: {part.name} {part.shape}"
        start += part.size
    yield from (f"  {index} is {name}" for index, name in enumerate(spec.env.names.observation))
    heading = f"Action, as {types['action']}s in the units of the env"
    if (actions := spec.env.actions).form is None:
        yield f"{heading}: {actions.kind} {actions.shape}"
    else:
        yield f"{heading}:"
        for leaf in Actions(actions).leaves:
            yield f"  {leaf.entries.start} to {leaf.entries.stop - 1}: {leaf.name} {leaf.shape}"
    yield from (f"  {index} is {name}" for index, name in enumerate(spec.env.names.action))
    yield from control_notices(spec)
    if spec.env.control.residual:
        yield "Before each call, put that controller's action in the array for the action."
    if "double" in types.values():
        yield "Keep those values in doubles throughout. A float would round their changes away."
    if spec.env.masks_actions and not _masks_in_observation(spec, Actions(actions)):
        yield "It was trained with action masks. Without one it may choose an illegal action."
    if spec.env.action_repeat > 1:
        yield action_repeat_notice(spec)
    if samples:
        yield "It samples, as it was scored. Call policy_seed first."
    else:
        yield "The policy is greedy: it adds no randomness to its actions."
    yield f"policy_act takes up to {stack_bytes:,} bytes of stack."


def _check_inputs(c: Program, spec: ModelSpec, actions: Actions, test: str) -> None:
    c.emit(f"if (!{test}(observation, POLICY_OBSERVATIONS) || !all_finite(&reward, 1))")
    c.emit("    return POLICY_BAD_INPUT;")
    if actions.continuous:
        c.emit("(void)mask;")
        return
    own = "1"  # the test for a NULL mask; the observation may hold a mask of its own
    if pieces := _masks_in_observation(spec, actions):
        own = "".join(f"i < {end} ? {test} : " for end, test in pieces[:-1]) + pieces[-1][1]
    c.declare("unsigned char", "legal", actions.choices)
    c.emit(f"for (int i = 0; i < POLICY_CHOICES; i++) legal[i] = mask ? mask[i] != 0 : {own};")
    for offset, size in zip(actions.offsets, actions.spec.sizes, strict=True):
        c.emit(f"if (!any_legal(legal + {offset}, {size})) return POLICY_NO_LEGAL_ACTION;")


def _masks_in_observation(spec: ModelSpec, actions: Actions) -> list[tuple[int, str]]:
    """For each piece of the mask: the choice at which it ends, and a C test of choice `i`."""
    places, start = {}, 0
    for part in spec.env.parts:
        if part.path[:1] == ("action_mask",):
            places[part.path[1:]] = start, part.size
        start += part.size
    leaves = [(leaf.path, leaf.kind, leaf.entries) for leaf in actions.leaves]
    pieces, first = [], 0
    for path, kind, entries in [((), actions.spec.kind, slice(None))] if () in places else leaves:
        own = [place for key, place in places.items() if key[: len(path)] == path]
        if not own:
            return []
        choices, index = sum(actions.spec.sizes[entries]), f"(i - {first})"
        if sum(size for _, size in own) == choices:
            test = f"observation[{own[0][0]} + {index}] > 0"
        elif kind == "multi_binary":  # Gymnasium: 2 means free
            test = f"(int)observation[{own[0][0]} + {index} / 2] != 1 - {index} % 2"
        else:
            return []
        pieces.append((first := first + choices, test))
    return pieces


def _choose(
    c: Program, network: CNetwork, features: Vector, spec: ModelSpec, epsilon: float | None
) -> None:
    """With an `epsilon`, it samples. A dueling network's best action has the best advantage."""
    assert spec.scoring_head is not None
    combinations = Combinations(spec.env.actions, spec.joint)
    by_value, actions = spec.acting == "greedy_q", combinations.actions
    scores, draw = network.head(features, spec.scoring_head), "uniform(&state->random)"
    if epsilon is not None:
        noise = "" if by_value else f" - (float)log(-log({draw}))"  # Gumbel's
        scores = c.fill(c.local(scores.size), scores.at("i") + noise)
    if spec.joint:
        allowed = c.local(scores.size, kind="unsigned char")
        c.fill(allowed, network.combinations(Vector("legal", (actions.choices,)), " && "))
        c.emit(f"const int chosen = (int)best({scores}, {allowed}, {scores.size});")
    for entry, (offset, size) in enumerate(zip(actions.offsets, actions.spec.sizes, strict=True)):
        target, among = f"state->previous_action[{entry}]", f"legal + {offset}, {size}"
        if spec.joint:
            c.emit(f"{target} = (float)(chosen / {combinations.strides[entry]} % {size});")
        else:
            c.emit(f"{target} = best({scores.part(offset)}, {among});")
        if epsilon is not None and by_value:
            c.emit(f"if ({draw} < {epsilon!r}) {{")
            c.emit(f"{target} = best({c.fill(c.local(size), f'(float){draw}')}, {among});", "}")


def _act_in_box(
    c: Program, network: CNetwork, features: Vector, spec: ModelSpec, *, samples: bool
) -> None:
    mean, noise = network.head(features, "mean"), "normal(&state->random)"
    value = mean.at("i")
    if samples and spec.acting != "deterministic":
        spread = network.head(features, LOG_STD).at("i")
        if spec.acting == "tanh_gaussian":
            low, high = map(number, LOG_STD_RANGE)
            spread = f"fminf(fmaxf({spread}, {low}), {high})"
        value += f" + expf({spread}) * {noise}"
    if spec.acting != "gaussian":
        value = f"tanhf({value})"
    if samples and spec.acting == "deterministic":
        value = f"clipped({value} + {number(SAMPLING_NOISE)} * {noise}, 1)"
    c.fill(Vector("state->previous_action", mean.shape), value)


def _to_env(c: Program, actions: Actions, applied: Vector, kind: str) -> None:
    """The C version of `Actions.to_env`."""
    for entry, (origin, step) in enumerate(zip(*actions.affine, strict=True)):
        value = f"{float(origin)!r} + {float(step)!r} * (double){applied.at(entry)}"
        if actions.spec.low:
            for limit, bounds in (("fmax", actions.spec.low), ("fmin", actions.spec.high)):
                value = value if bounds[entry] is None else f"{limit}({value}, {bounds[entry]!r})"
            value = f"rint({value})" if actions.whole[entry] else value
        c.emit(f"action[{entry}] = ({kind})({value});")


def _indented(statements: list[str]) -> Iterator[str]:
    depth = 1
    for statement in statements:
        depth -= statement == "}"
        yield "    " * depth + statement
        depth += statement.endswith("{")


def _functions(body: str) -> list[str]:
    """The C functions that `body` needs. Compilers would warn of unused ones."""
    text = Path(__file__).with_name("c_functions.c").read_text(encoding="utf-8")
    used: list[str] = []
    for paragraph in reversed(text.strip().split("\n\n")):
        found = re.search(r"^static \w+ (\w+)\(", paragraph, re.MULTILINE)
        if found and any(re.search(rf"\b{found[1]}\(", caller) for caller in (body, *used)):
            used.insert(0, paragraph)
    return used
