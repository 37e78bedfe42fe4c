"""A policy as C99, and a Fortran module that calls it: the files, and the way to act."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.errors import UsageError
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.distributions import LOG_STD_RANGE, SAMPLING_EPSILON, SAMPLING_NOISE
from exarl_lite.models.request import LOG_STD, Q_VALUES
from exarl_lite.models.spec import Blueprint, ModelSpec
from exarl_lite.models.summary import held_notice
from exarl_lite.tools.export.c_network import CNetwork, Program, Vector, in_comment, number

FILES = ("policy.h", "policy.c", "policy_module.f90")
_MOST_STEPS = 1_000_000_000  # that are counted, so that the count cannot overflow

_HEADER = """\
/* A policy of {agent}, from exarl_lite. Compile policy.c as C99 or later, and link with libm.
 *
{account}
 */
#ifndef POLICY_H
#define POLICY_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{defines}

enum {{ POLICY_OK = 0, POLICY_BAD_INPUT = 1, POLICY_NO_LEGAL_ACTION = 2 }};

/* One for each plant or agent. Nothing else is written to, so threads may each have their own. */
typedef struct policy_state {{
    uint64_t random;
    int steps;
    float previous_action[POLICY_ACTIONS];
    float memory[{memory}];
}} policy_state;

/* Forgets the past: call it at each episode's start. Random draws go on from where they were. */
void policy_reset(policy_state *state);

/* Decides the draws of a policy that samples. Call it once, before the first action. */
void policy_seed(policy_state *state, uint64_t seed);

/* reward is that of the step before. mask is NULL, or POLICY_CHOICES bytes: 0 where illegal.
 * Unless it returns POLICY_OK, nothing has been written. */
