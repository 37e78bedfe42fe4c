"""The compiled train step: for each group of parameters in turn, a gradient and one Adam step.

The step is a pure function of a few flat vectors. So the optimizer makes a handful of large
operations instead of many small ones, both backends run it alike, and it is simple to store.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.config.cores import CORES_BY_KIND
from exarl_lite.errors import UsageError
from exarl_lite.learning.bound_network import BoundNetwork, Weights, constrained, joined, split
from exarl_lite.learning.groups import Group, LossInputs, LossValue
from exarl_lite.learning.optimizers import decay_mask
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.centring import Centring
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.spec import CUSTOM_KINDS, LayerSpec
from exarl_lite.trajectory import Array, Tensor


class GroupState(NamedTuple):
    weights: Weights
    gradient_mean: Tensor
    gradient_mean_square: Tensor


TrainState = dict[str, GroupState]
# By group, in order. They are keys, as a compiled function's results can hold no other text.
MetricNames = dict[str, dict[str, None]]


class UpdateInputs(NamedTuple):
    """What is the same for all the updates of a block, but is no constant of the compiled code.

    All but the statistics have a row for each group that learns, as few arrays are quick to pass.
    """

    statistics: Tensor
    learning_rates: Tensor
    taus: Tensor
    noise_keys: Tensor
    coefficients: Tensor  # see `LossInputs`


class Trainer:
    """An update takes the groups in their order, and each sees the changes of those before it.

    A `label` is put in front of the names of its losses, and of its arrays in a checkpoint.
    An `identity` lets later runs reuse its compiled code without tracing it; see `Compiled`.
    """

    def __init__(
        self,
        groups: Mapping[str, Group],
        acting: str,
        replicas: Replicas,
        xla: bool | None = None,
        label: str = "",
        identity: object = None,
    ) -> None:
        self._groups, self._acting, self._replicas, self.label = groups, acting, replicas, label
        self._learned = [name for name, group in groups.items() if group.loss]
        # By group: the names of its loss and gradient norm.
        own, several = label and f"{label}_", len(self._learned) > 1
        prefixes = {name: own + f"{name}_" * several for name in self._learned}
        self._names = {name: [f"{x}loss", f"{x}gradient_norm"] for name, x in prefixes.items()}
        self._identity = identity
        self._fixed_inputs = _fixed_inputs([groups[name] for name in self._learned])
        self.loss_names = [x for names in self._names.values() for x in names]
        layers = [layer for group in groups.values() for layer in group.network.spec.layers()]
        self._xla = _suits_xla(layers) if xla is None else xla
        self._on_gpu = backend.gpu_name() is not None
        if not self._xla or self._on_gpu:  # where each operation in a loop costs a launch
            for group in groups.values():
                group.network.fuse_lstms()
        self._centring = Centring(groups[acting].network.spec)
        self.acting_fades_in = groups[acting].fades_in
        self._run_updates = self._compiled(self._updates)
        self._run_gradient, self._run_apply = (
            {x: self._compiled(step, x) for x in self._learned}
            for step in (self._weighted_gradient, self._apply_total)
        )
        self.start_from(_initial_weights(groups[acting].network))

    def _compiled(self, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        names = [getattr(x, "__qualname__", x) for x in (function, *first)]
        identity = self._identity and (self._identity, self.label, self._learned, names)
        bound = functools.partial(function, *first)
        return backend.compiled(bound, xla=self._xla, identity=identity)

    def start_from(self, weights: Array) -> None:
        """`weights` are those of the network that acts. The others start as they were built."""
        stored = {self._stored("updates"): np.array(0)}
        for name, group in self._groups.items():
            own = weights if name == self._acting else _initial_weights(group.network)
            zeros = np.zeros(_flat(group.network.trainable.values()).size, np.float32)
            arrays = own, own if group.target_rule else zeros[:0], zeros, zeros
            stored |= zip(self._stored_names(name), arrays, strict=True)
        self.set_state(stored)

    def get_state(self) -> dict[str, Array]:
        """All but dropout's seeds, whose type differs between the backends."""
        stored = {self._stored("updates"): np.array(self.updates)}
        for name, (weights, *means) in self.state.items():
            arrays = self._fetch(name), *map(backend.to_numpy, (weights.target, *means))
            stored |= zip(self._stored_names(name), arrays, strict=True)
        return stored

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self.updates = int(stored[self._stored("updates")])
        self.state: TrainState = {}
        for name, group in self._groups.items():
            weights, *rest = (np.array(stored[x], np.float32) for x in self._stored_names(name))
            if bool(len(rest[0])) != bool(group.target_rule):
                raise UsageError(
                    f"The checkpoint and the agent differ in whether {name} has a target."
                )
            arrays = *np.split(weights, [len(rest[-1])]), *rest
            parameters, moving, target, *means = map(ops.convert_to_tensor, arrays)
            seeds = [ops.convert_to_tensor(variable.numpy()) for variable in group.network.seeds]
            self.state[name] = GroupState(Weights(parameters, moving, target, seeds), *means)
        self.weights = self._fetch(self._acting)

    def for_trial(self) -> Trainer:
        """A copy that shares the compiled code, and tries every loss in its next update."""
        trial = copy.copy(self)
        trial._groups = {x: y._replace(period=1, delay=0) for x, y in self._groups.items()}
        return trial

    def take_weights(self, other: Trainer) -> None:
        """Take `other`'s weights of each of its networks. A target follows until it is in use."""
        for name in self._groups.keys() & other._groups.keys():
            own, group = self.state[name], self._groups[name]
            parameters, moving, *_ = other.state[name].weights
            weights = own.weights._replace(parameters=parameters, moving=moving)
            if group.target_rule and not group.runs(self.updates):
                weights = weights._replace(target=joined([parameters, moving]))
            self.state = self.state | {name: own._replace(weights=weights)}
        self.weights = other.weights

    def _stored(self, name: str) -> str:
        return f"{self.label}.{name}" if self.label else name

    def _stored_names(self, group: str) -> list[str]:
        prefix = self._stored("" if group == self._acting else f"{group}.")
        return [prefix + x for x in ("weights", "target", "gradient_mean", "gradient_mean_square")]

    def _fetch(self, name: str) -> Array:
        """Parameters, then moving statistics."""
        weights = self.state[name].weights
        parameters = backend.to_numpy(weights.parameters)
        if not self._groups[name].network.moving:
            return parameters
        return np.concatenate([parameters, backend.to_numpy(weights.moving)])

    def weights_for_arithmetic(self) -> Array | Tensor:
        """`weights`, as a tensor on the GPU if there is one. On a CPU, NumPy is quicker."""
        if not self._on_gpu:
            return self.weights
        own = self.state[self._acting].weights
        return joined([own.parameters, own.moving]) if own.moving.shape[0] else own.parameters

    def update(
        self,
        batches: Any,
        count: int,
        statistics: Array,
        weight: float,
        factor: float = 1.0,
        fade_in: float = 1.0,
    ) -> tuple[dict[str, float], Array]:
        """`count` updates, one per entry of axis 0 of `batches`.

        Among several learners, each step counts by its learner's `weight`, and one with nothing to
        learn from passes None. `factor` is on every learning rate, and `fade_in` too on
        those of the groups that fade in.
        Returns the mean of each metric, and the priorities as (updates, batch) or (updates, 0).
        """
        before, after = self.updates, self.updates + count
        batches = self._centring.batch(batches, statistics)
        numbers = np.arange(before + 1, after + 1, dtype=np.int32)
        inputs = self.inputs(statistics, factor, fade_in)
        if self._replicas.size == 1:
            self.state, rows, metrics = self._run_updates(self.state, batches, numbers, inputs)
            rows = backend.to_numpy(rows)
            totals = iter(rows.sum(axis=0).tolist())
            sums = {x: {y: next(totals) for y in (*self._names[x], *metrics[x])} for x in metrics}
            priorities = rows[:, sum(map(len, sums.values())) :]
        else:
            sums, priorities = self._update_together(batches, numbers, inputs, weight)
        self.updates, self.weights = after, self._fetch(self._acting)
        means: dict[str, float] = {}
        for group, values in sums.items():
            if runs := self._groups[group].runs(after) - self._groups[group].runs(before):
                means |= {name: total / runs for name, total in values.items()}
        return means, priorities

    def inputs(self, statistics: Array, factor: float = 1.0, fade_in: float = 1.0) -> UpdateInputs:
        groups = map(self._groups.__getitem__, self._learned)
        rates = [x.learning_rate * factor * (fade_in if x.fades_in else 1) for x in groups]
        return UpdateInputs(statistics, np.array(rates, np.float32), *self._fixed_inputs)

    def bind(self, state: TrainState, statistics: Tensor) -> dict[str, BoundNetwork]:
        named = split(self._groups[self._acting].network.spec.statistics_layout(), statistics)
        return {
            x: BoundNetwork(group.network, state[x].weights, named)
            for x, group in self._groups.items()
        }

    def compile_inference(self, function: Callable[[BoundNetwork, Any], Any]) -> Callable[..., Any]:
        """`function(bound, batch)` on the network that acts, as a call of (batch, statistics)."""
        call = self._compiled(self._inference, function)

        def infer(batch: Any, statistics: Array) -> list[Array]:
            batch = self._centring.batch(batch, statistics)
            return [backend.to_numpy(x) for x in call(self.state, batch, statistics)]

        return infer

    def _inference(
        self, function: Callable[..., Any], state: TrainState, batch: Any, statistics: Tensor
    ) -> Any:
        return function(self.bind(state, statistics)[self._acting], batch)

    def gradient(
        self, name: str, state: TrainState, batch: Any, number: Tensor, inputs: UpdateInputs
    ) -> tuple[Tensor, LossValue, Weights]:
        """Also gives the group's weights, with the statistics and seeds that the pass has moved."""
        own, group, row = state[name], self._groups[name], self._learned.index(name)
        loss_of = group.loss
        assert loss_of is not None and group.loss_inputs is not None
        names = enumerate(group.loss_inputs.coefficients)
        given = LossInputs(
            inputs.noise_keys[row], {x: inputs.coefficients[row, i] for i, x in names}
        )

        def objective(parameters: Tensor) -> tuple[Tensor, Any]:
            varied = own._replace(weights=own.weights._replace(parameters=parameters))
            bound = self.bind(state | {name: varied}, inputs.statistics)
            loss, learned = loss_of(bound, batch, number, given), bound[name]
            return loss.value + learned.penalty, (loss, learned.moving, learned.seeds)

        extra, gradient = backend.value_and_gradient(objective, own.weights.parameters)
        loss, moving, seeds = extra
        return gradient, loss, own.weights._replace(moving=moving, seeds=seeds)

    def _apply(
        self, name: str, own: GroupState, gradient: Tensor, number: Tensor, inputs: UpdateInputs
    ) -> tuple[GroupState, Tensor]:
        group = self._groups[name]
        count = number if group.always_learns else (number - group.delay) // group.period
        row = self._learned.index(name)
        rate, tau = inputs.learning_rates[row], inputs.taus[row]
        change, *means, norm = group.adam.step(
            gradient, own.gradient_mean, own.gradient_mean_square, count, rate
        )
        if group.weight_decay:
            decay = decay_mask(group.network.trainable) * np.float32(group.weight_decay)
            change -= rate * decay * own.weights.parameters
        parameters = constrained(group.network, own.weights.parameters + change)
        weights = own.weights._replace(parameters=parameters)
        if group.target_rule is not None:
            share = ops.where(ops.equal(count % group.target_rule.interval, 0), tau, 0.0)
            online = joined([weights.parameters, weights.moving])
            weights = weights._replace(target=(1 - share) * weights.target + share * online)
        return GroupState(weights, *means), norm

    def _updates(
        self, state: TrainState, batches: Any, numbers: Tensor, inputs: UpdateInputs
    ) -> tuple[TrainState, Tensor, MetricNames]:
        """With one learner there is nothing to reduce, so many updates are one call."""
        metrics: MetricNames = {}

        def step(state: TrainState, given: tuple[Any, Tensor]) -> tuple[TrainState, Tensor]:
            figures, priorities = [], []
            for name in self._learned:
                own, row, errors = self._update_if_due(name, state, *given, inputs, metrics)
                state = state | {name: own}
                figures.append(row)
                priorities += errors
            return state, joined(figures + priorities)

        if numbers.shape[0] > 1:
            return *backend.scan(step, state, (batches, numbers)), metrics
        state, row = step(state, keras.tree.map_structure(lambda x: x[0], (batches, numbers)))
        return state, ops.expand_dims(row, 0), metrics

    def _update_if_due(
        self,
        name: str,
        state: TrainState,
        batch: Any,
        number: Tensor,
        inputs: UpdateInputs,
        metrics: MetricNames,  # to which it adds the group's
    ) -> tuple[GroupState, Tensor, list[Tensor]]:
        """The group's new state, its figures (zero if it was not due), and any priorities."""

        def update() -> tuple[GroupState, Tensor, list[Tensor]]:
            gradient, loss, weights = self.gradient(name, state, batch, number, inputs)
            moved = state[name]._replace(weights=weights)
            own, norm = self._apply(name, moved, gradient, number, inputs)
            metrics[name] = dict.fromkeys(loss.metrics)
            return own, joined([loss.value, norm, *loss.metrics.values()]), _priorities(loss)

        def skip() -> tuple[GroupState, Tensor, list[Tensor]]:
            if name not in metrics:
                update()
            return state[name], ops.zeros(len(self._names[name]) + len(metrics[name])), []

        if (group := self._groups[name]).always_learns:
            return update()
        since = number - group.delay
        is_due = ops.logical_and(since > 0, ops.equal(since % group.period, 0))
        return backend.cond(is_due, update, skip)

    def _update_together(
        self, batches: Any, numbers: Array, inputs: UpdateInputs, weight: float
    ) -> tuple[dict[str, dict[str, float]], Array]:
        """Several learners: each group's gradient is summed over them, between two calls."""
        sums: dict[str, dict[str, float]] = {name: defaultdict(float) for name in self._learned}
        priorities = []
        for index, number in enumerate(map(np.array, numbers)):
            for name in self._learned:
                if self._groups[name].runs(int(number)) == self._groups[name].runs(int(number) - 1):
                    continue
                own, metrics = self.state[name], {}
                if batches is None:
                    summed, details = np.zeros(self._fetch(name).size + 2, np.float32), np.zeros(0)
                else:
                    batch = keras.tree.map_structure(operator.itemgetter(index), batches)
                    run = self._run_gradient[name]
                    *results, seeds, metrics = run(self.state, batch, number, inputs)
                    summed, details = map(backend.to_numpy, results)
                    own = own._replace(weights=own.weights._replace(seeds=seeds))
                total = self._replicas.total(summed * weight)
                own, row = self._run_apply[name](own, total, number, inputs)
                self.state = self.state | {name: own}
                figures = (*backend.to_numpy(row).tolist(), *details[: len(metrics)].tolist())
                for metric, value in zip((*self._names[name], *metrics), figures, strict=True):
                    sums[name][metric] += value
                priorities.append(details[len(metrics) :])
        flat = np.concatenate([np.zeros(0, np.float32), *priorities])
        return sums, flat.reshape(len(numbers), -1)

    def _weighted_gradient(
        self, name: str, state: TrainState, batch: Any, number: Tensor, inputs: UpdateInputs
    ) -> Any:
        """All that the learners average, in one vector that ends with its weight."""
        gradient, loss, weights = self.gradient(name, state, batch, number, inputs)
        summed = joined([gradient, weights.moving, loss.value, ops.ones(1)]) * loss.steps
        details = joined([ops.zeros(0), *loss.metrics.values(), *_priorities(loss)])
        return summed, details, weights.seeds, dict.fromkeys(loss.metrics)

    def _apply_total(
        self, name: str, own: GroupState, total: Tensor, number: Tensor, inputs: UpdateInputs
    ) -> tuple[GroupState, Tensor]:
        mean, count = total[:-1] / total[-1], own.gradient_mean.shape[0]
        weights = own.weights._replace(moving=mean[count:-1])
        own, norm = self._apply(name, own._replace(weights=weights), mean[:count], number, inputs)
        return own, joined([mean[-1], norm])


