"""The batch that a loss is given. docs/algorithms.md is its manual."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.errors import UsageError
from exarl_lite.learning.bound_network import BoundNetwork
from exarl_lite.models.keras import distributions
from exarl_lite.models.keras.network import Named
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.trajectory import ADVICE, Tensor, Timesteps

StepLoss = Callable[[Any], Tensor]  # an `Agent`'s: a batch's terms -> the loss of each step


class Sequences(NamedTuple):
    """A learner's batch, in the one form that serves every source of data."""

    steps: Timesteps  # (batch, burn-in + time + any that follow, ...)
    state: Tensor  # (batch, state size or 0): of the network that acts, before the first step
    action: Tensor  # (batch, time, action dimensions)
    fields: Named  # the source's own, each (batch, time)
    extras: Named  # see `Trajectory`; each (batch, time, ...)
    burn_in: int = 0
    lookahead_in_training: bool = False  # the training pass covers the steps that follow, too
    bootstrap: Tensor | None = None  # (batch, time): each one's next step, counted from the second
    valid: Tensor | None = None  # (batch, time), false for padding
    weight: Tensor | None = None  # (batch,)
    discounts_ahead: tuple[Tensor, ...] = ()  # on the steps within an n-step return

    @property
    def time(self) -> int:
        return self.action.shape[1]

    def after_burn_in(self, first: int, stop: int | None = None) -> Timesteps:
        start = self.burn_in
        return self.steps.select(np.s_[:, start + first : stop and start + stop])

    def mean(self, values: Tensor) -> Tensor:
        """The mean of (batch, time), without the padding."""
        if (valid := self.valid) is None:
            return ops.mean(values)
        return ops.sum(ops.where(valid, values, 0.0)) / ops.sum(ops.cast(valid, "float32"))

    def at_next(self, later: Tensor) -> Tensor:
        """From the second step after burn-in, (batch, steps, ...) -> (batch, time, ...)."""
        if later.shape[1] < self.time:
            raise UsageError("The agent's loss asks for the next step, but minibatches have none.")
        if self.bootstrap is None or later.shape[1] == 1:
            return later
        batch, steps, *shape = later.shape
        rows = self.bootstrap + np.arange(batch, dtype=np.int32)[:, None] * steps
        return ops.take(ops.reshape(later, (batch * steps, *shape)), rows, axis=0)


class Batch:
    """Tensors are (batch, time, ...). Which of them there are depends on the source of data."""

    def __init__(
        self, sequences: Sequences, acting: BoundNetwork, key: Tensor, number: Tensor
    ) -> None:
        self._sequences, self._acting, self._key, self._number = sequences, acting, key, number
        self._distribution = distributions.distribution_of(acting.network.spec)
        self._combinations = self._distribution.combinations
        self._masks = self._combinations.mask(sequences.steps.action_mask[:, sequences.burn_in :])
        self._draws = itertools.count()
        self.action, self.action_mask = sequences.action, self._masks[:, : sequences.time]
        self.discounts_ahead = sequences.discounts_ahead

    def __getattr__(self, name: str) -> Tensor:
        if name not in self._sequences.fields:
            raise _NoSuchFieldError(
                f"The agent's loss asks for batch.{name}, but with its data a batch has "
                f"{', '.join(['observation', 'action', 'action_mask', *self._sequences.fields])}."
            )
        return self._sequences.fields[name]

    @property
    def steps(self) -> Timesteps:
        """Those that are learned from, before any scaling."""
        return self._sequences.after_burn_in(0, self._sequences.time)

    @property
    def is_valid(self) -> Tensor:
        """False for padding."""
        valid = self._sequences.valid
        return ops.ones(self.action.shape[:2], "bool") if valid is None else valid

    @property
    def observation(self) -> Tensor:
        """(batch, time, width): all parts, scaled as the networks see them, in one vector."""
        return self._observations(self.steps)

    @property
    def next_observation(self) -> Tensor:
        return self._sequences.at_next(self._observations(self._sequences.after_burn_in(1)))

    def _observations(self, steps: Timesteps) -> Tensor:
        parts, leading = self._acting.scaled_observation(steps), steps.episode_start.shape
        flat = (ops.reshape(x, (*leading, math.prod(x.shape[1:]))) for x in parts)
        return ops.concatenate([ops.cast(x, "float32") for x in flat], axis=-1)

    @property
    def inputs(self) -> Named:
        """All that a network is given at the steps that are learned from, for `apply`."""
        steps = self.steps
        return {
            "observation": self.observation,
            "previous_action": steps.previous_action,
            "previous_reward": steps.previous_reward * self._acting.statistics[REWARD_SCALE],
            "episode_start": steps.episode_start,
        }

    @property
    def extras(self) -> Named:
        """The named values of each step. They are 0 where a step has none."""
        extras = self._sequences.extras
        numbers = {x: ops.where(self.has(x), y, 0.0) for x, y in extras.items() if x != ADVICE}
        return _Extras(extras | numbers)

    def has(self, name: str) -> Tensor:
        """True where a step has this entry of `extras`."""
        values = _Extras(self._sequences.extras)[name]
        values = values[:, :, 0] if name == ADVICE else values
        return ops.logical_not(ops.isnan(ops.cast(values, "float32")))

    @property
    def next_action_mask(self) -> Tensor:
        return self._sequences.at_next(self._masks[:, 1:])

    def mean(self, values: Tensor) -> Tensor:
        """The mean of (batch, time), over the steps that are learned from."""
        return self._sequences.mean(values)

    def value_of(self, values: Tensor, action: Tensor) -> Tensor:
        """(batch, time, ..., width) at a discrete action -> (batch, time, ...)."""
        index = self._combinations.index(action)
        return distributions.value_of(self._distribution.scored, values, index)

    def best_action(self, values: Tensor, action_mask: Tensor) -> Tensor:
        """The best legal action by (batch, time, ..., width), averaged over the middle axes."""
        values = distributions.averaged(values, 2)
        scores = distributions.legal_scores(self._distribution.scored, values, action_mask)
        return self._combinations.action(distributions.first_best(scores))

    def best_value(self, values: Tensor, action_mask: Tensor) -> Tensor:
        """(batch, time, width) -> (batch, time): the value of the best legal action."""
        scores = distributions.legal_scores(self._distribution.scored, values, action_mask)
        return ops.mean(ops.max(scores, axis=-1), axis=-1)

    def log_prob_and_entropy(self, outputs: Named) -> tuple[Tensor, Tensor]:
        """For the actions taken, under the policy whose heads gave `outputs`."""
        return self._distribution.log_prob_and_entropy(outputs, self.steps.action_mask, self.action)

    def sample(self, outputs: Named) -> tuple[Tensor, Tensor]:
        """A new action from the policy whose heads gave `outputs`, and its log-probability."""
        return self._distribution.sample(outputs, self.noise)

    def noise(self, shape: tuple[int, ...]) -> Tensor:
        """Standard normal. It is new in every call and every update, and follows the run's seed."""
        key = ops.bitwise_xor(self._key, next(self._draws))
        return backend.normal(tuple(shape), key, self._number)


class _NoSuchFieldError(UsageError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


class _Extras(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise UsageError(
            f"The agent's loss asks for the extra {name!r}, but its batch has {list(self)}. "
            "Add it to the Algorithm's info_keys."
        )
