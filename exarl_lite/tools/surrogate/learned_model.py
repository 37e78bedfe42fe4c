"""The model in a run's checkpoint, run in NumPy, and the real episodes that it learned from."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.model_based import predictions
from exarl_lite.agents.model_based.algorithm import MEMBERS, MODEL
from exarl_lite.agents.model_based.known_inputs import KnownInputs
from exarl_lite.data import outcomes
from exarl_lite.data.buffers.store import EPISODE_START
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.observation_vector import ObservationVector
from exarl_lite.models.spec import CHANGE_SIZE
from exarl_lite.run import checkpoints
from exarl_lite.trajectory import Array, Timesteps


class Predicted(NamedTuple):
    """The result of a step. Arrays have a row for each episode that is played."""

    steps: Timesteps  # with the reward, in the env's units
    state: Array  # the model's, on entering `steps`
    terminated: Array
    duration: Array


def has_model(run_dir: Path) -> bool:
    """Whether the run's agent learns a model, and has begun to."""
    manifest = checkpoints.read_manifest(run_dir)
    return bool(
        manifest
        and manifest.counters.updates
        and {outcomes.STORED_NAME, f"{MODEL}.weights"} <= manifest.parts[checkpoints.LEARNER].keys()
    )


class LearnedModel:
    members = MEMBERS

    def __init__(self, run_dir: Path) -> None:
        if not has_model(run_dir):
            raise UsageError(
                f"The checkpoint in {run_dir} has no model of the env. Give a run of an agent "
                "that learns one, once it has saved its first updates."
            )
        manifest = checkpoints.read_manifest(run_dir)
        assert manifest is not None
        blueprint, counters = manifest.other_networks[MODEL], manifest.counters
        if blueprint.spec.custom_layers():
            raise UsageError(
                f"The model in {run_dir} has a core of your own, so only training runs it."
            )
        stored = checkpoints.read_part(run_dir, manifest, checkpoints.LEARNER)
        named = layout.views(manifest.blueprint.spec.statistics_layout(), stored["statistics"])
        statistics = layout.flatten(blueprint.spec.statistics_layout(), named)
        self.env, self.settings = blueprint.spec.env, manifest.settings
        self.episode_steps = max([*counters.recent_lengths, counters.eval_length]) or None
        self.scales = outcomes.OutcomeScales(*stored[outcomes.STORED_NAME].tolist())
        self.vector = ObservationVector(blueprint.spec, statistics)
        self._network = NumpyNetwork(blueprint, {})
        self._network.load(Snapshot(0, stored[f"{MODEL}.weights"], statistics))
        self.known = KnownInputs(blueprint.spec, self._network.statistics, np)
        parts = (name for name in manifest.parts if name != checkpoints.LEARNER)
        self._replays = [checkpoints.read_part(run_dir, manifest, name) for name in parts]

    def initial_state(self, rows: int) -> Array:
        return self._network.initial_state(rows)

    def state_after(self, steps: Timesteps, state: Array) -> Array:
        """Lets the model see a real step."""
        return self._network(steps, state, action=steps.previous_action)[1]

    def step(
        self, steps: Timesteps, state: Array, action: Array, member: Array, rng: np.random.Generator
    ) -> Predicted:
        """Each row follows its own `member` of the ensemble, and draws its own noise."""
        own = np.arange(len(action)), member
        heads, state = self._network(steps, state, action=action)
        change = predictions.change_of(heads)[own]
        size = predictions.NOISE_PER_SCALE * np.exp(predictions.log_noise_of(heads, np))
        change = change + size * rng.standard_normal(change.shape)
        before, largest = self.vector.of(steps.observation), predictions.LARGEST_OBSERVATION
        after = (before + change * self._network.statistics[CHANGE_SIZE]).clip(-largest, largest)
        observation = self.vector.parts(self.known.corrected(before, action, after))
        never = np.zeros(len(action), bool)
        steps = steps._replace(observation=observation, previous_action=action, episode_start=never)
        if state.size:
            heads, _ = self._network(steps, state, action=action)
        reward, end_chance, end_reward, duration = (
            x[own] for x in predictions.prediction_of(heads, self.scales, np)
        )
        terminated = rng.random(len(action)) < end_chance
        reward = np.where(terminated, end_reward, reward)
        return Predicted(steps._replace(previous_reward=reward), state, terminated, duration)

    def first_steps(self) -> list[Timesteps]:
        """The first step of each real episode, as one row."""
        return [self._steps(replay, [row]) for replay, row in self._starts()]

    def latest_episode(self) -> Timesteps:
        """The longest of the latest real episodes, with a row for each step and for its end."""
        episodes = []
        for replay, row in sorted(self._starts(), key=lambda start: -start[1])[:3]:
            rows, following = [row], replay["following"]
            while following[rows[-1]] != rows[-1]:
                rows.append(int(following[rows[-1]]))
            episodes.append((replay, rows))
        return self._steps(*max(episodes, key=lambda episode: len(episode[1])))

    def _starts(self) -> Iterator[tuple[dict[str, Array], int]]:
        """If replay has lost the start of every episode, its oldest step stands in for one."""
        for replay in self._replays:
            has_next = replay["following"] != np.arange(len(replay["following"]))
            starts = np.flatnonzero(has_next & (replay["kind"] == EPISODE_START))
            rows = starts if len(starts) else np.flatnonzero(has_next)[:1]
            yield from ((replay, row) for row in rows.tolist())

    def _steps(self, replay: dict[str, Array], rows: list[int]) -> Timesteps:
        return Timesteps(
            tuple(replay[f"observation_{index}"][rows] for index in range(len(self.env.parts))),
            replay["action"][rows],
            replay["reward"][rows],
            np.arange(len(rows)) == 0,
            np.ones((len(rows), 0), bool),
        )
