"""The episodes, held actions and crashes of an env that has a row for each copy or agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs import info
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import Ending, Episode
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.trajectory import Array, Timesteps


class Observed(NamedTuple):
    observation: Sequence[Array]  # (rows, ...) for each part
    action_mask: Array  # (rows, choices)

    def copy(self) -> Observed:
        return Observed([x.copy() for x in self.observation], self.action_mask.copy())

    def set_row(self, row: Any, parts: Sequence[Array], mask: Array) -> None:
        self.action_mask[row] = mask
        for array, part in zip(self.observation, parts, strict=True):
            array[row] = part


class StepResult(NamedTuple):
    """Arrays are (rows,). A row that was not live before the step has no reward and no ending."""

    last: Observed  # an ended row has its final observation here, even after an autoreset
    reward: Array
    terminated: Array
    ended: Array
    over: Array  # (copies,): true where the whole episode has ended
    info: Mapping[str, Array]  # (copies,), NaN where a copy lacks the key
    duration: Array | None  # NaN where the env reported none
    needs_decision: bool = False  # an agent has joined, so the held actions are incomplete


class MultiRowAdapter(EnvAdapter):
    """A row is `live` while the env awaits its action, and `playing` if its episode is wanted too.

    The `driven` rows get actions from the policy. In evaluation these are all live rows, because
    a crash in one would end them all.

    A copy that `max_steps` has cut off cannot be reset alone. It waits until the env ends its
    episode, or until half of all copies wait. The others are then cut off too.
    """

    observed: Observed  # a subclass keeps these two up to date
    live: Array

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls, self._per_copy = 0, self.layout.rows // self.layout.copies
        # These describe the latest step.
        self.info: Mapping[str, Array] = {}
        self.stepped: Array | None = None  # the rows that played, or None until it is completed
        self.endings: list[Ending] = []
        self.duration: Array | None = None

    def _step(self, actions: Array) -> StepResult:
        """`actions` are in the env's units."""
        raise NotImplementedError

    def _reset_ended(self, ended: Array) -> None:
        """Reset these rows, if the env does not do so itself."""

    def observations(self) -> list[Any]:
        raise NotImplementedError

    def initial_action(self, row: int) -> Array | None:
        """From the `info` that came with the row's first observation."""
        raise NotImplementedError

    def _numbers_by_row(self, result: StepResult) -> Mapping[str, Array]:
        return result.info

    def _where(self) -> str:
        return f"{self._label}, step {self._calls} since its reset"

    def reset(self, seed: int | None, episodes: int | None = None) -> None:
        """With `episodes`, that many copies play one episode each, and the others play none."""
        rows, copies = self.layout.rows, self.layout.copies
        self._once, self._episodes = episodes is not None, episodes
        # (copies,): true where the episode under way counts
        self._wanted = np.arange(copies) < (copies if episodes is None else episodes)
        self.episode_steps = np.zeros(rows, int)
        self._returns, self._took_part = np.zeros(rows), np.zeros(rows, bool)
        self._lengths = np.zeros(copies, int)
        self._totals: dict[str, Array] = {}  # like `info.Totals`, but each is (5, copies)
        self._calls = 0
        if self.measures is not None:
            self.measures.clear()
        self._reset_with_restarts(seed)
        no_action = np.zeros((rows, self.actions.dimensions), self.actions.dtype)
        self._set_current(no_action, np.zeros(rows))

    def _set_current(self, actions: Array, reward: Array) -> None:
        self.playing = self.live & self._by_row(self._wanted)
        self.driven = self.live.copy() if self._once and self.playing.any() else self.playing
        under_way, (observation, mask) = self.episode_steps > 0, self.observed
        reward = (reward * under_way).astype(np.float32)
        self.current = Timesteps(tuple(observation), actions, reward, ~under_way, mask)

    def _by_row(self, by_copy: Array) -> Array:
        return by_copy if self._per_copy == 1 else by_copy.repeat(self._per_copy)

    def step(self, actions: Array, given: Array) -> list[Ending] | None:
        """`given` is `actions` in the env's units. Return None if the env was replaced instead."""
        if self.watcher is not None and self.watcher.must_move(self):
            self.reset(self._seed, self._episodes)
            return None
        self._taken, self._reward_sum = actions, np.zeros(len(actions))
        self._holding, self.endings = self.driven.copy(), []  # a row holds until its episode ends
        self.stepped = self.duration = None
        self._durations: list[tuple[Array, Array | None]] = []  # (holding, duration) per call
        if self.measures is not None:
            self.measures.begin_decision(self.playing, given, self.episode_steps > 0)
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
        if not (self._once or self.playing.any()):  # this also saves an autoreset step
            self.reset(None)
            self.current = self.current._replace(previous_action=actions)
        return self.endings

    def _hold(self, given: Array) -> bool:
        """Return False if the env failed and left nothing of this step to keep."""
        try:
            for left in reversed(range(self.repeat)):
                if self._advance(given).needs_decision or not (left and self._may_hold(given)):
                    break
        except (Exception, SystemExit) as error:
            survives = self._survives(error)
            if survives and self._penalty is not None:
                self._end_with_penalty(self._penalty)
                return True
            self._end_without_penalty()
            if not survives:
                raise
            return bool(self.endings)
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
        self._set_current(self._taken, self._reward_sum)
        self.stepped = played

    def _may_hold(self, given: Array) -> bool:
        mask = self.observed.action_mask
        if self.gave_mask and not self._still_legal(given, mask)[self.live].all():
            return False
        return bool((self._holding & self.playing).any())

    def _advance(self, given: Array) -> StepResult:
        self.before_step()
        if self.meter.left < self.layout.copies:
            raise OutOfSteps
        self.meter.steps += self.layout.copies
        self._calls += 1
        if (watcher := self.watcher) is not None:
            watcher.before(self, "step")
        result = self._step(given.copy())
        if watcher is not None:
            watcher.after(self, "step")
        self._returns += result.reward
        self._reward_sum += result.reward * self._holding
        self._durations.append((self._holding, result.duration))
        self._add_info(result.info)
        if self.measures is not None:
            rows, parts = self._holding & self.playing, result.last.observation
            self.measures.add_step(rows, parts, lambda: self._numbers_by_row(result))
        if result.ended.any():
            self._end(result.ended, result.terminated, result.last, result.over)
            self._wanted = self._wanted & ~result.over if self._once else self._wanted | result.over
            self._reset_ended(result.ended)
        return result

    def _add_info(self, numbers: Mapping[str, Array]) -> None:
        before, self.info = self.info, numbers
        if self.endings:  # a copy whose episode ended earlier in this hold keeps its last info
            holds = self._holding.reshape(self.layout.copies, -1).any(axis=1)
            self.info = {
                key: np.where(holds, numbers.get(key, np.nan), before.get(key, np.nan))
                for key in {*numbers, *before}
            }
        for key, values in numbers.items():
            has = self._wanted & (np.abs(values) < info.LARGEST)
            if has.any() and (key in self._totals or len(self._totals) <= info.MOST_KEYS):
                totals, values = self._totals.setdefault(key, np.zeros((5, len(has)))), values[has]
                earlier = np.where(totals[1, has] > 0, totals[3:, has], values)
                totals[3:, has] = np.minimum(earlier[0], values), np.maximum(earlier[1], values)
                totals[:2, has] += values, np.ones(len(values))
                totals[2, has] = values
                ends = map(float, (values[-1], values.min(), values.max()))
                info.add(self.meter.info, key, float(values.sum()), len(values), *ends)

    def _end_without_penalty(self) -> None:
        """After a crash, cut off the episodes under way at their last good step."""
        under_way = self._holding & self.playing
        if self.endings:  # the step is kept, because an episode ended in it before the crash
            self._end_all(under_way, terminated=False, over=True)
            return
        for copy in np.unique(np.flatnonzero(under_way) // self._per_copy).tolist():
            episode = self._episode(copy, terminated=False)
            self.crashed.append(episode._replace(length=episode.length - 1))

    def _end_with_penalty(self, penalty: float) -> None:
        """Every row gets the penalty, because the one that caused the crash is not known."""
        self._reward_sum += penalty * self._holding
        self._returns += penalty * self._holding
        self.info = {}
        self._end_all(np.ones_like(self._holding), terminated=True, over=True)

    def _cut_off(self, copies: Array) -> None:
        rows = self._by_row(copies)
        self._end(rows, np.zeros_like(rows), self.observed, copies)
        self._wanted &= ~copies
        if not self._once and self._wanted.mean() <= 0.5:
            self._end_all(self._holding, terminated=False, over=False)

    def _end_all(self, rows: Array, *, terminated: bool, over: bool) -> None:
        self._end(rows, rows & terminated, self.observed, np.full_like(self._wanted, over))
        self._wanted[:] = False

    def _end(self, rows: Array, terminated: Array, last: Observed, over: Array) -> None:
        ending = np.flatnonzero(rows & self._holding & self.playing).tolist()
        final = Timesteps(
            tuple(last.observation),
            self._taken,
            self._reward_sum.astype(np.float32),
            np.zeros_like(rows),
            last.action_mask,
        )
        closing = {row // self._per_copy: row for row in ending}  # the last row of each copy
        final = final.select(np.array(ending, int))
        for index, row in enumerate(ending):
            copy, episode = row // self._per_copy, None
            if over[copy] and closing[copy] == row:
                own = ending if self._per_copy > 1 else row
                episode = self._episode(copy, terminated=bool(terminated[own].all()))
            step = final.select(slice(index, index + 1))
            self.endings.append(Ending(row, step, bool(terminated[row]), episode, copy))
        self.episode_steps[rows] = 0
        self._holding = self._holding & ~rows
        whole = self._by_row(over)
        self._returns[whole], self._took_part[whole], self._lengths[over] = 0, False, 0
        for totals in self._totals.values():
            totals[:, over] = 0
        if self.measures is not None:
            self.measures.clear(whole)

    def _episode(self, copy: int, *, terminated: bool) -> Episode:
        """With several agents, the return is the mean over those that took part."""
        total = (
            self._returns[copy] if self._per_copy == 1 else self._returns[self._took_part].mean()
        )
        totals = {key: x[:, copy].tolist() for key, x in self._totals.items() if x[1, copy]}
        own, rows = self.measures, slice(copy * self._per_copy, (copy + 1) * self._per_copy)
        sums = {} if own is None else own.of_episode(rows, crashed=self.crash is not None)
        return Episode(float(total), int(self._lengths[copy]), terminated, self.crash, totals, sums)
