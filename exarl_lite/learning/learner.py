"""The one learner. It takes batches from its sources of data, and updates the networks on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from exarl_lite.errors import RunError
from exarl_lite.learning.protocol import Learner, Replays
from exarl_lite.learning.source import Block, MakeRollout, Shared, Source
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Tensor, Trajectory


class GradientLearner(Learner):
    """Each source has a `Trainer` of its own, which makes the updates of that source's losses.

    The first source's trainer holds the true weights. Any other trainer takes them before its
    updates and gives them back afterwards, so it shares the networks but not the optimizers.
    """

    def __init__(
        self,
        shared: Shared,
        trainer: Trainer,
        *,
        learning_rate: float,
        schedule: Callable[[int], float] | None,  # env steps -> a factor on the learning rates
        weight_averaging: int,
        with_initial_noise: Callable[[Array], Array],  # applied to the first weights that act
        make_rollout: MakeRollout | None,  # None if the run needs no trial update
    ) -> None:
        self.shared, self.trainer = shared, trainer
        self.sources: dict[Source, Trainer] = {}
        self.parts = self.sources.keys()
        self.scheduled: dict[str, Callable[[int], float]] = {}  # metrics that follow the env steps
        self._learning_rate, self._schedule = learning_rate, schedule
        self._weight_averaging, self._make_rollout = weight_averaging, make_rollout
        self._with_initial_noise = with_initial_noise
        self._earlier_steps = 0  # the env steps before the latest rollouts, for the schedule
        self._other_updates = 0  # made by the trainers after the first
        self._arrived: list[Trajectory] = []
        self._start(trainer.weights)

    @property
    def updates(self) -> int:
        return self.trainer.updates + self._other_updates

    @property
    def is_preparing(self) -> bool:
        return any(source.is_preparing for source in self.sources)

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._arrived.append(trajectory)
        for source in self.sources:
            source.add(actor, trajectory)

    def learn(self) -> None:
        shared, rollouts = self.shared, list[Trajectory]()
        with shared.stopwatch.during("sampling"):
            if not self.is_preparing:
                rollouts, self._arrived = self._arrived, []
            if steps := int(shared.replicas.totals(sum([x.env_steps for x in rollouts]))[0]):
                self._earlier_steps, shared.env_steps = shared.env_steps, shared.env_steps + steps
            shared.normalizer.update_rewards(rollouts)
            if shared.limits is not None:
                shared.limits.update(rollouts)
            for source in self.sources:
                source.begin_round(rollouts, steps)
        for source, trainer in self.sources.items():
            self._learn_from(source, trainer, source.due())
            source.end_round()

    def finish(self) -> None:
        for source, trainer in self.sources.items():
            self._learn_from(source, trainer, source.last_blocks())

    def _learn_from(self, source: Source, trainer: Trainer, blocks: Iterable[Block]) -> None:
        before, is_first = trainer.updates, trainer is self.trainer
        for block in blocks:
            if not is_first and trainer.updates == before:
                trainer.take_weights(self.trainer)
            source.take_errors(self.update(trainer, block))
            if is_first:
                self._average(block.updates)
        if not is_first and trainer.updates > before:
            self.trainer.take_weights(trainer)
            self._other_updates += trainer.updates - before
            self._average(trainer.updates - before)

    def rate_factor(self) -> float:
        scheduled = 1.0 if self._schedule is None else self._schedule(self._earlier_steps)
        return self.shared.rate * scheduled

    def update(self, trainer: Trainer, block: Block) -> Array:
        """Make a block's updates and log their metrics. Returns the samples' priorities."""
        shared, factor = self.shared, self.rate_factor()
        batches, count, weight, rate = block
        metrics, priorities = trainer.update(
            batches, count, shared.normalizer.flat, weight, factor * rate, shared.fade_in
        )
        if self._schedule is not None:
            metrics["learning_rate"] = factor * self._learning_rate
        for name in trainer.loss_names:
            if not math.isfinite(metrics.get(name, 0)):
                raise RunError(
                    f"The {name} is {metrics[name]} by update {self.updates}, at env step "
                    f"{shared.env_steps}. Try a lower learning_rate, and leave normalisation on."
                )
        shared.metrics.add(metrics)
        return priorities

    def _average(self, updates: int) -> None:
        # The horizon is short at first, because the earliest weights are soon outdated.
        horizon = min(self._weight_averaging, self.trainer.updates / 4)
        latest = self.trainer.weights_for_arithmetic()
        keep = math.exp(-updates / horizon) if horizon else 0
        self._averaged: Tensor = keep * self._averaged + (1 - keep) * latest if keep else latest

    def try_update(self) -> None:
        for source, trainer in self.sources.items():
            if self._make_rollout and (block := source.trial_block(self._make_rollout)):
                statistics = self.shared.normalizer.flat
                trainer.for_trial().update(block.batches, block.updates, statistics, block.weight)
                self.shared.metrics.take()  # drops any metrics of the made-up steps

    def snapshot(self) -> Snapshot:
        return Snapshot(self.updates, self.trainer.weights, self.shared.normalizer.flat)

    def policy(self) -> Snapshot:
        """A running mean of the weights, whose actions change less from update to update."""
        return Snapshot(self.updates, np.asarray(self._averaged), self.shared.normalizer.flat)

    def take_metrics(self) -> dict[str, float]:
        scheduled = {name: x(self.shared.env_steps) for name, x in self.scheduled.items()}
        weights = self.shared.limits.metrics() if self.shared.limits else {}
        return self.shared.metrics.take() | self.chosen() | scheduled | weights

    def violations(self) -> dict[str, float]:
        return self.shared.limits.violations() if self.shared.limits else {}

    def outliers(self) -> Mapping[str, str]:
        return self.shared.normalizer.outliers

    def start_from(self, policy: Snapshot) -> None:
        self._start(policy.weights)
        self.shared.normalizer.start_from(policy.statistics)

    def _start(self, weights: Array) -> None:
        self.trainer.start_from(self._with_initial_noise(weights))
        self._averaged = self.trainer.weights

    def get_state(self) -> dict[str, Array]:
        state = {"averaged_weights": np.asarray(self._averaged)}
        state["env_steps"] = np.array(self.shared.env_steps)
        for source, trainer in self.sources.items():
            state |= trainer.get_state() | source.get_state()
        state |= self.shared.limits.get_state() if self.shared.limits else {}
        return state | self.shared.normalizer.get_state()

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self.shared.normalizer.set_state(stored)
        if self.shared.limits is not None:
            self.shared.limits.set_state(stored)
        self._averaged = np.array(stored["averaged_weights"])
        self.shared.env_steps = self._earlier_steps = int(stored["env_steps"])
        for source, trainer in self.sources.items():
            trainer.set_state(stored)
            source.set_state(stored)
        self._other_updates = sum(x.updates for x in self.sources.values()) - self.trainer.updates

    def set_replay(self, replays: Replays) -> None:
        for source in self.sources:
            replays = source.filter_replays(replays)
        for source in self.sources:
            source.set_replay(replays)

    def close(self) -> None:
        self._arrived.clear()
        for source in self.sources:
            source.close()
