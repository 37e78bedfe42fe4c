"""Every step once, in its own dtype, in a ring of arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.trajectory import Array, Timesteps, Trajectory, resumed

EPISODE_START, TERMINAL = 1, 2  # the kinds of step; any other is 0
_NOT_STORED = -(2**62)  # in place of a serial
_EXTRA = "extras."  # the prefix of their columns


class StepStore:
    """Rollouts from any number of actors share one ring, and links join the steps of an episode.

    A slot holds what was seen on arriving at a step, including the action and reward that led
    there, and how long that took. So an episode's last observation is a slot like any other, one
    that nothing follows. A step's successor is always the newer slot: while a step is in the ring,
    so is all that followed it.

    A serial counts slots ever written; its slot is `serial % capacity`. `extras` names those of a
    `Trajectory` to keep, each with the array that stands for a step without a value.
    """

    def __init__(
        self,
        env: EnvDescription,
        capacity: int,
        *,
        links_back: bool,
        extras: Mapping[str, Array] | None = None,
    ) -> None:
        self._actions = actions = Actions(env.actions)
        self.capacity = capacity
        self.written = 0
        self._parts = [f"observation_{index}" for index in range(len(env.parts))]
        self.columns = {
            name: np.zeros((capacity, *part.shape), part.dtype)
            for name, part in zip(self._parts, env.parts, strict=True)
        }
        narrowest = (
            actions.dtype if actions.continuous else np.min_scalar_type(max(actions.spec.sizes))
        )
        self.columns["action"] = np.zeros((capacity, actions.dimensions), narrowest)
        self.columns["reward"] = np.zeros(capacity, np.float32)
        self.columns["kind"] = np.zeros(capacity, np.uint8)
        self._extras = extras or {}
        for name, blank in self._extras.items():
            self.columns[_EXTRA + name] = np.zeros((capacity, *blank.shape), blank.dtype)
        if env.masks_actions:
            self._keep_masks()
        self.following = np.zeros(capacity, np.int32)  # a slot; its own if nothing follows yet
        # In serials; 0 at an episode's start, and `capacity` where the step before is lost.
        self._behind = np.zeros(capacity if links_back else 0, np.int32)
        self._tails: dict[int, Array] = {}  # by actor: the serial of each env's latest step
        # Those of a checkpoint, by the id under which their next steps will come, and by env.
        self._restored_tails: dict[tuple[int, int], int] = {}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.columns.values(), self.following, self._behind))

    @property
    def oldest(self) -> int:
        return self.written - self.capacity

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def serials(self, slots: Array) -> Array:
        return self.written - 1 - (self.written - 1 - slots) % self.capacity

    def grow(self, capacity: int) -> None:
        """Only before the ring has come round, while each serial is its own slot."""
        assert self.oldest <= 0
        for name, column in self.columns.items():
            self.columns[name] = lengthened(column[: self.written], capacity)
        self.following = lengthened(self.following, capacity)
        if self._behind.size:
            self._behind = lengthened(self._behind, capacity)
        self.capacity = capacity

    def add(self, actor: int, trajectory: Trajectory) -> Array:
        """Store a rollout. Returns the serial of the step that each transition leaves."""
        append = self._append_all if trajectory.valid is None else self._append_valid
        origins, successors = append(actor, trajectory)
        self._tails[actor] = successors[:, -1].copy()
        if len(trajectory.final_steps.episode_start):
            ended = trajectory.ended
            successors[ended] = finals = self._append(trajectory.final_steps)
            self.columns["kind"][finals % self.capacity] = trajectory.terminated[ended] * TERMINAL
        left, reached = trajectory.where_valid(origins), trajectory.where_valid(successors)
        self.following[left % self.capacity] = reached % self.capacity
        if self._behind.size:
            self._behind[reached % self.capacity] = reached - left
        if trajectory.duration is not None:
            durations = trajectory.where_valid(trajectory.duration)
            self._keep_durations()[reached % self.capacity] = durations
        for name in self._extras:
            values = trajectory.where_valid(trajectory.extra(name))
            self.columns[_EXTRA + name][reached % self.capacity] = values
        return origins

    def _append_all(self, actor: int, trajectory: Trajectory) -> tuple[Array, Array]:
        """The serials of `steps[:, :-1]` and of `steps[:, 1:]`."""
        envs, time = trajectory.reward.shape
        tails = self._tails_for(actor, trajectory)
        arrivals = trajectory.steps.map(lambda x: x[:, 1:].reshape(envs * time, *x.shape[2:]))
        successors = self._append(arrivals).reshape(envs, time)
        return np.concatenate([tails[:, None], successors[:, :-1]], axis=1), successors

    def _append_valid(self, actor: int, trajectory: Trajectory) -> tuple[Array, Array]:
        """The same as `_append_all`, but a row that waits takes no slots."""
        assert trajectory.valid is not None
        under_way = ~trajectory.steps.episode_start
        wanted, serials = under_way.copy(), np.full(under_way.shape, _NOT_STORED)
        wanted[:, :-1] = trajectory.valid
        tails = self._tails_of(actor, trajectory)
        known = under_way[:, 0] & (tails >= self.oldest + most_slots(trajectory))
        wanted[known, 0], serials[known, 0] = False, tails[known]
        serials[wanted] = self._append(trajectory.steps.select(wanted))
        if self._behind.size:
            self._behind[serials[wanted[:, 0] & under_way[:, 0], 0] % self.capacity] = self.capacity
        return serials[:, :-1], serials[:, 1:].copy()

    def _tails_for(self, actor: int, trajectory: Trajectory) -> Array:
        """The serials of the rollout's first steps, most of which came with the rollout before."""
        tails, oldest = self._tails_of(actor, trajectory), self.oldest + most_slots(trajectory)
        if min(tails.tolist()) < oldest or np.count_nonzero(trajectory.restarted):
            # New, rebuilt, or so slow that the ring has come round: what went before is lost.
            lost = (tails < oldest) | trajectory.restarted
            tails[lost] = self._append(trajectory.steps.select((lost, 0)))
            if self._behind.size:
                under_way = lost & ~trajectory.steps.episode_start[:, 0]
                self._behind[tails[under_way] % self.capacity] = self.capacity
        return tails

    def _tails_of(self, actor: int, trajectory: Trajectory) -> Array:
        """After a resume, steps that were taken since the checkpoint go on from its episodes."""
        tails, envs = self._tails.get(actor), len(trajectory.reward)
        if tails is not None and len(tails) == envs:
            return tails
        tails, first = np.full(envs, _NOT_STORED), trajectory.steps.select(np.s_[:, 0])
        held = self.columns[self._parts[0]]
        for env in np.flatnonzero(~(first.episode_start | trajectory.restarted)).tolist():
            slot = self._restored_tails.pop((actor, env), None)
            if slot is not None and np.array_equal(held[slot], first.observation[0][env]):
                tails[env] = slot
        return tails

    def _append(self, rows: Timesteps) -> Array:
        count, first = len(rows.episode_start), self.written % self.capacity
        serials = np.arange(self.written, self.written + count)
        slots = serials % self.capacity
        where = slice(first, first + count) if first + count <= self.capacity else slots
        columns = self.columns
        for name, part in zip(self._parts, rows.observation, strict=True):
            columns[name][where] = part
        columns["action"][where] = rows.previous_action
        columns["reward"][where] = rows.previous_reward
        columns["kind"][where] = rows.episode_start
        if "illegal" in columns or np.count_nonzero(rows.action_mask) < rows.action_mask.size:
            self._keep_masks()[where] = ~rows.action_mask
        if "duration" in columns:
            columns["duration"][where] = 1
        for name, blank in self._extras.items():
            columns[_EXTRA + name][where] = blank
        self.following[where] = slots
        if self._behind.size:
            self._behind[where] = 0
        self.written += count
        return serials

    def _keep_masks(self) -> Array:
        """An env that never masks an action costs no memory for masks."""
        if "illegal" not in self.columns:
            self.columns["illegal"] = np.zeros((self.capacity, self._actions.choices), bool)
        return self.columns["illegal"]

    def _keep_durations(self) -> Array:
        """An env whose steps all last 1 costs no memory for durations."""
        if "duration" not in self.columns:
            self.columns["duration"] = np.ones(self.capacity, np.float32)
        return self.columns["duration"]

    def walk_forward(self, slots: Array, count: int) -> Array:
        """(n,) -> (n, count + 1) slots. Past the last step so far, that step repeats."""
        path = np.empty((count + 1, len(slots)), np.intp)
        path[0] = slots
        for step in range(count):
            path[step + 1] = self.following.take(path[step])
        return path.T.copy()

    def walk_back(self, serials: Array, count: int) -> Array:
        """(n,) -> (n, count + 1) serials, oldest first. Before its episode, the first step repeats.

        A row is whole only if its first serial is below neither `oldest` nor 0.
        """
        path = [serials]
        for _ in range(count):
            path.append(path[-1] - self._behind.take(path[-1] % self.capacity))
        return np.stack(path[::-1], axis=1)

    def observations(self, part: int) -> Array:
        return self.columns[self._parts[part]]

    def gather(self, slots: Array, as_slots: tuple[int, ...] = ()) -> Timesteps:
        """The observation's parts with the indices `as_slots` are given as the `slots`."""
        columns, illegal = self.columns, self.columns.get("illegal")
        if illegal is None:
            mask = np.ones((*slots.shape, self._actions.choices), bool)
        else:
            mask = ~illegal.take(slots, axis=0)
        return Timesteps(
            tuple(
                slots if index in as_slots else columns[name].take(slots, axis=0)
                for index, name in enumerate(self._parts)
            ),
            self.actions_into(slots),
            columns["reward"].take(slots),
            columns["kind"].take(slots) == EPISODE_START,
            mask,
        )

    def actions_into(self, slots: Array) -> Array:
        return self.columns["action"].take(slots, axis=0).astype(self._actions.dtype)

    def extras_into(self, slots: Array) -> dict[str, Array]:
        return {name: self.columns[_EXTRA + name].take(slots, axis=0) for name in self._extras}

    def in_order(self, by_slot: Array) -> list[Array]:
        """The used part of an array, oldest first, in two pieces so that it is not copied."""
        split = self.written % self.capacity
        return [by_slot[split : len(self)], by_slot[:split]]

    def get_state(self) -> dict[str, list[Array]]:
        """Rows, oldest first. `following` is the row of a step's successor, or its own.

        `tails` has an id from `id_after_resume`, an env, and the row of that env's latest step.
        """
        oldest = max(self.oldest, 0)
        first = oldest % self.capacity
        following = [(x - first) % self.capacity for x in self.in_order(self.following)]
        columns = {name: self.in_order(column) for name, column in self.columns.items()}
        latest = {
            (id_after_resume(actor), env): serial
            for actor, serials in self._tails.items()
            for env, serial in enumerate(serials)
        }
        pairs = (self._restored_tails | latest).items()
        tails = np.array([(*key, x - oldest) for key, x in pairs if x >= oldest], np.int64)
        return {**columns, "following": following, "tails": [tails.reshape(-1, 3)]}

    def fill(self, stored: Mapping[str, Array], rows: Array, slots: Array) -> None:
        """Copy these rows, which hold each one's successor too, into slots not yet written."""
        if "illegal" in stored:
            self._keep_masks()
        if "duration" in stored:
            self._keep_durations()
        if "duration" in self.columns:
            self.columns["duration"][slots] = 1
        for name, blank in self._extras.items():  # which the agent may not have used before
            self.columns[_EXTRA + name][slots] = blank
        for name in self.columns.keys() & stored.keys():
            pieces = 1 + stored[name].nbytes // 2**26  # so that little is in memory twice
            for part in np.array_split(np.arange(len(rows)), pieces):
                self.columns[name][slots[part]] = stored[name][rows[part]]
        following = slots[rows.searchsorted(stored["following"][rows])]
        self.following[slots] = following
        if self._behind.size:
            self._behind[slots] = (self.columns["kind"][slots] != EPISODE_START) * self.capacity
            linked = following != slots
            self._behind[following[linked]] = (following - slots)[linked]
        tails = stored["tails"][np.isin(stored["tails"][:, 2], rows)]
        places = slots[rows.searchsorted(tails[:, 2])].tolist()
        self._restored_tails |= zip(map(tuple, tails[:, :2].tolist()), places, strict=True)
        self.written += len(rows)


def blank_numbers(names: Iterable[str]) -> dict[str, Array]:
    """The `extras` of a `StepStore`, for those that are one number at each step."""
    return dict.fromkeys(names, np.array(np.nan, np.float32))


def id_after_resume(actor: int) -> int:
    """The id under which this actor's next rollouts would come after a resume."""
    return min(actor, resumed(actor))


def most_slots(trajectory: Trajectory) -> int:
    """The most slots that it can take in a store."""
    return trajectory.steps.episode_start.size + len(trajectory.final_steps.episode_start)


def lengthened(array: Array, length: int) -> Array:
    """With zeros, which take no memory until they are written to."""
    longer = np.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
