"""One env, with its answers copied and checked, and every fault traced to an env and a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite import references
from exarl_lite.envs.actions import Actions, BadMaskError, find_mask
from exarl_lite.envs.observations import (
    BadObservationError,
    Part,
    batch_observations,
    is_short_vector,
    read_observation,
)
from exarl_lite.errors import BadAnswerError, OldInterfaceError
from exarl_lite.trajectory import Array, Timesteps

_LARGEST_REWARD = float(np.finfo(np.float32).max)
_FLOAT32 = np.dtype(np.float32)


class Outcome(NamedTuple):
    """What an env gave for a reset or a step."""

    observation: list[Array]
    action_mask: Array
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    episode_start: bool = False


_new_outcome = functools.partial(tuple.__new__, Outcome)  # which skips a call in Python


class GuardedEnv:
    def __init__(
        self, env: Any, label: str, parts: Sequence[Part], actions: Actions, max_steps: int | None
    ) -> None:
        self.env = env
        self.parts = parts
        self.actions = actions
        self.episode_steps = 0
        self.episode_return = 0.0
        self.gave_mask = False
        self.before_call: Callable[[], None] = lambda: None
        self._label = label
        self._max_steps = max_steps or math.inf
        self._episode = 0
        self._short_vector = parts[0].shape if is_short_vector(parts) else None

    def reset(self, seed: int | None = None) -> Outcome:
        self._episode += 1
        self.episode_steps, self.episode_return = 0, 0.0
        if seed is not None and not references.takes_keyword(self.env.reset, "seed"):
            raise _old_interface("reset takes no seed")
        self.before_call()
        try:
            answer = self.env.reset() if seed is None else self.env.reset(seed=seed)
        except Exception as error:
            error.add_note(f"Raised by {self._where()}.")
            raise
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            raise _old_interface("reset returns no (observation, info) pair")
        return Outcome(*self._read(*answer, ended=False), episode_start=True)

    def step(self, action: Any) -> Outcome:
        self.episode_steps += 1
        self.before_call()
        try:
            answer = self.env.step(action)
        except Exception as error:
            error.add_note(f"Raised by {self._where()}.")
            raise
        if not isinstance(answer, (tuple, list)) or len(answer) != 5:
            raise _old_interface("step does not return five values")
        observation, reward, terminated, truncated, info = answer
        if type(reward) is not float:
            try:
                reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
            except (TypeError, ValueError):
                raise self.fault(f"the reward should be one number, but is {reward!r}") from None
        if not -_LARGEST_REWARD <= reward <= _LARGEST_REWARD:
            raise self.fault(f"the reward is {reward}, not a finite float32", "nan")
        self.episode_return += reward
        terminated = bool(terminated)
        truncated = not terminated and (bool(truncated) or self.episode_steps >= self._max_steps)
        if (  # the commonest case, in which a fast env costs less than reading it the long way
            type(observation) is np.ndarray
            and observation.shape == self._short_vector
            and observation.dtype is _FLOAT32
            and type(info) is dict
            and "action_mask" not in info
            and math.isfinite(sum(observation.tolist()))
        ):
            arrays, mask = [observation.copy()], self.actions.all_legal
        else:
            arrays, mask = self._read(observation, info, ended=terminated or truncated)
        return _new_outcome((arrays, mask, reward, terminated, truncated, False))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def fault(self, problem: str, kind: str = "refused") -> BadAnswerError:
        return BadAnswerError(f"{self._where()}: {problem}.", kind)

    def _where(self) -> str:
        return f"{self._label}, step {self.episode_steps} of episode {self._episode}"

    def _read(self, observation: Any, info: Any, *, ended: bool) -> tuple[list[Array], Array]:
        mask = find_mask(info, observation)
        self.gave_mask |= mask is not None
        try:
            arrays = read_observation(self.parts, observation)
            return arrays, self.actions.read_mask(mask, must_allow=not ended)
        except (BadObservationError, BadMaskError) as error:
            raise self.fault(str(error), error.kind) from None


def as_timesteps(outcomes: Sequence[Outcome], previous_action: Array) -> Timesteps:
    """The outcomes of several envs as one batch, (envs, ...)."""
    observations, masks, rewards, _, _, starts = zip(*outcomes, strict=True)
    return Timesteps(
        batch_observations(observations),
        previous_action,
        np.array(rewards, np.float32),
        np.array(starts),
        np.array(masks),
    )


def _old_interface(sign: str) -> OldInterfaceError:
    return OldInterfaceError(
        f"The env's {sign}, as in the old Gym interface. Follow Gymnasium's: "
        "reset(seed=None, options=None) returns (observation, info), and step returns "
        "(observation, reward, terminated, truncated, info). Or wrap it with shimmy."
    )
