"""The learned model, run in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.model_based import predictions
from exarl_lite.agents.model_based.algorithm import MEMBERS, MODEL
from exarl_lite.agents.model_based.known_inputs import KnownInputs
from exarl_lite.data import outcomes
from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.observation_vector import ObservationVector
from exarl_lite.models.spec import CHANGE_SIZE, Blueprint, ModelSpec
from exarl_lite.trajectory import Array, Timesteps


class Expected(NamedTuple):
    """What the model makes of a step and its action. Arrays have a row for each episode."""

    change: Array  # of the scaled observation
    noise: Array  # the standard deviation of the rest of that change
    state: Array  # the model's, on entering the next step
    heads: predictions.Heads


class Predicted(NamedTuple):
    """The result of a step. Arrays have a row for each episode that is played."""

    steps: Timesteps  # with the reward, in the env's units
    state: Array  # the model's, on entering `steps`
    terminated: Array
    duration: Array


class NumpyModel:
    """Each row follows its own `member` of the ensemble."""

    members = MEMBERS

    def __init__(
        self, blueprint: Blueprint, acting: ModelSpec, stored: Mapping[str, Array]
    ) -> None:
        """`stored` is the learner's state, and `acting` is the spec of its policy."""
        named = layout.views(acting.statistics_layout(), stored["statistics"])
        statistics = layout.flatten(blueprint.spec.statistics_layout(), named)
        self.env = blueprint.spec.env
        self.scales = outcomes.OutcomeScales(*stored[outcomes.STORED_NAME].tolist())
        self.vector = ObservationVector(blueprint.spec, statistics)
        self._network = NumpyNetwork(blueprint, {})
        self._network.load(Snapshot(0, stored[f"{MODEL}.weights"], statistics))
        self.known = KnownInputs(blueprint.spec, self._network.statistics, np)

    def initial_state(self, rows: int) -> Array:
        return self._network.initial_state(rows)

    def state_after(self, steps: Timesteps, state: Array) -> Array:
        """Lets the model see a real step."""
        return self._network(steps, state, action=steps.previous_action)[1]

    def expect(self, steps: Timesteps, state: Array, action: Array, member: Array) -> Expected:
        heads, state = self._network(steps, state, action=action)
        usual = self._network.statistics[CHANGE_SIZE]
        change = predictions.change_of(heads)[np.arange(len(action)), member]
        noise = predictions.NOISE_PER_SCALE * np.exp(predictions.log_noise_of(heads, np))
        return Expected(change * usual, noise * usual, state, heads)

    def following(self, steps: Timesteps, action: Array, change: Array) -> Timesteps:
        """The step to which a `change` of the scaled observation leads."""
        before, largest = self.vector.of(steps.observation), predictions.LARGEST_OBSERVATION
        after = self.known.corrected(before, action, (before + change).clip(-largest, largest))
        never = np.zeros(len(action), bool)
        return steps._replace(
            observation=self.vector.parts(after), previous_action=action, episode_start=never
        )

    def outcome_heads(self, expected: Expected, following: Timesteps) -> predictions.Heads:
        """The heads that tell the outcome of the step that led to `following`."""
        if not expected.state.size:
            return expected.heads
        return self._network(following, expected.state, action=following.previous_action)[0]

    def outcome(self, heads: predictions.Heads, member: Array) -> predictions.Prediction:
        found = predictions.prediction_of(heads, self.scales, np)
        return predictions.Prediction(*(x[np.arange(len(member)), member] for x in found))

    def step(
        self, steps: Timesteps, state: Array, action: Array, member: Array, rng: np.random.Generator
    ) -> Predicted:
        """Each row draws its own noise."""
        expected = self.expect(steps, state, action, member)
        noise = expected.noise * rng.standard_normal(expected.change.shape)
        steps = self.following(steps, action, expected.change + noise)
        heads = self.outcome_heads(expected, steps)
        reward, end_chance, end_reward, duration = self.outcome(heads, member)
        terminated = rng.random(len(action)) < end_chance
        reward = np.asarray(np.where(terminated, end_reward, reward))
        return Predicted(
            steps._replace(previous_reward=reward), expected.state, terminated, duration
        )
