"""The fixed text of a C policy's three files, for `str.format`."""

HEADER = """\
/* A policy of {agent}, from exarl_lite. Compile policy.c as C99 or later, and link with libm.
 *
{usage}
 */
#ifndef POLICY_H
#define POLICY_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{defines}

/* For a program that serves any policy: what policy_act's two arrays hold. */
typedef {observation} policy_observation_type;
typedef {action} policy_action_type;

enum {{ POLICY_OK = 0, POLICY_BAD_INPUT = 1, POLICY_NO_LEGAL_ACTION = 2, POLICY_UNFAMILIAR = 3 }};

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
 * POLICY_UNFAMILIAR means that the readings are far from all those of training. The action is then
 * set, but is not to be trusted. After any other status but POLICY_OK, nothing has been written.
 * It takes up to POLICY_STACK_BYTES of the calling thread's stack, besides what libm takes. */
int policy_act(policy_state *state, const {observation} *observation, float reward,
               const unsigned char *mask, {action} *action);

/* Tells the policy of the action that the plant really got, if that was not its own. Call it after
 * policy_act, or after policy_reset to say where the actuators stand. */
int policy_applied(policy_state *state, const {action} *action);
{type_check}
#ifdef __cplusplus
}}
#endif

#endif
"""
# Many C compilers only warn of floats in place of doubles, which would be read as other numbers.
TYPE_CHECK = """
#ifndef __cplusplus /* An array of the wrong type does not compile. */
#define policy_act(state, observation, reward, mask, action) ((void)sizeof(struct {{ \\
    unsigned observation_must_be_{observation} : sizeof *(observation) == sizeof({observation}); \\
    unsigned action_must_be_{action} : sizeof *(action) == sizeof({action}); \\
}}), policy_act(state, observation, reward, mask, action))
#define policy_applied(state, action) ((void)sizeof(struct {{ \\
    unsigned action_must_be_{action} : sizeof *(action) == sizeof({action}); \\
}}), policy_applied(state, action))
#endif
"""
SOURCE = """\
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

int (policy_act)(policy_state *state, const {observation} *observation, float reward,
                 const unsigned char *mask, {action} *action) {{
{body}
}}

int (policy_applied)(policy_state *state, const {action} *action) {{
{applied}
}}
"""
MODULE = """\
! Written by exarl_lite. Fortran 2003 or later. It calls policy.c, of which policy.h says more.
module policy
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: policy_reset, policy_seed, policy_act, policy_applied

{parameters}
  integer, parameter, public :: POLICY_OBSERVATION_KIND = c_{observation}
  integer, parameter, public :: POLICY_ACTION_KIND = c_{action}
  integer, parameter, public :: POLICY_OK = 0, POLICY_BAD_INPUT = 1, POLICY_NO_LEGAL_ACTION = 2
  integer, parameter, public :: POLICY_UNFAMILIAR = 3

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
    integer(c_int) function in_c(state, observation, reward, mask, action) &
        bind(c, name="policy_act")
      import
      type(policy_state), intent(inout) :: state
      real(c_{observation}), intent(in) :: observation(POLICY_OBSERVATIONS)
      real(c_float), value :: reward
      type(c_ptr), value :: mask
      real(c_{action}), intent(inout) :: action(POLICY_ACTIONS)
    end function
    integer(c_int) function policy_applied(state, action) bind(c)
      import
      type(policy_state), intent(inout) :: state
      real(c_{action}), intent(in) :: action(POLICY_ACTIONS)
    end function
  end interface

contains

  ! Before Fortran 2018, an argument of a function in C cannot be optional.
  integer(c_int) function policy_act(state, observation, reward, mask, action)
    type(policy_state), intent(inout) :: state
    real(c_{observation}), intent(in) :: observation(POLICY_OBSERVATIONS)
    real(c_float), intent(in) :: reward
    integer(c_int8_t), intent(in), optional, target :: mask(*)
    real(c_{action}), intent(inout) :: action(POLICY_ACTIONS)
    type(c_ptr) :: address
    address = c_null_ptr
    if (present(mask)) address = c_loc(mask(1))
    policy_act = in_c(state, observation, reward, address, action)
  end function
end module
"""
