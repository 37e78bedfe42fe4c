"""Learning in minibatches from whole episodes, which may have taken several rounds."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from exarl_lite.agents.learners.lengths import RowLength, lengths_chosen
from exarl_lite.agents.learners.minibatches import Minibatch, MinibatchLearner
from exarl_lite.agents.learners.trial import SMALL_ROLLOUT
from exarl_lite.agents.schedule import LONGEST_ROW
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.data import packing
from exarl_lite.data.buffers.fresh_episodes import FreshEpisodes, Pieces
from exarl_lite.data.buffers.returns import clipped
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models import layout
from exarl_lite.models.keras.distributions import distribution_of
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Tensor, Timesteps, Trajectory

_WAITING = "episodes_"  # the prefix of those episodes' arrays in a checkpoint


class EpisodeLearner(MinibatchLearner):
    """A round learns from the episodes that ended in it.

    Their first steps may come from older weights, which counts as staleness does under `async`.
    """

    def __init__(
        self,
        settings: AgentSettings,
        networks: Mapping[str, KerasNetwork],
        replicas: Replicas,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(settings, networks, replicas, stopwatch)
        self._episodes = FreshEpisodes(LONGEST_ROW)
        self._row_length = RowLength(LONGEST_ROW + settings.rollout_length - 1, replicas)
        self._state_size = 0  # until an episode has had to be cut
        self._forward = self.trainer.compile_inference(self._log_prob_and_value)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        super().add(actor, trajectory)
        self._episodes.add(actor, trajectory)

    def finish(self) -> None:
        self._episodes.close_all()
        self.learn_from(())

    def learn_from(self, taken: Sequence[Trajectory]) -> None:
        s, pieces = self.settings, self._episodes.take()
        self._row_length.update(pieces.longest if pieces else 0)
        if not self.replicas.totals(pieces is not None)[0]:
            return
        length = self._row_length.settle()
        size = max(1, round(s.batch_size / length / self.replicas.size))  # rows of a minibatch
        if pieces is None:
            self._standardised(np.zeros(0))
            for _ in range(self._minibatches_for(0, size)):
                self.update(None, s.epochs)
            return
        rows = self._with_advantages(pieces, pieces.rows(length), size)
        per_epoch = self._minibatches_for(len(rows.valid), size)
        epochs = (self._rng.permutation(len(rows.valid)) for _ in range(s.epochs))
        order = np.array([np.resize(epoch, per_epoch * size) for epoch in epochs])
        for indices in order.reshape(per_epoch, s.epochs, size):  # in calls of one size
            with self.stopwatch.during("sampling"):
                batches = keras.tree.map_structure(lambda x, at=indices: x[at], rows)
            self.update(batches, s.epochs)

    def _learn_from_made_up_steps(self) -> None:
        self._rng, self._row_length = np.random.default_rng(0), copy.copy(self._row_length)
        self._episodes = FreshEpisodes(LONGEST_ROW)
        self._episodes.add(0, self.made_up_rollout(SMALL_ROLLOUT))
        self.finish()

    def _with_advantages(self, pieces: Pieces, places: Array, size: int) -> Minibatch:
        if pieces.states:
            self._state_size = layout.size(self.blueprint.state)
        state = np.zeros((len(places), self._state_size), np.float32)
        for row, start in enumerate(places[:, 0].tolist()):
            state[row] = pieces.states.get(start, 0)
        log_prob, value = np.zeros((2, len(pieces.valid)), np.float32)
        for some in np.resize(np.arange(len(places)), (-(-len(places) // size), size)):
            at = places[some]
            given = pieces.steps.select(at), state[some], pieces.action[at]
            found = self._forward(given, self.normalizer.flat)
            # Padding repeats a last observation, whose first place alone has the right memory.
            real = np.diff(at, prepend=-1) != 0
            log_prob[at[real]], value[at[real]] = (x[real] for x in found)

        advantage, valid = self._gae(pieces, value), pieces.valid
        weighted = self._weighted(advantage, log_prob - pieces.log_prob, valid)
        at = places[:, :-1]
        columns = (x[at] for x in (pieces.action, log_prob, weighted, value + advantage, valid))
        return Minibatch(pieces.steps.select(at), state, *columns)

    def _gae(self, pieces: Pieces, value: Array) -> Array:
        """In NumPy, as the pieces' total length differs in every round."""
        reward = clipped(pieces.reward, self.normalizer.reward_limit)
        discount = np.where(pieces.terminated, 0, self._gamma ** pieces.duration.astype(float))
        error = reward * self.normalizer.get(REWARD_SCALE) + discount * np.roll(value, -1) - value
        advantage, later = np.zeros_like(value), 0.0
        decay = discount * self.settings.gae_lambda
        for t in reversed(range(len(value))):
            advantage[t] = later = (error.item(t) + decay.item(t) * later) * pieces.valid.item(t)
        return advantage

    def _log_prob_and_value(
        self, passes: Passes, given: tuple[Timesteps, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        steps, state, action = given
        outputs, _ = passes.run("online", steps, passes.state(state))
        distribution = distribution_of(self.blueprint.spec)
        log_prob, _ = distribution.log_prob_and_entropy(outputs, steps.action_mask, action)
        return log_prob, outputs[VALUE][:, :, 0]

    def chosen(self) -> dict[str, float]:
        return lengths_chosen(self.settings, self._row_length.steps)

    def get_state(self) -> dict[str, Array]:
        return super().get_state() | self._row_length.get_state()

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        self._row_length.set_state(stored)

    def get_replay(self) -> Arrays:
        return {**super().get_replay(), **packing.as_arrays(self._episodes.waiting(), _WAITING)}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        super().set_replay(replays)
        for episode in self.own_share(replays, _WAITING):
            self._episodes.add(0, episode)
            self._episodes.close_all()


def minibatch_learner(settings: AgentSettings, *others: Any) -> MinibatchLearner:
    return (MinibatchLearner if settings.sequence_length else EpisodeLearner)(settings, *others)
