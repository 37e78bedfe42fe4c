"""A learner of any kind that also imitates, until imitation has faded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from exarl_lite.agents.behaviours import schedule_of
from exarl_lite.agents.learners.gradient import GradientLearner, learning_rate_factor
from exarl_lite.agents.learners.replay import RECORDED, ReplayLearner
from exarl_lite.agents.teaching.demonstrations import Recorded, as_trajectory
from exarl_lite.agents.teaching.imitation import BLOCK, Imitation
from exarl_lite.errors import UsageError
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Arrays, Trajectory

T = TypeVar("T")
_PREFIX = "imitation."  # of its arrays in a checkpoint
_AT_FIRST, _LATER = 1.0, 0.25  # imitation's updates for each step: the teacher's, the policy's
_PREPARATION, _PREPARED_AT_ONCE = (2000, 20_000), 64  # in the steps that earn updates
_MOST_ADVICE = 100_000  # steps that are kept


class TaughtLearner:
    """Which phase it is in follows from its counts of steps, so a resumed run goes on in it.

    Each of several learners takes a stretch of the demonstrations.
    """

    def __init__(
        self, learner: GradientLearner, network: KerasNetwork, recorded: Recorded | None
    ) -> None:
        s, replicas = self._settings, self._replicas = learner.settings, learner.replicas
        self._learner, self._prepared, self._owed = learner, 0, 0.0
        self._preparation, self._recorded, self._replay = 0, None, None
        slots = 0
        if recorded is not None:
            self._preparation = int(np.clip(len(recorded.action), *_PREPARATION))
            self._recorded = own = as_trajectory(recorded, replicas.position, replicas.size)
            slots = own.env_steps + len(own.final_steps.episode_start) + 1
            if isinstance(learner, ReplayLearner) and recorded.has_rewards:
                self._replay = learner
                self._renewal = self._steps_between_renewals(recorded)
        if s.teacher is not None:  # a step takes at most two slots
            one_round = replicas.actors * s.rows_per_actor * schedule_of(s).rollout_length
            slots += 2 * (min(s.imitation_ends, _MOST_ADVICE) + 2 * one_round)
        self._imitation = Imitation(s, network, replicas, slots)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def _steps_between_renewals(self, recorded: Recorded) -> int:
        """Replay is a ring, so demonstrations are added again when it has come round."""
        steps, capacity = len(recorded.action), self._settings.buffer_capacity
        slots = steps + int(recorded.ended.sum())
        most = max(self._replicas.actor_counts) / min(self._replicas.actor_counts)
        if capacity < (least := math.ceil(2 * most * (slots + 2 * self._replicas.size))):
            raise UsageError(
                f"The demonstrations have {steps:,} steps, which may fill at most half of replay. "
                f"Raise buffer_capacity from {capacity:,} to {least:,}, or give fewer."
            )
        return max(1, (capacity - slots) * steps // slots)

    @property
    def updates(self) -> int:
        return self._learner.updates + self._imitation.trainer.updates

    @property
    def is_preparing(self) -> bool:
        return self._prepared < self._preparation

    @property
    def pull(self) -> float:
        """Of imitation: 1 while the teacher drives, and then falling to 0."""
        s, steps = self._settings, self._learner.env_steps
        return min(1.0, max(0, s.imitation_ends - steps) / max(s.imitation_steps, 1))

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._learner.add(actor, trajectory)
        if trajectory.advice is not None:
            with self._learner.stopwatch.during("sampling"):
                self._imitation.add(actor, trajectory)

    def learn(self) -> None:
        if self.is_preparing:
            self._prepare()
            return
        before, pull = self._learner.env_steps, self.pull
        self._learner.learn()
        after = self._learner.env_steps
        if self._replay and self._recorded and before // self._renewal < after // self._renewal:
            self._replay.add_demonstrations(self._recorded)
        if pull:
            rate = _AT_FIRST if before < self._settings.driven_steps else _LATER
            self._imitate(rate * (after - before), pull)

    def _prepare(self) -> None:
        """A little at a time, so that the run can be saved and stopped."""
        assert self._recorded is not None
        if not self._prepared:
            self._take_in(self._recorded)
        self._prepared += _PREPARED_AT_ONCE
        if self._replay is not None:
            self._replay.learn_for(_PREPARED_AT_ONCE)
        self._imitate(_AT_FIRST * _PREPARED_AT_ONCE, 1.0)

    def _take_in(self, recorded: Trajectory) -> None:
        normalizer = self._learner.normalizer
        normalizer.update_rewards([recorded])  # which passes over NaN
        normalizer.update_inputs([recorded])
        self._imitation.add(RECORDED, recorded)
        if self._replay is not None:
            self._replay.add_demonstrations(recorded)

    def _imitate(self, updates: float, pull: float) -> None:
        learner = self._learner
        blocks, self._owed = divmod(self._owed + updates, BLOCK)
        if blocks:
            unit = 1 / learner.normalizer.get("previous_reward/scale")
            rate = pull * learning_rate_factor(self._settings, learner.env_steps)
            weights, loss = self._imitation.improved(
                learner.trainer.weights, int(blocks), learner.normalizer.flat, unit, rate
            )
            learner.adopt(weights, int(blocks) * BLOCK)
            learner.metrics.add({"imitation_loss": loss, "imitation_pull": pull})

    def snapshot(self) -> Snapshot:
        return self._learner.snapshot()._replace(version=self.updates)

    def policy(self) -> Snapshot:
        return self._learner.policy()._replace(version=self.updates)

    def get_state(self) -> dict[str, Array]:
        own = {"prepared": np.array(self._prepared), "updates_owed": np.array(self._owed)}
        return self._learner.get_state() | _marked(self._imitation.trainer.get_state() | own)

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._learner.set_state(stored)
        self._imitation.trainer.set_state(own := _own(stored))
        self._prepared, self._owed = int(own["prepared"]), float(own["updates_owed"])

    def get_replay(self) -> Arrays:
        own = self._imitation.get_replay() if self._may_imitate else {}
        return {**self._learner.get_replay(), **_marked(own)}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        self._learner.set_replay(replays)
        if self._may_imitate:
            self._imitation.set_replay([_own(replay) for replay in replays])

    @property
    def _may_imitate(self) -> bool:
        return self.is_preparing or self.pull > 0


def _marked(arrays: Mapping[str, T]) -> dict[str, T]:
    return {_PREFIX + name: array for name, array in arrays.items()}


def _own(stored: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(_PREFIX): x for name, x in stored.items() if name.startswith(_PREFIX)}