int policy_act(policy_state *state, const float *observation, float reward,
               const unsigned char *mask, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""
_SOURCE = """\
/* Written by exarl_lite. policy.h says how to call it. */
#include "policy.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

{parts}

void policy_reset(policy_state *state) {{
    state->steps = 0;
    memset(state->previous_action, 0, sizeof state->previous_action);
    memset(state->memory, 0, sizeof state->memory);
}}

void policy_seed(policy_state *state, uint64_t seed) {{
    state->random = seed;
}}

int policy_act(policy_state *state, const float *observation, float reward,
               const unsigned char *mask, float *action) {{
{body}
}}
"""
_MODULE = """\
! Written by exarl_lite. It declares policy.c's functions, of which policy.h says more.
module policy
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: policy_reset, policy_seed, policy_act

{parameters}
  integer, parameter, public :: POLICY_OK = 0, POLICY_BAD_INPUT = 1, POLICY_NO_LEGAL_ACTION = 2

  type, bind(c), public :: policy_state
    integer(c_int64_t) :: random = 0
    integer(c_int) :: steps = 0
    real(c_float) :: previous_action(POLICY_ACTIONS) = 0, memory({memory}) = 0
  end type

  interface
    subroutine policy_reset(state) bind(c)
      import
      type(policy_state), intent(inout) :: state
    end subroutine
    subroutine policy_seed(state, seed) bind(c)
      import
      type(policy_state), intent(inout) :: state
      integer(c_int64_t), value :: seed
    end subroutine
    integer(c_int) function policy_act(state, observation, reward, mask, action) bind(c)
      import
      type(policy_state), intent(inout) :: state
      real(c_float), intent(in) :: observation(POLICY_OBSERVATIONS)
      real(c_float), value :: reward
      integer(c_int8_t), intent(in), optional :: mask(*)
      real(c_float), intent(inout) :: action(POLICY_ACTIONS)
    end function
  end interface
end module
"""


def c_files(blueprint: Blueprint, snapshot: Snapshot, notes: Mapping[str, float]) -> dict[str, str]:
    spec, samples = blueprint.spec, bool(notes.get("samples"))
    for layer in spec.custom_layers():
        raise UsageError(
            f"--format c has only the built-in layers, but this policy has your own {layer.kind}, "
            f"{layer.options['source']}. Use --format onnx, which C can run through ONNX Runtime."
        )
    actions, program = Actions(spec.env.actions), Program()
    sizes = {
        "POLICY_OBSERVATIONS": sum(part.size for part in spec.env.parts),
        "POLICY_ACTIONS": actions.dimensions,
        "POLICY_CHOICES": actions.choices,
        "POLICY_ACTION_REPEAT": spec.env.action_repeat,
        "POLICY_SAMPLES": int(samples),
    }
    _check_inputs(program, spec, actions)
    network = CNetwork(program, blueprint, snapshot)
    if actions.continuous:
        _act_in_box(program, network, spec, samples=samples)
    else:
        epsilon = notes.get("epsilon") or SAMPLING_EPSILON
        _choose(program, network, spec, epsilon if samples else None)
    _to_env(program, actions)
    program.say(f"state->steps += state->steps < {_MOST_STEPS};", "return POLICY_OK;")

    body, memory = "\n".join(_indented(program.statements)), max(1, program.memory_size)
    texts = (
        _HEADER.format(
            agent=in_comment(spec.agent),
            account="\n".join(f" * {in_comment(x)}" for x in account(spec, samples=samples)),
            defines="\n".join(f"#define {name} {size}" for name, size in sizes.items()),
            memory=memory,
        ),
        _SOURCE.format(parts="\n\n".join([*program.constants, *_functions(body)]), body=body),
        _MODULE.format(
            parameters="\n".join(
                f"  integer, parameter, public :: {name} = {size}" for name, size in sizes.items()
            ),
            memory=memory,
        ),
    )
    return dict(zip(FILES, texts, strict=True))


def account(spec: ModelSpec, *, samples: bool) -> Iterator[str]:
    yield "Observation, as floats in the units of the env, with the last axis running fastest:"
    start = 0
    for part in spec.env.parts:
        yield f"  {start} to {start + part.size - 1}: {part.name} {part.shape}"
        start += part.size
    actions = spec.env.actions
    yield f"Action, likewise: {actions.kind} {actions.shape}"
    if spec.env.action_repeat > 1:
        yield held_notice(spec)
    yield "It samples, as it was scored. Call policy_seed first." if samples else "It is greedy."


def _check_inputs(c: Program, spec: ModelSpec, actions: Actions) -> None:
    c.say("if (!all_finite(observation, POLICY_OBSERVATIONS) || !all_finite(&reward, 1))")
    c.say("    return POLICY_BAD_INPUT;")
    if actions.continuous:
        c.say("(void)mask;")
        return
    own, start = "1", 0  # what is legal without a mask, which may be a part of the observation
    for part in spec.env.parts:
        if part.path == ("action_mask",) and part.size == actions.choices:
            own = f"observation[{start} + i] > 0"
        elif part.path == ("action_mask",) and actions.spec.kind == "multi_binary":
            own = f"(int)observation[{start} + i / 2] != 1 - i % 2"  # Gymnasium: 2 means free
        start += part.size
    c.say(
        "unsigned char legal[POLICY_CHOICES];",
        f"for (int i = 0; i < POLICY_CHOICES; i++) legal[i] = mask ? mask[i] != 0 : {own};",
    )
    for offset, size in zip(actions.offsets, actions.spec.sizes, strict=True):
        c.say(f"if (!any_legal(legal + {offset}, {size})) return POLICY_NO_LEGAL_ACTION;")


def _choose(c: Program, network: CNetwork, spec: ModelSpec, epsilon: float | None) -> None:
    """With an `epsilon`, it samples. A dueling network's best action has the best advantage."""
    by_value, actions = spec.acting == "greedy_q", Actions(spec.env.actions)
    name = ("advantage" if spec.dueling else Q_VALUES) if by_value else "logits"
    scores, draw = network.head(network.features(), name), "uniform(&state->random)"
    if epsilon is not None:
        noise = "" if by_value else f" - (float)log(-log({draw}))"  # Gumbel's
        scores = c.fill(c.local(scores.size), scores.at("i") + noise)
    for entry, (offset, size) in enumerate(zip(actions.offsets, actions.spec.sizes, strict=True)):
        own = Vector(f"{scores.pointer} + {offset}", (size,))
        if epsilon is not None and by_value:
            c.say(f"if ({draw} < {epsilon!r}) {{")
            c.fill(own, f"(float){draw}")
            c.say("}")
        c.say(f"state->previous_action[{entry}] = best({own.pointer}, legal + {offset}, {size});")


def _act_in_box(c: Program, network: CNetwork, spec: ModelSpec, *, samples: bool) -> None:
    features = network.features()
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


def _to_env(c: Program, actions: Actions) -> None:
    """As `Actions.to_env`."""
    for entry, (origin, step) in enumerate(zip(*actions.affine, strict=True)):
        value = f"{float(origin)!r} + {float(step)!r} * (double)state->previous_action[{entry}]"
        if actions.spec.low:
            for limit, bounds in (("fmax", actions.spec.low), ("fmin", actions.spec.high)):
                value = value if bounds[entry] is None else f"{limit}({value}, {bounds[entry]!r})"
            value = value if np.dtype(actions.spec.dtype).kind == "f" else f"rint({value})"
        c.say(f"action[{entry}] = (float)({value});")


def _indented(statements: list[str]) -> Iterator[str]:
    depth = 1
    for statement in statements:
        depth -= statement == "}"
        yield "    " * depth + statement
        depth += statement.endswith("{")


def _functions(body: str) -> list[str]:
    """Only those that it needs, as compilers warn of the others."""
    text = Path(__file__).with_name("c_functions.c").read_text(encoding="utf-8")
    used: list[str] = []
    for paragraph in reversed(text.strip().split("\n\n")):
        found = re.search(r"^static \w+ (\w+)\(", paragraph, re.MULTILINE)
        if found and any(re.search(rf"\b{found[1]}\(", caller) for caller in (body, *used)):
            used.insert(0, paragraph)
    return used
