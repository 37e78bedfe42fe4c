"""Plays a policy in the model, against the disturbances that the log has recorded.

What the model fails to predict of a logged step is taken as that step's disturbance: the noise, a
change of load, or a new set point. The policy meets the same ones in the same order (Buesing et
al., 2019). So with the logged actions the model gives back the log exactly, and any difference from
the log is due to the policy.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.model_based.numpy_model import NumpyModel
from exarl_lite.agents.model_based.predictions import Heads, disagreement_of
from exarl_lite.agents.offline.excitation import LATER, Excitation, t_statistic
from exarl_lite.agents.teaching.recorded import Recorded, as_trajectory, next_observations
from exarl_lite.envs.actions import Actions
from exarl_lite.policy.deployed import DeployedNetwork
from exarl_lite.trajectory import Array, Timesteps

RewardFunction = Callable[[Array, Array, Array], float]
LONGEST_EPISODE = 1000  # steps, without n_steps
_FEWEST_EPISODES, _MOST_EPISODES = 3, 60
_CLEARLY_MISSED, _SHARE_MISSED = 5.0, 0.45  # in standard errors, and as a share of the effect
_STEPS_BEFORE = 32  # that the model sees before an episode that begins within the log


class Episodes(NamedTuple):
    """The log, cut into episodes of one length, so that their returns can be compared."""

    length: int
    starts: Array  # the rows at which the policy takes over
    returns: Array  # the log's own, for each start
    mean_return: float  # of the whole log


class Played(NamedTuple):
    """Arrays are (members, episodes, ...)."""

    returns: Array
    ended: Array  # the chance that the episode is terminated
    broken: Array  # by bound: the share of steps beyond it
    readings: Array  # (..., steps, entries) of the first episode alone, in the plant's units
    actions: Array  # likewise
    disagreement: float  # of the members on a step's change, over all the steps that are reached


def episodes_of(recorded: Recorded, n_steps: int | None) -> Episodes:
    """Without `n_steps`, the length is that of the stretch in which a typical step lies."""
    stops = np.flatnonzero(recorded.ended) + 1
    lengths, count = np.diff(stops, prepend=0), len(recorded.ended)
    usual = int(np.median(np.repeat(lengths, lengths)))
    length = min(n_steps or min(usual, LONGEST_EPISODE, max(1, count // _FEWEST_EPISODES)), count)
    starts = np.concatenate(
        [np.arange(stop - x, stop, length) for stop, x in zip(stops, lengths, strict=True)]
    )
    ends = np.append(starts[1:], count)
    shares = np.where(recorded.terminated[ends - 1], 1, (ends - starts) / length)
    sums = np.add.reduceat(recorded.reward.astype(float), starts)
    (kept,) = (shares >= min(0.5, shares.max())).nonzero()
    kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), _MOST_EPISODES)).round().astype(int)]
    return Episodes(length, starts[kept], (sums / shares)[kept], float(sums.sum() / shares.sum()))


class _Logged(NamedTuple):
    """One step of every row."""

    rows: Array  # in the log
    steps: Timesteps
    state: Array  # the model's, on entering it
    action: Array
    disturbance: Array
    excess: Array  # the part of the real one that the model does not predict


class Simulation:
    """Its rows are each member of the ensemble on each episode."""

    def __init__(
        self,
        model: NumpyModel,
        recorded: Recorded,
        episodes: Episodes,
        excess: Sequence[Array],  # by bound, for each logged step
        excess_units: Array,  # by bound: that of the model's prediction
        reward_function: RewardFunction | None,  # is used in place of the model's rewards
    ) -> None:
        self._model, self._units, self._reward_function = model, excess_units, reward_function
        self._actions, self._shape = (
            Actions(model.env.actions),
            (model.members, len(episodes.starts)),
        )
        self._member = np.arange(model.members).repeat(len(episodes.starts))
        self._logged = list(self._disturbances(recorded, episodes, excess))

    def _disturbances(
        self, recorded: Recorded, episodes: Episodes, excess: Sequence[Array]
    ) -> Iterator[_Logged]:
        """An episode that the log cuts short goes on with the disturbances of the next."""
        model, every = self._model, as_trajectory(recorded).steps.select(0)
        following, starts = next_observations(recorded), np.tile(episodes.starts, model.members)
        state = model.initial_state(len(starts))
        for time in range(-_STEPS_BEFORE, episodes.length):
            rows = (starts + time) % len(recorded.action)
            steps, action = every.select(rows), recorded.action[rows]
            expected = model.expect(steps, state, action, self._member)
            if time >= 0:
                later = tuple(x[rows] for x in following)
                change = model.vector.of(later) - model.vector.of(steps.observation)
                heads = model.outcome_heads(expected, model.following(steps, action, change))
                real = np.reshape([x[rows] for x in excess], (len(excess), len(rows))).T
                missed = real - self._excess(heads)
                yield _Logged(rows, steps, state, action, change - expected.change, missed)
            state = expected.state

    def play(self, policy: DeployedNetwork | None) -> Played:
        """Without a policy, it takes the logged actions."""
        model, rows = self._model, len(self._member)
        steps, state = self._logged[0][1:3]
        memory = state if policy is None else policy.initial_state(rows)
        returns, going, course = np.zeros(rows), np.ones(rows), []
        broken, reached, disagreement = np.zeros((rows, len(self._units))), [], []
        for time, logged in enumerate(self._logged):
            if policy is None:
                steps, state, action = logged[1:4]
            else:
                seen = steps._replace(episode_start=np.full(rows, not time))
                outputs, memory = policy(seen, memory, False)
                action = policy.best_action(outputs, steps.action_mask).clip(-1, 1)
            expected = model.expect(steps, state, action, self._member)
            following = model.following(steps, action, expected.change + logged.disturbance)
            heads = model.outcome_heads(expected, following)
            reward, end_chance, end_reward, _ = model.outcome(heads, self._member)
            course.append(in_units := (self._readings(steps), self._applied(steps, action)))
            if self._reward_function is not None:
                given = zip(reward, *in_units, self._readings(following), strict=True)
                reward = np.array([_reward_or(self._reward_function, *x) for x in given])
            returns += going * ((1 - end_chance) * reward + end_chance * end_reward)
            broken += (self._excess(heads) + logged.excess > 0) / len(self._logged)
            reached.append(going)
            disagreement.append(disagreement_of(expected.heads, model.known.is_predicted, np)[:, 0])
            steps, state, going = following, expected.state, going * (1 - end_chance)
        readings, actions = (np.stack(x, 1)[:: self._shape[1]] for x in zip(*course, strict=True))
        by_member = broken.reshape(*self._shape, len(self._units))
        return Played(
            returns.reshape(self._shape),
            1 - going.reshape(self._shape),
            by_member,
            readings,
            actions,
            float(np.average(disagreement, weights=reached)),
        )

    def misses_effect_of(self, action: Excitation) -> bool:
        """Whether the disturbances still hold much of what the action's free moves have done.

        A model that ignores an action gives back the log for any policy, and all its members agree.
        """
        count = self._shape[1]
        moves = np.array([action.moves[x.rows[:count]] for x in self._logged])  # (time, episodes)
        errors = np.array([x.disturbance for x in self._logged]) * self._model.known.is_predicted
        errors = errors.reshape(len(moves), *self._shape, -1).mean(axis=1)
        sums, found = np.cumsum([0 * errors[0], *errors], axis=0), 0.0
        # Sums over a few steps forgive a delay that is one step off.
        for span in (x for x in LATER if x <= len(moves)):
            earlier = moves[: len(moves) + 1 - span]
            if steps := int(np.count_nonzero(earlier)):
                later = (sums[span:] - sums[:-span])[earlier != 0]
                found = max(found, t_statistic(earlier[earlier != 0], later - later.mean(0), steps))
        whole = action.effect * min(1.0, np.count_nonzero(moves) / action.steps) ** 0.5
        return found > max(_CLEARLY_MISSED, _SHARE_MISSED * whole)

    def _excess(self, heads: Heads) -> Array:
        """(rows, bounds), but for a constant."""
        if not len(self._units):
            return np.zeros((len(self._member), 0))
        own = np.arange(len(self._member)), self._member
        return self._units * (heads["excess"] + heads["linear_excess"])[own]

    def _readings(self, steps: Timesteps) -> Array:
        return steps.observation[0].astype(float)

    def _applied(self, steps: Timesteps, action: Array) -> Array:
        if (control := self._model.known.control).spec.moves_actions:
            action = control.applied(action, control.split(steps.observation[-1]))
        origin, step = self._actions.affine
        return origin + step * action


def _reward_or(function: RewardFunction, predicted: float, *step: Array) -> float:
    """The model may predict readings that no plant gives, such as a flow a little below 0."""
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        if math.isfinite(reward := np.asarray(function(*(x.copy() for x in step)), float).item()):
            return reward
    return predicted
