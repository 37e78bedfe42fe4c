"""The steps for which a teacher or a demonstration gave an action, as a source for imitation."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import numpy as np

from exarl_lite.data.buffers.replay import UNIFORM, ReplayBuffer, Samples
from exarl_lite.data.buffers.reshard import Shard
from exarl_lite.data.buffers.store import StepStore, most_slots
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer, Windows
from exarl_lite.data.packing import prefixed, with_prefix
from exarl_lite.envs.description import EnvDescription
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.protocol import Replays
from exarl_lite.learning.source import Block, MakeRollout, Shared, Source
from exarl_lite.models.keras.network import Named
from exarl_lite.trajectory import ADVICE, Array, Arrays, Trajectory

PREFIX = "imitation."  # of its arrays in a checkpoint
_UPDATE_BLOCK = 16
_STEPS_PER_UPDATE, _FEWEST_SEQUENCES = 256, 2


class AdviceSource(Source):
    """Sequences are drawn uniformly. No state is stored, so burn-in alone rebuilds the memory."""

    def __init__(
        self,
        shared: Shared,
        env: EnvDescription,
        extras: Mapping[str, Array],  # see `StepStore`
        windows: Windows,
        capacity: int,
        rng: np.random.Generator,
    ) -> None:
        self._shared, self._env, self._extras = shared, env, extras
        self._windows, self._rng = windows, rng
        sequences = max(_FEWEST_SEQUENCES, _STEPS_PER_UPDATE // windows.length)
        self._batch_size = -(-sequences // shared.replicas.size)
        self.buffer = self._new_buffer(capacity)
        self._owed, self.rate = 0.0, 1.0  # updates, and the factor on their learning rate
        self.latest_blocks = 0  # how many were due in the latest round

    def _new_buffer(self, capacity: int) -> ReplayBuffer:
        has_memory = self._windows.burn_in > 0
        store = StepStore(self._env, capacity, links_back=has_memory, extras=self._extras)
        if has_memory:
            return TrajectoryBuffer(store, self._rng, 1.0, 1, UNIFORM, self._windows, 0)
        return ReplayBuffer(store, self._rng, 1.0, 1, UNIFORM)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        if ADVICE in trajectory.extras:
            with self._shared.stopwatch.during("sampling"):
                self.buffer.add(actor, trajectory)

    def earn(self, updates: float, rate: float) -> None:
        self._owed, self.rate = self._owed + updates, rate

    def due(self) -> Iterator[Block]:
        whole, self._owed = divmod(self._owed, _UPDATE_BLOCK)
        self.latest_blocks = int(whole)
        return (self.draw() for _ in range(self.latest_blocks))

    def draw(self) -> Block:
        """Rewards that were not recorded become noise, which the model learns to ignore."""
        if self.buffer.is_empty:
            return Block(None, _UPDATE_BLOCK, rate=self.rate)
        batches, _ = self.buffer.sample(_UPDATE_BLOCK, self._batch_size)
        reward = batches.steps.previous_reward
        unknown, unit = np.isnan(reward), 1 / self._shared.normalizer.get("previous_reward/scale")
        reward[unknown] = unit * self._rng.standard_normal(np.count_nonzero(unknown))
        return Block(batches, _UPDATE_BLOCK, rate=self.rate)

    def trial_block(self, make_rollout: MakeRollout) -> Block | None:
        trial, rollout = copy.copy(self), make_rollout(1, 4)
        trial._rng = np.random.default_rng(0)
        trial.buffer = trial._new_buffer(most_slots(rollout))
        trial.buffer.add(0, rollout)
        return trial.draw()

    def sequences(self, batch: Samples, statistics: Named) -> Sequences:
        whole = Sequences(batch.steps, batch.state, batch.action, {}, batch.extras)
        return whole._replace(burn_in=self._windows.burn_in, valid=batch.valid, weight=batch.weight)

    def get_state(self) -> dict[str, Array]:
        return {f"{PREFIX}updates_owed": np.array(self._owed)}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._owed = float(stored[f"{PREFIX}updates_owed"])

    def get_replay(self) -> Arrays:
        return prefixed(self.buffer.get_state(), PREFIX)

    def set_replay(self, replays: Replays) -> None:
        if own := [x for replay in replays if (x := with_prefix(replay, PREFIX))]:
            replicas = self._shared.replicas
            capacities = replicas.gather(np.array(self.buffer.store.capacity)).astype(int).tolist()
            self.buffer.set_state(own, Shard(replicas.position, capacities, replicas.actors))
