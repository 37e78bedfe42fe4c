"""The half of an agent that actors run, in NumPy: how it explores, and what it sends."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite import seeding
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.settings import AgentSettings, agent_settings
from exarl_lite.config.settings import Settings
from exarl_lite.data.discounts import LONGEST_TRIAL
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.models.numpy.distributions import (
    Stochastic,
    at_random,
    distribution_of,
    noise_near_limits,
)
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.request import CAUTION, EPSILON_ACTING, Q_BY_DISCOUNT, Q_VALUES
from exarl_lite.models.spec import ACTING_DISCOUNT, ModelSpec
from exarl_lite.trajectory import DISCOUNT_INDEX, Array, Timesteps

_LADDER_STEEPNESS = 7
_SHARE_OF_TRIALS = 0.5  # in which the discount is drawn at random
_MORE_NOISE, _MORE_NOISE_STEPS, _TEACHERS_NOISE = 3, 1000, 0.6  # see `_factor_for_model`
_erf = np.vectorize(math.erf, otypes=[np.float32])


def exploration_rates(settings: AgentSettings, env_steps: int, total_envs: int) -> Array:
    """The epsilon of every env of the run, after `env_steps` over all of them."""
    first, last = settings.epsilon, settings.epsilon_min
    progress = min(1.0, env_steps / settings.epsilon_decay_steps)
    if env_steps < settings.min_replay_size and not settings.starts_trained:
        return np.ones(total_envs)
    if settings.epsilon_schedule == "ladder":  # Horgan et al. (2018)
        rungs = np.linspace(0, 1, total_envs) if total_envs > 1 else np.array([0.25])
        return first ** (1 + _LADDER_STEEPNESS * rungs)
    if settings.epsilon_schedule == "exponential":
        return np.full(total_envs, first * (last / first) ** progress)
    if settings.epsilon_schedule == "hyperbolic":
        return np.full(total_envs, 1 / (1 / first + (1 / last - 1 / first) * progress))
    return np.full(total_envs, first + (last - first) * progress)


class Behaviour:
    """How one actor acts while training. This one acts at random, and the others vary it."""

    def __init__(self, settings: AgentSettings, spec: ModelSpec, actor: int, actors: int) -> None:
        self.schedule = schedule_of(settings, actors)
        self.extras: dict[str, Array] = {}  # what it adds to the current rollout; see `Trajectory`
        self._settings, self._actor, self._actors = settings, actor, actors
        self._distribution = distribution_of(spec)
        self._shape = self.schedule.rollout_length, settings.rows_per_actor
        self._rng = seeding.generator(settings.seed, seeding.Stream.EXPLORATION, actor)

    def begin_rollout(self, env_steps: int, statistics: Mapping[str, Array]) -> None:
        """`env_steps` counts over all actors; schedules follow it."""

    def act(self, t: int, outputs: Outputs, seen: Timesteps) -> Array:
        """The actions for step `t` of the rollout, (envs, dimensions)."""
        return at_random(self._distribution.actions, seen.action_mask, self._rng)

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        """For a whole rollout's actions, (envs, time). It is zero unless the learner needs it."""
        return np.zeros(action.shape[:2], np.float32)


class EpsilonGreedy(Behaviour):
    """Each dimension of an action explores on its own."""

    _epsilon_at = -1  # env steps; past the end of its schedule, epsilon is not computed again

    def begin_rollout(self, env_steps: int, statistics: Mapping[str, Array]) -> None:
        s = self._settings
        env_steps = min(env_steps, max(s.epsilon_decay_steps, s.min_replay_size))
        if env_steps != self._epsilon_at:
            rates = exploration_rates(s, env_steps, self._actors * self._shape[1])
            # Interleaved, so that a slow actor does not hold all of one end of the ladder.
            self._epsilon, self._epsilon_at = rates[self._actor :: self._actors, None], env_steps
        shape = *self._shape, self._distribution.actions.dimensions
        self._explores = self._rng.random(shape) < self._epsilon
        self._exploring_steps = set(self._explores.nonzero()[0].tolist())

    def act(self, t: int, outputs: Outputs, seen: Timesteps) -> Array:
        action = self._distribution.best(outputs, seen.action_mask)
        if t in self._exploring_steps:
            return np.where(self._explores[t], super().act(t, outputs, seen), action)
        return action


