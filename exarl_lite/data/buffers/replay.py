"""Replay of single steps, drawn uniformly or by priority."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.data.buffers.ram import machine_bytes
from exarl_lite.data.buffers.reshard import DROPPED, Shard, reshard
from exarl_lite.data.buffers.returns import clipped, discounts_ahead, n_step_sums
from exarl_lite.data.buffers.store import TERMINAL, StepStore, most_slots
from exarl_lite.data.buffers.sum_tree import SumTree
from exarl_lite.errors import RunError
from exarl_lite.trajectory import Array, Timesteps, Trajectory

_LEAST_PRIORITY = 1e-6  # so that nothing drops out of replay for good
_PEAK_DECAY = 0.95
_GROWTH = 1.5
_RECORDED = -1  # in place of the actor that a rollout came from
_NO_KEYS = np.zeros(0, np.int64)
IGNORED_KEY = np.iinfo(np.int64).min  # older than any step


class Prioritization(NamedTuple):
    """Schaul et al. (2016): draw in proportion to priority ** exponent, and weight to correct."""

    exponent: float
    importance_exponent: float


UNIFORM = Prioritization(0.0, 0.0)


class Samples(NamedTuple):
    """Sequences to learn from. Arrays are (batch, length) unless noted."""

    steps: Timesteps  # (batch, burn-in + length + lookahead, ...)
    state: Array  # (batch, state size), on entering the first step
    action: Array  # (batch, length, action dimensions)
    reward: Array  # the discounted sum of up to n raw rewards; with several discounts, by each
    discount: Array  # on the bootstrap value; 0 after a termination
    bootstrap: Array  # the step to bootstrap from, counted from the second one after burn-in
    valid: Array  # false for padding
    weight: Array  # (batch,) importance weights
    discounts_ahead: tuple[Array, ...]  # see `returns`; only if the buffer `looks_ahead`
    extras: dict[str, Array]


class Transitions(NamedTuple):
    """Arrays are (samples, length), as in `Samples`."""

    action: Array
    reward: Array
    discount: Array
    steps: Array  # that each return spans
    valid: Array
    discounts_ahead: tuple[Array, ...]
    extras: dict[str, Array]


class ReplayBuffer:
    """Each sample is a sequence of length 1, whose one step of lookahead lies n steps on."""

    looks_ahead = False  # samples also have the steps in between, and their discounts
    parts_as_slots: tuple[int, ...] = ()  # see `DeviceObservations`
    burn_in = 0

    def __init__(
        self,
        store: StepStore,
        rng: np.random.Generator,
        gamma: float | Sequence[float],
        return_steps: int,
        prioritization: Prioritization,
    ) -> None:
        self.store = store
        self._rng, self._return_steps = rng, return_steps
        self._gamma = np.array(gamma, np.float32)
        self.prioritization = prioritization
        self.most_capacity = store.capacity  # to which the store grows before it overwrites a step
        self.reward_limit: float | None = None  # the size to which sampled rewards are clipped
        self.penalty: Callable[[Mapping[str, Array]], Array] | None = None  # by a step's extras
        self._tree = SumTree(store.capacity)  # by the slot of a sample's first learned step
        self.peak = 1.0  # the tree weight that new samples get: the largest of late

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + self._tree.nbytes

    @property
    def is_empty(self) -> bool:
        return not self._tree.total

    def add(self, actor: int, trajectory: Trajectory) -> Array:
        """Returns the keys of the older samples that this rollout has made longer."""
        first = self.store.written
        if self.store.capacity < self.most_capacity:
            self._make_room(most_slots(trajectory))
        serials = self.store.add(actor, trajectory)
        starts, grown = self._starts(actor, trajectory, serials), self._grown(trajectory, serials)
        overwritten = np.arange(first, self.store.written)
        weights = np.repeat([0.0, self.peak], [len(overwritten), len(starts) + len(grown)])
        # Where an index repeats, NumPy keeps the last value.
        self._tree.set(np.concatenate([overwritten, starts, grown]) % self.store.capacity, weights)
        return grown

    def add_recorded(self, trajectory: Trajectory) -> None:
        """Add demonstrations, which no actor has played."""
        self.add(_RECORDED, trajectory)

    def _make_room(self, slots: int) -> None:
        """Where the machine has no memory for a larger store, the oldest steps go after all."""
        store = self.store
        if (needed := store.written + slots) <= store.capacity:
            return
        capacity = min(self.most_capacity, max(needed, int(_GROWTH * store.capacity)))
        peak_bytes = self.nbytes * max(2, capacity / store.capacity)  # a column is copied whole
        if peak_bytes > machine_bytes() and 2 * slots <= store.capacity:
            self.most_capacity = store.capacity
        else:
            self._grow(capacity)

    def _grow(self, capacity: int) -> None:
        weights, self._tree = self._tree.leaves[: len(self.store)], SumTree(capacity)
        self._tree.set(np.arange(len(weights)), weights)
        self.store.grow(capacity)

    def sample(self, batches: int, batch_size: int) -> tuple[Samples, Array]:
        """Batches stacked on a new first axis, and the keys that `prioritize` takes."""
        slots = self._draw(batches, batch_size)
        weight = np.ones((batches, batch_size), np.float32)
        if all(self.prioritization):
            drawn = self._tree.leaves.take(slots).reshape(weight.shape)
            weight = drawn.min(axis=1, keepdims=True) / drawn
            weight **= self.prioritization.importance_exponent
        return self._batches(slots, weight), self.store.serials(slots).reshape(weight.shape)

    def sample_with_newest(
        self, batches: int, batch_size: int, rows: int, serial: int, left_out: Array
    ) -> tuple[Samples, Array]:
        """Like a uniform `sample`, in random order. The last `rows` begin at `serial` or later.

        None begins at the slots that are `left_out`.
        """
        slots = self._rng.permuted(self._draw(batches, batch_size).reshape(batches, -1), axis=1)
        newest = np.arange(serial, self.store.written) % self.store.capacity
        if len(left_out):
            newest, is_out = newest[~np.isin(newest, left_out)], np.isin(slots, left_out)
            if not is_out.all():
                slots[is_out] = self._rng.choice(slots[~is_out], np.count_nonzero(is_out))
        newest = newest[(self._tree.leaves.take(newest) > 0) & self._whole(newest)]
        if len(newest) and rows:
            slots[:, -rows:] = self._rng.choice(newest, (batches, rows))
        weight = np.ones(slots.shape, np.float32)
        return self._batches(slots.ravel(), weight), self.store.serials(slots)

    def _batches(self, slots: Array, weight: Array) -> Samples:
        steps, state, moves = self._gather(slots)
        leading = weight.shape

        def stacked(array: Array) -> Array:
            return array.reshape(leading + array.shape[1:])

        rest = state, *moves[:3], self._bootstrap(moves.steps), moves.valid
        ahead = tuple(map(stacked, moves.discounts_ahead))
        extras = {name: stacked(values) for name, values in moves.extras.items()}
        return Samples._make([steps.map(stacked), *map(stacked, rest), weight, ahead, extras])

    def weight_totals(self, keys: Array) -> Array:
        """The total weight of all samples, followed by the least in each batch just drawn."""
        return np.append(
            self._tree.total, self._tree.leaves[keys % self.store.capacity].min(axis=1)
        )

    def prioritize(self, keys: Array, priorities: Array) -> None:
        """Keys whose steps have been overwritten since they were sampled are ignored."""
        if self.prioritization.exponent == 0:
            return
        weights = (priorities.astype(np.float64) + _LEAST_PRIORITY) ** self.prioritization.exponent
        self.peak = max(float(weights.max()), self.peak * _PEAK_DECAY)
        alive = keys >= self.store.oldest
        self._tree.set(keys[alive] % self.store.capacity, weights[alive])

    def get_state(self) -> dict[str, Array | list[Array]]:
        priority = self.store.in_order(self._tree.leaves)
        return {**self.store.get_state(), "priority": priority, "peak": np.array(self.peak)}

    def set_state(self, replays: Sequence[Mapping[str, Array]], shard: Shard) -> None:
        """Fill an empty buffer with its share of what any number of learners stored."""
        links = [replay["following"] for replay in replays]
        shares = reshard(links, shard, [replay.get(DROPPED) for replay in replays])
        if (needed := sum(len(rows) for rows, _ in shares)) > self.store.capacity:
            self._grow(needed)
        for replay, (rows, slots) in zip(replays, shares, strict=True):
            self._fill(replay, rows, slots)
        if self.prioritization.exponent:
            self.peak = max(float(replay["peak"]) for replay in replays)

    def _fill(self, replay: Mapping[str, Array], rows: Array, slots: Array) -> None:
        self.store.fill(replay, rows, slots)
        self._tree.set(slots, self._stored_weights(replay, rows))

    def _stored_weights(self, replay: Mapping[str, Array], rows: Array) -> Array:
        if not self.prioritization.exponent:  # a `UniformReplayBuffer` has stored none
            return replay["following"][rows] != rows
        return replay["priority"][rows]

    def _draw(self, batches: int, batch_size: int) -> Array:
        """The slots of the samples. Each batch takes one from every stratum of the total weight."""
        strata = np.arange(batch_size) + self._rng.random((batches, batch_size))
        fractions = strata.ravel() / batch_size
        slots = np.empty(len(fractions), np.int64)
        wanted = np.arange(len(fractions))
        while True:
            if self.is_empty:
                raise RunError("Replay holds no whole sequence. Raise buffer_capacity.")
            found = np.minimum(self._tree.find(fractions), self.store.capacity - 1)
            slots[wanted] = found
            good = (self._tree.leaves.take(found) > 0) & self._whole(found)
            if good.all():
                return slots
            self._tree.set(found[~good], 0.0)
            wanted = wanted[~good]
            fractions = self._rng.random(len(wanted))

    def _starts(self, actor: int, trajectory: Trajectory, serials: Array) -> Array:
        """The serials, among a new rollout's, at which a sample starts."""
        return trajectory.where_valid(serials).ravel()

    def _grown(self, trajectory: Trajectory, serials: Array) -> Array:
        return _NO_KEYS

    def _whole(self, slots: Array) -> Array:
        """Whether all that these samples need is still stored."""
        return np.ones(len(slots), bool)

    def _gather(self, slots: Array) -> tuple[Timesteps, Array, Transitions]:
        """The samples' steps, states and transitions."""
        path = self.store.walk_forward(slots, self._return_steps)
        seen = path if self.looks_ahead else path[:, :: self._return_steps]
        steps = self.store.gather(seen, self.parts_as_slots)
        return steps, np.zeros((len(slots), 0), np.float32), self._transitions(path)

    def _bootstrap(self, steps: Array) -> Array:
        """See `Samples`. `steps` are those that each return spans."""
        return steps - 1 if self.looks_ahead else np.zeros_like(steps)

    def _transitions(self, path: Array, valid: Array | None = None) -> Transitions:
        """(n, length + return_steps) slots -> actions, n-step sums and validity of (n, length)."""
        arrivals, length = path[:, 1:], path.shape[1] - self._return_steps
        valid = arrivals != path[:, :-1] if valid is None else valid
        goes_on = self.store.columns["kind"].take(arrivals) != TERMINAL
        discount = np.multiply.outer(goes_on, self._gamma)
        if (durations := self.store.columns.get("duration")) is not None:
            powers = durations.take(arrivals).reshape(*goes_on.shape, *[1] * self._gamma.ndim)
            discount = goes_on.reshape(powers.shape) * self._gamma**powers
        discount = discount.astype(np.float32, copy=False)  # which NumPy 1 needs
        reward = clipped(self.store.columns["reward"].take(arrivals), self.reward_limit)
        if self.penalty is not None:
            reward = reward - self.penalty(self.store.extras_into(arrivals))
        action = self.store.actions_into(arrivals[:, :length])
        sums = n_step_sums(reward, discount, valid, n := self._return_steps)
        ahead = discounts_ahead(discount, sums.steps, n) if self.looks_ahead else ()
        extras = self.store.extras_into(arrivals[:, :length])
        return Transitions(action, *sums, valid[:, :length], ahead, extras)


class UniformReplayBuffer(ReplayBuffer):
    """Nearly every slot starts a single step, so drawing slots blindly beats walking the tree.

    It does not know how many samples it holds, so it suits only a lone learner.
    """

    _has_steps = False  # a restored share may hold only first steps that lead nowhere

    @property
    def is_empty(self) -> bool:
        return not self._has_steps

    def add(self, actor: int, trajectory: Trajectory) -> Array:
        if self.store.capacity < self.most_capacity:
            self._make_room(most_slots(trajectory))
        self.store.add(actor, trajectory)
        self._has_steps = True
        return _NO_KEYS

    def _fill(self, replay: Mapping[str, Array], rows: Array, slots: Array) -> None:
        self.store.fill(replay, rows, slots)
        self._has_steps |= bool((self.store.following[slots] != slots).any())

    def _draw(self, batches: int, batch_size: int) -> Array:
        slots = self._rng.integers(len(self.store), size=batches * batch_size)
        (wanted,) = (self.store.following.take(slots) == slots).nonzero()
        while len(wanted):
            slots[wanted] = again = self._rng.integers(len(self.store), size=len(wanted))
            wanted = wanted[self.store.following.take(again) == again]
        return slots
