"""The one record that flows from actor to buffer to loss."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = Mapping[str, Array | list[Array]]  # for a checkpoint; a list is one array, in pieces
Tensor = Any  # a backend tensor in the learner, or anything that converts to one
# Names in `Trajectory.extras`. Any others are keys of the env's `info`.
ADVICE = "advice"  # the action that the teacher would take, for as long as it is asked
DISCOUNT_INDEX = "discount_index"  # which of several discounts acted
EVALUATED = "evaluated"  # marks episodes that an evaluation played, and that are learned from


def excess_names(bounds: int) -> tuple[str, ...]:
    """For each bound of the limits: how far beyond it a step went. Within it, that is negative."""
    return tuple(f"limit_excess/{index}" for index in range(bounds))


class Timesteps(NamedTuple):
    """All that a model sees at a step, in raw values. The fields share their leading axes."""

    observation: tuple[Array, ...]  # one array per part of the observation space
    previous_action: Array  # (..., action dimensions); meaningless at an episode's start
    previous_reward: Array  # zero at an episode's start
    episode_start: Array
    action_mask: Array  # (..., choices), true where legal

    def map(self, function: Callable[[Any], Any]) -> Timesteps:
        return Timesteps(tuple(map(function, self.observation)), *map(function, self[1:]))

    def arrays(self) -> tuple[Array, ...]:
        return (*self.observation, *self[1:])

    def select(self, index: Any) -> Timesteps:
        """Index every array alike, as in `steps.select(np.s_[:, 1:])`."""
        return self.map(operator.itemgetter(index))


def concatenate(records: Sequence[Timesteps]) -> Timesteps:
    return _by_field(records).map(np.concatenate)


def stack_in_time(records: Sequence[Timesteps]) -> Timesteps:
    """Records of (envs, ...) become one of (envs, time, ...)."""
    return _by_field(records).map(lambda arrays: np.array(arrays).swapaxes(0, 1))


def _by_field(records: Sequence[Timesteps]) -> Timesteps:
    """With a tuple of arrays, one per record, in place of each array."""
    observations, *rest = zip(*records, strict=True)
    fields: list[Any] = [tuple(zip(*observations, strict=True)), *rest]
    return Timesteps._make(fields)


class Trajectory(NamedTuple):
    """A fixed rollout of experience from one actor. Arrays are (envs, time) unless noted.

    Index t is the transition out of `steps[:, t]`. Where that ends an episode, `steps[:, t + 1]`
    is the next episode's first step, and the true last one is in `final_steps`.

    Between two episodes a row may wait, as for an autoreset or an agent's return. Such steps are
    not `valid`. They are marked as an episode's start, and have no reward and no ending.
    """

    steps: Timesteps  # (envs, time + 1, ...); the last column starts the next rollout
    action: Array  # (envs, time, action dimensions)
    reward: Array
    terminated: Array
    truncated: Array  # never true where terminated is
    episode_step: Array  # how many steps the episode had taken before this one
    log_prob: Array  # of the action, under the policy that chose it; zero for replay
    final_steps: Timesteps  # (ended episodes, ...), in row-major order of `ended`
    final_value: Array  # the critic's value of the last step where truncated, else zero
    has_state: Array  # where the model's incoming state was kept
    state: Array  # (kept states, state size), in row-major order of `has_state`
    restarted: Array  # (envs,): rebuilt at the first step, so not going on from the rollout before
    policy_version: int  # the learner's count of updates when these weights were sent
    valid: Array | None = None  # None if the env's rows never wait
    duration: Array | None = None  # of each step, in usual steps. None: every one lasted 1
    # Any other arrays of (envs, time, ...) that the learner needs, by name. NaN means no value.
    extras: dict[str, Array] = {}  # noqa: RUF012

    def extra(self, name: str) -> Array:
        """One of the `extras`. A rollout that lacks it, as a demonstration may, gives NaN."""
        values = self.extras.get(name)
        return np.full(self.reward.shape, np.nan, np.float32) if values is None else values

    @property
    def is_evaluation(self) -> bool:
        return EVALUATED in self.extras

    @property
    def env_steps(self) -> int:
        """How many training steps it counts as."""
        if EVALUATED in self.extras:
            return 0
        return self.reward.size if self.valid is None else int(np.count_nonzero(self.valid))

    def where_valid(self, values: Array) -> Array:
        """(envs, time, ...) -> the same or, if rows may wait, (env steps, ...)."""
        return values if self.valid is None else values[self.valid]

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    def part(self, envs: slice = slice(None), times: slice = slice(None)) -> Trajectory:
        """The steps of these envs at these times."""
        start, stop, _ = times.indices(self.reward.shape[1])
        kept = np.zeros(self.reward.shape, bool)
        kept[envs, times] = True
        timed = {name: getattr(self, name) for name in TIMED_FIELDS}
        return self._replace(
            steps=self.steps.select((envs, slice(start, stop + 1))),
            final_steps=self.final_steps.select(kept[self.ended]),
            state=self.state[kept[self.has_state]],
            restarted=self.restarted[envs] & (start == 0),
            extras={name: x[envs, times] for name, x in self.extras.items()},
            **{name: x[envs, times] for name, x in timed.items() if x is not None},
        )


def resumed(actor: int) -> int:
    """The id under which a learner gets the steps that `actor` took after the last checkpoint."""
    return -2 - actor


TIMED_FIELDS = (  # those of a `Trajectory` that are (envs, time, ...), unless they are None
    *("action", "reward", "terminated", "truncated", "episode_step", "log_prob", "final_value"),
    *("has_state", "valid", "duration"),
)
