"""The model in a run's checkpoint, and the real episodes that it learned from."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from exarl_lite.agents.model_based.algorithm import MODEL
from exarl_lite.agents.model_based.numpy_model import NumpyModel
from exarl_lite.agents.offline.simulation import LONGEST_EPISODE
from exarl_lite.data import outcomes
from exarl_lite.data.buffers.store import EPISODE_START
from exarl_lite.errors import UsageError
from exarl_lite.run import checkpoints
from exarl_lite.trajectory import Array, Timesteps


def has_model(run_dir: Path) -> bool:
    """Whether the run's agent learns a model, and has begun to."""
    manifest = checkpoints.read_manifest(run_dir)
    return bool(
        manifest
        and manifest.counters.updates
        and {outcomes.STORED_NAME, f"{MODEL}.weights"} <= manifest.parts[checkpoints.LEARNER].keys()
    )


class LearnedModel(NumpyModel):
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
        super().__init__(blueprint, manifest.blueprint.spec, stored)
        self.settings = manifest.settings
        self.episode_steps = max([*counters.recent_lengths, counters.eval_length]) or None
        parts = (name for name in manifest.parts if name != checkpoints.LEARNER)
        self._replays = [checkpoints.read_part(run_dir, manifest, name) for name in parts]
        if self.episode_steps is None and self.settings["env"] is None:
            logged = min(len(self.latest_episode().episode_start) - 1, LONGEST_EPISODE)
            self.episode_steps = self.settings["n_steps"] or logged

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
