"""Opens a second instance of the env, as training would, to see if it disturbs the first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from exarl_lite.config.settings import Settings
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.envs.fmu.env import FMU
from exarl_lite.envs.interface import unwrapped
from exarl_lite.envs.meter import Meter, OutOfSteps
from exarl_lite.envs.opening import adapt, batch_envs
from exarl_lite.envs.sharing.factory import ONE_INSTANCE, OWN_PROCESS, EnvFactory
from exarl_lite.envs.sharing.process import ProcessEnv
from exarl_lite.models.numpy.distributions import at_random
from exarl_lite.run.assembly import single_rank_env_kwargs
from exarl_lite.seeding import global_generators_seeded
from exarl_lite.tools.check.findings import ERROR, WARNING, Finding
from exarl_lite.trajectory import Array

_MOST_STEPS = 10  # per instance, in each of up to four plays
_SHARE_OF_PLAY = 50  # random steps for each step of such a play


def from_second_instance(
    s: Settings, first: EnvAdapter, meter: Meter, played: int, stack: contextlib.ExitStack[Any]
) -> Iterator[Finding]:
    """`stack` closes the second instance last, as that may close a simulator that both use."""
    if not s.eval_episodes and (s.envs_per_actor == 1 or first.layout.one_per_actor):
        return
    notices, kwargs = list[str](), single_rank_env_kwargs(s)
    instances = EnvFactory(s, notices.append, kwargs=kwargs)
    stack.callback(instances.close)
    instances.adopt(first.env)
    instances.watch(first)
    second = instances.watch(adapt(instances.build(), s, "a second env", s.n_steps))
    stack.callback(_close_quietly, second)
    second.before_reset, second.before_step = first.before_reset, first.before_step
    own_meter, first.meter, second.meter = first.meter, meter, meter
    is_disturbed = False
    try:
        with contextlib.suppress(OutOfSteps):
            steps = min(_MOST_STEPS, max(1, played // _SHARE_OF_PLAY))
            is_disturbed = _disturbs(batch_envs([first]), batch_envs([second]), steps)
    finally:
        first.meter, first.watcher = own_meter, None
    if is_disturbed:
        yield Finding(ERROR, "shared_state", _shared_state_message(second))
    else:
        yield from (Finding(WARNING, "shared_state", x[0].upper() + x[1:]) for x in notices)


def _shared_state_message(second: EnvAdapter) -> str:
    fix = "They may share a file or a server: give each its own"
    if isinstance(unwrapped(second.env), FMU):
        fix += ", for example by a relative path, as each FMU works in a folder of its own"
    elif second.layout.is_solver:
        fix += ', as "own_folder": true in env_kwargs does for files'
    elif not isinstance(second.env, ProcessEnv):
        fix += f'. If they share memory, set the env\'s metadata["{OWN_PROCESS}"] to True'
    return (
        "An episode goes otherwise when a second instance of the env plays beside it, so training "
        f"would mix their episodes. {fix}. Or {ONE_INSTANCE}."
    )


def _disturbs(first: BatchedEnv, second: BatchedEnv, steps: int) -> bool:
    """Also False if a seed does not repeat an episode.

    The paired play is repeated, because an instance may move to its own process in the first.
    """
    beside, alone = _play(first, second, steps), _play(first, None, steps)
    return (
        beside != alone
        and _play(first, second, steps) != alone
        and _play(first, None, steps) == alone
    )


def _play(first: BatchedEnv, second: BatchedEnv | None, steps: int) -> list[bytes]:
    """What `first` returns, while `second` steps before each of its steps."""
    seen = []
    for call in range(steps + 1):
        if call == 0:
            _call(first, call, seed=1)
        if second is not None:
            _call(second, call, seed=2)
        if call > 0:
            _call(first, call, seed=1)
        seen += [x.tobytes() for x in first.current.arrays()]
    return seen


def _call(envs: BatchedEnv, call: int, seed: int) -> None:
    rng = np.random.default_rng([seed, call])

    def choose(_: object, steps: Any) -> Array:
        return at_random(envs.actions, steps.action_mask, rng)

    with global_generators_seeded(int(rng.integers(2**31))):  # instances may share those
        if call:
            envs.step(choose(None, envs.current), choose)
        else:
            envs.reset([seed] * envs.size)


def _close_quietly(env: EnvAdapter) -> None:
    with contextlib.suppress(Exception, SystemExit):
        env.close()
