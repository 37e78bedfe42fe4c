"""An env object with a row for each copy or agent: their episodes, held actions and crashes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs import info, interface
from exarl_lite.envs.adapter import EnvAdapter, cause_of
from exarl_lite.envs.batched import Ending, Episode
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.envs.restarts import Restarts
from exarl_lite.trajectory import Array, Timesteps


class Seen(NamedTuple):
    """Arrays are (rows, ...)."""

    observation: Sequence[Array]
    action_mask: Array


class Answer(NamedTuple):
    """To one call of `step`. A row that was not live before it has no reward and no ending."""

    last: Seen  # as a row that has ended saw it, even if that has begun again
    reward: Array
    terminated: Array
    ended: Array
    over: Array  # (copies,): its episode has ended
    info: Mapping[str, Array]  # (copies,), NaN where there is none
    needs_decision: bool = False  # an agent has come, for which no action is held
    duration: Array | None = None  # (rows,), NaN where the env reported none


class MultiRowAdapter(EnvAdapter):
    """A row is `live` while the env awaits its action, and `playing` if that is wanted, too.

    In evaluation the other live rows are `driven` as well, since a crash in one ends them all.

    A copy that `max_steps` has cut off cannot be reset alone. It waits until the env ends its
    episode, or until half of all copies wait; the others are then cut off too.
    """

    seen: Seen  # a subclass keeps these two
    live: Array

    def __init__(self, restarts: Restarts | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._restarts, self._calls = restarts, 0
        self.info: Mapping[str, Array] = {}  # of the latest step
        self.stepped: Array | None = None  # the rows that played in it, once it is completed
        self.endings: list[Ending] = []  # of it, in the order of their rows
        self.duration: Array | None = None  # (rows,) of it, if the env reported any
        self._per_copy = self.layout.rows // self.layout.copies

    def _reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def _step(self, actions: Array) -> Answer:
        """`actions` are in the env's units."""
        raise NotImplementedError

    def _reset_ended(self, ended: Array) -> None:
        """For an env whose rows begin again only when they are told to."""

    def observations(self) -> list[Any]:
        raise NotImplementedError

    def _where(self) -> str:
        return f"{self._label}, step {self._calls} since its reset"

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            answer = getattr(self.env, method)(*args, **kwargs)
        except Exception as error:
            self._explain(error, method)
            raise
        if method == "step" and not (isinstance(answer, tuple | list) and len(answer) == 5):
            raise interface.old_interface("step does not return five values")
        if method == "reset" and not (isinstance(answer, tuple) and len(answer) == 2):
            raise interface.old_interface("reset returns no (observation, info) pair")
        return answer

    def reset(self, seed: int | None, episodes: int | None = None) -> None:
        """With `episodes`, so many copies play one each, and the others none."""
        rows, copies = self.layout.rows, self.layout.copies
        self._once, self._episodes = episodes is not None, episodes
        self._wanted = np.arange(copies) < (copies if episodes is None else episodes)
        self.episode_steps = np.zeros(rows, int)
        self._returns, self._took_part = np.zeros(rows), np.zeros(rows, bool)
        self._lengths = np.zeros(copies, int)
        self._totals: dict[str, Array] = {}  # as in `info.Totals`, each (3, copies)
        if self._restarts is None:
            self._start(seed)
        else:
            self._restarts.reset(self, self._start, seed)
        self._show(np.zeros((rows, self.actions.dimensions), self.actions.dtype), np.zeros(rows))

    def _start(self, seed: int | None) -> None:
        self._calls, self.crash = 0, None
        self.before_reset()
        self._watched_reset(self._reset, seed)

    def _show(self, actions: Array, reward: Array) -> None:
        self.playing = self.live & self._by_row(self._wanted)
        self.driven = self.live.copy() if self._once and self.playing.any() else self.playing
        under_way, (observation, mask) = self.episode_steps > 0, self.seen
        reward = (reward * under_way).astype(np.float32)
        self.current = Timesteps(tuple(observation), actions, reward, ~under_way, mask)

    def _by_row(self, by_copy: Array) -> Array:
        return by_copy if self._per_copy == 1 else by_copy.repeat(self._per_copy)

    def step(self, actions: Array, given: Array) -> list[Ending] | None:
        """`given` are the `actions` in the env's units. None: it has started anew instead."""
        if self.watcher is not None and self.watcher.must_move(self):
            self.reset(self._seed, self._episodes)
            return None
        self._taken, self._reward_sum = actions, np.zeros(len(actions))
        self._holding, self.endings = self.driven.copy(), []
        self.stepped = self.duration = None
        self._durations: list[tuple[Array, Array | None]] = []  # by call: who held, and how long
        self.episode_steps += self.driven
        self._took_part |= self.playing
        self._lengths += self.playing if self._per_copy == 1 else 1
        try:
            completed = self._hold(given)
        except BaseException:
            if self.endings:  # a finished episode is kept, though the hold was cut short
                self._complete()
            raise
        if not completed:
            self.reset(None)
            return None
        if self._lengths.max() >= self.max_steps:
            self._cut_off(self._wanted & (self._lengths >= self.max_steps))
        self._complete()
        if not (self._once or self.playing.any()):  # which also saves a call that only resets
            self.reset(None)
            self.current = self.current._replace(previous_action=actions)
        return self.endings

    def _hold(self, given: Array) -> bool:
        """False if the env failed, and left nothing of this step to keep."""
        try:
            for left in reversed(range(self.repeat)):
                if self._advance(given).needs_decision or not (left and self._may_hold(given)):
                    break
        except (Exception, SystemExit) as error:
            penalty = None
            try:
                if self._restarts is None:
                    raise
                penalty = self._restarts.after_failed_step(self, error)
            finally:
                if penalty is None:
                    self._break_off(error)
            if penalty is None:
                return bool(self.endings)
            self._pay(penalty)
        return True

    def _complete(self) -> None:
        self.endings.sort(key=lambda ending: ending.row)
        if any(reported is not None for _, reported in self._durations):
            total, timed = np.zeros(self.layout.rows), np.zeros(self.layout.rows, bool)
            for held, reported in self._durations:
                total += held * (1.0 if reported is None else np.nan_to_num(reported, nan=1.0))
                timed |= reported is not None and held & ~np.isnan(reported)
            self.duration = np.where(timed, total / self.repeat, 1.0) if timed.any() else None
        played = self.playing
        self._show(self._taken, self._reward_sum)
        self.stepped = played

    def _may_hold(self, given: Array) -> bool:
        if self.gave_mask and not self.still_legal(given, self.seen.action_mask)[self.live].all():
            return False
        return bool((self._holding & self.playing).any())

    def _advance(self, given: Array) -> Answer:
        self.before_step()
        if self.meter.left < self.layout.copies:
            raise OutOfSteps
        self.meter.steps += self.layout.copies
        self._calls += 1
        before = (watcher := self.watcher) and watcher.before(self, "step")
        answer = self._step(given.copy())
        if watcher is not None:
            watcher.after(self, "step", before)
        self._returns += answer.reward
        self._reward_sum += answer.reward * self._holding
        self._durations.append((self._holding, answer.duration))
        self._add_info(answer.info)
        if answer.ended.any():
            self._end(answer.ended, answer.terminated, answer.last, answer.over)
            self._wanted = self._wanted & ~answer.over if self._once else self._wanted | answer.over
            self._reset_ended(answer.ended)
        return answer

    def _add_info(self, numbers: Mapping[str, Array]) -> None:
        self.info = numbers
        for key, values in numbers.items():
            has = self._wanted & (np.abs(values) < info.LARGEST)
            if has.any() and (key in self._totals or len(self._totals) <= info.MOST_KEYS):
                totals, values = self._totals.setdefault(key, np.zeros((3, len(has)))), values[has]
                totals[:2, has] += values, np.ones(len(values))
                totals[2, has] = values
                info.add(self.meter.info, key, float(values.sum()), len(values), float(values[-1]))

    def _break_off(self, error: BaseException) -> None:
        """A crash with no penalty cuts off the episodes under way, after their last good step."""
        self.crash, under_way = cause_of(error), self._holding & self.playing
        if self.endings:
            self._end(under_way, np.zeros_like(under_way), self.seen, np.ones_like(self._wanted))
            self._wanted[:] = False
            return
        for copy in np.unique(np.flatnonzero(under_way) // self._per_copy).tolist():
            episode = self._episode(copy, terminated=False)
            self.crashed.append(episode._replace(length=episode.length - 1))

    def _pay(self, penalty: float) -> None:
        """Which copy or agent was at fault is not known, so all pay."""
        self._reward_sum += penalty * self._holding
        self._returns += penalty * self._holding
        self.info, everyone = {}, np.ones_like(self._holding)
        self._end(everyone, everyone, self.seen, np.ones_like(self._wanted))
        self._wanted[:] = False

    def _cut_off(self, copies: Array) -> None:
        rows = self._by_row(copies)
        self._end(rows, np.zeros_like(rows), self.seen, copies)
        self._wanted &= ~copies
        if not self._once and self._wanted.mean() <= 0.5:
            self._end(self._holding, np.zeros_like(rows), self.seen, np.zeros_like(copies))
            self._wanted[:] = False

    def _end(self, rows: Array, terminated: Array, last: Seen, over: Array) -> None:
        ending = np.flatnonzero(rows & self._holding & self.playing).tolist()
        final = Timesteps(
            tuple(last.observation),
            self._taken,
            self._reward_sum.astype(np.float32),
            np.zeros_like(rows),
            last.action_mask,
        )
        closing = {row // self._per_copy: row for row in ending}  # by copy: its last row
        for row in ending:
            copy, episode = row // self._per_copy, None
            if over[copy] and closing[copy] == row:
                own = ending if self._per_copy > 1 else row
                episode = self._episode(copy, terminated=bool(terminated[own].all()))
            step = final.select([row])
            self.endings.append(Ending(row, step, bool(terminated[row]), episode, copy))
        self.episode_steps[rows] = 0
        self._holding = self._holding & ~rows
        whole = self._by_row(over)
        self._returns[whole], self._took_part[whole], self._lengths[over] = 0, False, 0
        for totals in self._totals.values():
            totals[:, over] = 0

    def _episode(self, copy: int, *, terminated: bool) -> Episode:
        """Its return is the mean of those of the agents that took part."""
        total = (
            self._returns[copy] if self._per_copy == 1 else self._returns[self._took_part].mean()
        )
        totals = {key: x[:, copy].tolist() for key, x in self._totals.items() if x[1, copy]}
        return Episode(float(total), int(self._lengths[copy]), terminated, self.crash, totals)
