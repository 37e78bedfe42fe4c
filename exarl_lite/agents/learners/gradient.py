"""What every learner has: a train step for the algorithm's losses, and running statistics."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite import references, seeding
from exarl_lite.agents.footprint import most_env_steps
from exarl_lite.agents.learners.reduction import reduced
from exarl_lite.agents.learners.trial import made_up_rollout, needs_trial
from exarl_lite.agents.planning import requested_networks
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.config.settings import DEFAULT_TOTAL_STEPS
from exarl_lite.envs.actions import Actions
from exarl_lite.errors import RunError, UsageError
from exarl_lite.learning.adam import Adam
from exarl_lite.learning.averages import Averages
from exarl_lite.learning.batch import Batch, NetworkOnBatch, Sequences
from exarl_lite.learning.groups import Group, Loss, TargetRule
from exarl_lite.learning.muon import Muon
from exarl_lite.learning.normalizer import Normalizer
from exarl_lite.learning.passes import Passes
from exarl_lite.learning.replicas import Replicas
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models import layout
from exarl_lite.models.keras.network import KerasNetwork, Named
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.request import LOG_STD
from exarl_lite.models.spec import ACTING_DISCOUNT
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Arrays, Tensor, Trajectory

_LOGGED_ANYWAY = ("env_steps", "updates", "seconds", "policy_lag", "learning_rate")


class GradientLearner:
    """A subclass decides when to update, and on what. The first of the `networks` acts."""

    replay_bytes = 0
    is_preparing = False
    _is_trial = False  # see `try_update`
    fade_in = 1.0  # see `Trainer.update`

    def __init__(
        self,
        settings: AgentSettings,
        networks: Mapping[str, KerasNetwork],
        replicas: Replicas,
        stopwatch: Stopwatch,
    ) -> None:
        self.settings, self.replicas, self.stopwatch = settings, replicas, stopwatch
        acting, network = next(iter(networks.items()))
        self.blueprint, self._losses = network.blueprint, algorithm_of(settings).losses
        self._requests = requested_networks(settings, Actions(network.spec.env.actions))
        self._prioritizer: str | None = None  # the network whose loss gives TD errors
        groups = {name: self._group(name, networks[name]) for name in (*self._losses, *networks)}
        self.trainer = Trainer(groups, acting, replicas, settings.xla)
        taken = (*_LOGGED_ANYWAY, *self.own_metrics(), *self.trainer.loss_names)
        self._metric_owners: dict[str, str | None] = dict.fromkeys(taken)  # by metric: its loss
        self.normalizer = self._new_normalizer()
        self.env_steps = 0  # of all learners
        self._earlier_steps = 0  # before the last that arrived; the learning rate follows them
        self.metrics = Averages()
        self._arrived: list[Trajectory] = []
        self._averaged: Array
        self._start(self.trainer.weights)

    def _new_normalizer(self) -> Normalizer:
        s = self.settings
        return Normalizer(
            self.blueprint.spec,
            observations=s.normalize_observations,
            reward_size=s.reward_size if s.normalize_rewards else None,
            replicas=self.replicas,
        )

    def forget_scales(self) -> None:
        """Of observations and rewards, which came from data that has turned out to be wrong."""
        before, self.normalizer = self.normalizer, self._new_normalizer()
        if self.blueprint.spec.discounts:
            self.normalizer.set(ACTING_DISCOUNT, before.get(ACTING_DISCOUNT))

    def learn(self) -> None:
        raise NotImplementedError

    def sequences(self, batch: Any, statistics: Named) -> Sequences:
        """One of the batches that the subclass gives to `update`."""
        raise NotImplementedError

    def try_update(self) -> None:
        """A copy learns from made-up steps, so this learner stays as it is."""
        if needs_trial(self.settings, self.blueprint):
            trial = copy.copy(self)
            trial.trainer, trial.metrics = self.trainer.for_trial(), Averages()
            trial._is_trial = True
            trial._learn_from_made_up_steps()

    def _learn_from_made_up_steps(self) -> None:
        """On a shallow copy, which must first replace any part that learning changes in place."""
        raise NotImplementedError

    def made_up_rollout(self, shape: tuple[int, int]) -> Trajectory:
        return made_up_rollout(self.settings, self.blueprint, self.replicas.actors, shape)

    def own_metrics(self) -> tuple[str, ...]:
        """The names of those that the subclass adds."""
        return ()

    def _group(self, name: str, network: KerasNetwork) -> Group:
        s, request = self.settings, self._requests[name]
        muon = Muon(network.trainable_shapes, network.spec.heads) if s.muon else None
        return Group(
            network,
            Adam(request.learning_rate or s.learning_rate, s.adam_epsilon, s.max_grad_norm, muon),
            TargetRule(s.target_update_interval, s.tau) if request.target else None,
            request.period,
            functools.partial(self._loss, name) if name in self._losses else None,
            request.delay,
            s.weight_decay,
            request.fades_in or request.delay > 0,
        )

    def _loss(self, name: str, passes: Mapping[str, Passes], given: Any, number: Tensor) -> Loss:
        s, sequences = self.settings, self.sequences(given, passes[name].statistics)
        stream = self.replicas.position * len(passes) + list(passes).index(name)
        seed = seeding.derive_seed(s.seed, seeding.Stream.LOSS_NOISE, stream)
        batch = Batch(sequences, self.blueprint.spec, seed, number)
        networks = {x: NetworkOnBatch(x, passes[x], sequences, learns=x == name) for x in passes}
        function = references.load(self._losses[name], "agent")
        references.check_call(function, "agent", s, networks, batch)
        loss = reduced(function(s, networks, batch), sequences, s.priority_max_share)
        if not networks[name].was_trained:
            raise UsageError(
                f"The agent's loss for {name} never calls its now(), so cannot train it."
            )
        for metric in loss.metrics:
            if self._metric_owners.setdefault(metric, name) != name:
                raise UsageError(
                    f"The agent has a metric {metric}, but that name is taken. Rename it."
                )
        if loss.priorities is not None:
            self._prioritizer = self._prioritizer or name
            request = self._requests[name]
            if self._prioritizer != name or request.period > 1 or request.delay:
                raise UsageError(
                    "Only one loss may give td_error, and its period must be 1, with no delay."
                )
        return loss

    @property
    def updates(self) -> int:
        return self.trainer.updates

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._arrived.append(trajectory)

    def take_arrivals(self) -> list[Trajectory]:
        """This learner's new rollouts. All learners' are counted, and move the reward scale."""
        rollouts, self._arrived = self._arrived, []
        if steps := int(self.replicas.totals(sum(rollout.env_steps for rollout in rollouts))[0]):
            self._earlier_steps, self.env_steps = self.env_steps, self.env_steps + steps
        self.normalizer.update_rewards(rollouts)
        return rollouts

    def finish(self) -> None:
        """Replay has had all its steps."""

    def close(self) -> None:
        self._arrived.clear()

    def snapshot(self) -> Snapshot:
        return Snapshot(self.updates, self.trainer.weights, self.normalizer.flat)

    def policy(self) -> Snapshot:
        """Each update jolts the greedy actions. A running mean of the weights evens that out."""
        return Snapshot(self.updates, self._averaged, self.normalizer.flat)

    def imitation(self) -> Snapshot | None:
        return None

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take() | self.chosen()

    def chosen(self) -> dict[str, float]:
        return {}

    def outliers(self) -> Mapping[str, str]:
        return self.normalizer.outliers

    def update(self, batches: Any, count: int, weight: float = 1.0) -> Array:
        """See `Trainer.update`. Returns the samples' priorities."""
        factor = learning_rate_factor(self.settings, self._earlier_steps)
        metrics, priorities = self.trainer.update(
            batches, count, self.normalizer.flat, weight, factor, self.fade_in
        )
        if self.settings.learning_rate_schedule != "constant":
            metrics["learning_rate"] = factor * self.settings.learning_rate
        for name in self.trainer.loss_names:
            if not (math.isfinite(metrics.get(name, 0)) or self._is_trial):
                raise RunError(
                    f"The {name} is {metrics[name]} by update {self.updates}, at env step "
                    f"{self.env_steps}. Try a lower learning_rate, and leave normalisation on."
                )
        self.metrics.add(metrics)
        self._average(count)
        return priorities

    def adopt(self, weights: Array, updates: int) -> None:
        """Weights of the network that acts, which so many updates of another kind have made."""
        self.trainer.replace_weights(weights)
        self._average(updates)

    def _average(self, count: int) -> None:
        # Early on, old weights are of no use.
        horizon = min(self.settings.weight_averaging, self.updates / 4)
        latest, keep = self.trainer.weights, math.exp(-count / horizon) if horizon else 0
        self._averaged = keep * self._averaged + (1 - keep) * latest if keep else latest

    def start_from(self, policy: Snapshot) -> None:
        self._start(policy.weights)
        self.normalizer.start_from(policy.statistics)

    def _start(self, weights: Array) -> None:
        """From these weights of the network that acts, with `initial_noise` as its spread."""
        weights, noise = weights.copy(), self.settings.initial_noise
        if noise is not None and self.blueprint.spec.env.actions.kind == "box":
            for name, values in layout.views(self.blueprint.weights, weights).items():
                if name.startswith(f"{LOG_STD}/"):
                    values[...] = 0 if name.endswith("/kernel") else math.log(noise)
        self.trainer.start_from(weights)
        self._averaged = self.trainer.weights

    def get_state(self) -> dict[str, Array]:
        own = {"averaged_weights": self._averaged, "env_steps": np.array(self.env_steps)}
        return self.trainer.get_state() | self.normalizer.get_state() | own

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self.trainer.set_state(stored)
        self.normalizer.set_state(stored)
        self._averaged = np.array(stored["averaged_weights"])
        self.env_steps = self._earlier_steps = int(stored["env_steps"])

    def get_replay(self) -> Arrays:
        return {}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """An agent that keeps no experience has none to take back."""


def learning_rate_factor(settings: AgentSettings, env_steps: int) -> float:
    if settings.learning_rate_schedule == "constant":
        return 1.0
    done = min(1.0, env_steps / (most_env_steps(settings) or DEFAULT_TOTAL_STEPS))
    if settings.learning_rate_schedule == "linear":
        return 1 - done
    return (1 + math.cos(math.pi * done)) / 2