def _fixed_inputs(groups: list[Group]) -> tuple[Array, Array, Array]:
    """The last three of the `UpdateInputs`."""
    losses = [x.loss_inputs for x in groups if x.loss_inputs]
    return (
        np.array([x.target_rule.tau if x.target_rule else 0 for x in groups], np.float32),
        np.array([x.noise_key for x in losses], np.int32),
        np.array([[*x.coefficients.values()] for x in losses], np.float32),
    )


def _priorities(loss: LossValue) -> list[Tensor]:
    return [] if loss.priorities is None else [loss.priorities]


def _initial_weights(network: KerasNetwork) -> Array:
    return _flat((network.trainable | network.moving).values())


def _flat(variables: Iterable[keras.Variable]) -> Array:
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables], dtype=np.float32)


def _suits_xla(layers: list[LayerSpec]) -> bool:
    """XLA wins on small models. It is slow at convolutions on a CPU, and may lack a user's op."""
    if any(layer.kind in CUSTOM_KINDS for layer in layers):
        return False
    cores = [(x, CORES_BY_KIND[x.kind]) for x in layers if x.kind in CORES_BY_KIND]
    too_wide = any(x.options.get("units", 0) > core.widest_for_xla for x, core in cores)
    return backend.gpu_name() is not None or not (too_wide or any(x.kind == "conv" for x in layers))