class EpsilonGreedyByDiscount(EpsilonGreedy):
    """Each episode acts by one discount, which is either the best so far or a random one."""

    def __init__(self, settings: AgentSettings, spec: ModelSpec, actor: int, actors: int) -> None:
        super().__init__(settings, spec, actor, actors)
        self._count, self._envs = len(spec.discounts), np.arange(settings.rows_per_actor)
        self._index, self._age = np.zeros((2, settings.rows_per_actor), int)

    def begin_rollout(self, env_steps: int, statistics: Mapping[str, Array]) -> None:
        super().begin_rollout(env_steps, statistics)
        on_trial = self._rng.random(self._shape) < _SHARE_OF_TRIALS
        drawn = self._rng.integers(self._count, size=self._shape)
        self._next = np.where(on_trial, drawn, int(statistics[ACTING_DISCOUNT]))
        self.extras, self._t = {DISCOUNT_INDEX: np.zeros(self._shape[::-1], np.int8)}, -1

    def act(self, t: int, outputs: Outputs, seen: Timesteps) -> Array:
        self._age = np.where(seen.episode_start, 0, self._age + (t != self._t))
        self._index = np.where(self._age % LONGEST_TRIAL, self._index, self._next[t])
        self.extras[DISCOUNT_INDEX][:, t] = self._index
        self._t = t  # a step comes twice when an env restarts
        return super().act(t, {Q_VALUES: outputs[Q_BY_DISCOUNT][self._envs, self._index]}, seen)


class Sampling(Behaviour):
    """The policy's own spread is all the exploration there is."""

    _distribution: Stochastic

    def begin_rollout(self, env_steps: int, statistics: Mapping[str, Array]) -> None:
        self._warming_up = (
            env_steps < self.schedule.warm_up_steps and not self._settings.starts_trained
        )
        self._noise = self._distribution.noise(self._shape, self._rng)

    def act(self, t: int, outputs: Outputs, seen: Timesteps) -> Array:
        if self._warming_up:
            return super().act(t, outputs, seen)
        return self._distribution.sample(outputs, seen.action_mask, self._noise[t])

    def log_prob(self, outputs: Sequence[Outputs], action_mask: Array, action: Array) -> Array:
        if self.schedule.replays:
            return super().log_prob(outputs, action_mask, action)
        heads = self._distribution.heads
        stacked = {name: np.array([x[name] for x in outputs]).swapaxes(0, 1) for name in heads}
        return self._distribution.log_prob(stacked, action_mask, action)


class NoisyBox(Behaviour):
    """Noise on Box actions. It may be correlated in time, as replay needs no probabilities.

    Replay holds the action that the env got, which is within the bounds.
    """

    def __init__(self, settings: AgentSettings, spec: ModelSpec, actor: int, actors: int) -> None:
        super().__init__(settings, spec, actor, actors)
        self._last: Array | None = None  # the noise of the step before
        sides = zip(self._distribution.actions.bounds, (-1, 1), strict=True)
        self._bounds = [np.where(np.isinf(x), x, side).astype(np.float32) for x, side in sides]
        self._gain = Control(spec.env.control, self._distribution.actions).noise_gain

    def begin_rollout(self, env_steps: int, statistics: Mapping[str, Array]) -> None:
        self._warming_up = env_steps < self.schedule.warm_up_steps
        self._factor = self._factor_for_model(env_steps) if self.schedule.learns_model else 1

    def _factor_for_model(self, env_steps: int) -> float:
        """A first model must see more of the plant than a poor policy visits, if that is safe.

        A teacher gets less noise, because a simple controller may amplify it.
        """
        s = self._settings
        if s.starts_trained or s.initial_noise:
            return _TEACHERS_NOISE if env_steps < s.driven_steps else 1
        return 1 + _MORE_NOISE * math.exp(-env_steps / _MORE_NOISE_STEPS)

    def act(self, t: int, outputs: Outputs, seen: Timesteps) -> Array:
        s, distribution, noise = self._settings, self._distribution, self._next_noise()
        if self.schedule.learns_model and CAUTION in outputs and not self._warming_up:
            noise = noise * noise_near_limits(outputs[CAUTION])
        if self._warming_up and s.initial_noise is not None:
            size = self._factor * s.initial_noise * self._gain
            action = distribution.best(outputs, seen.action_mask) + size * noise
        elif self._warming_up and not s.starts_trained:
            action = _erf(noise / math.sqrt(2))  # which is uniform
        elif isinstance(distribution, Stochastic):
            action = distribution.sample(outputs, seen.action_mask, noise)
        else:
            size = self._factor * s.action_noise * self._gain
            action = distribution.best(outputs, seen.action_mask) + size * noise
        return action.clip(*self._bounds)

    def _next_noise(self) -> Array:
        """Standard normal at every step: a stationary Ornstein-Uhlenbeck process."""
        shape, kept = (self._shape[1], self._distribution.actions.dimensions), self._last
        noise = self._rng.standard_normal(shape, np.float32)
        if kept is not None and (correlation := self._settings.noise_correlation):
            noise = correlation * kept + math.sqrt(1 - correlation**2) * noise
        self._last = noise
        return noise


def make_behaviour(settings: Settings, spec: ModelSpec, actor: int, actors: int) -> Behaviour:
    kind: type[Behaviour] = Sampling
    if not settings.learns:
        kind = Behaviour
    elif spec.acting == EPSILON_ACTING:
        kind = EpsilonGreedyByDiscount if spec.discounts else EpsilonGreedy
    elif spec.env.actions.kind == "box" and schedule_of(settings).replays:
        kind = NoisyBox
    return kind(agent_settings(settings), spec, actor, actors)
