"""Multi-row envs side by side, as one `BatchedEnv`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs import info
from exarl_lite.envs.batched import BatchedEnv, Ending, StartOver, UnfinishedStep
from exarl_lite.envs.many.rows import MultiRowAdapter
from exarl_lite.trajectory import Array, concatenate


class JoinedEnvs(BatchedEnv):
    """Each env object is reset with one seed: that of its first copy."""

    def __init__(self, envs: Sequence[MultiRowAdapter]) -> None:
        super().__init__(envs)
        self._all, self._rows, self._in_step = envs, envs[0].layout.rows, False

    @property
    def step_cost(self) -> int:
        return sum(self.copies * env.repeat for env in self._envs if env.playing.any())

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        firsts = range(0, len(seeds), self.copies)
        self._envs, self._in_step = self._all[: len(firsts)], False
        for env, first in zip(self._envs, firsts, strict=True):
            env.reset(seeds[first], len(seeds) - first if once else None)
        self._join()

    def _join(self) -> None:
        if len(envs := self._envs) == 1:
            self.current, self.playing = envs[0].current, envs[0].playing
        else:
            self.current = concatenate([env.current for env in envs])
            self.playing = np.concatenate([env.playing for env in envs])

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        for env in self._envs:
            env.stepped = None
        self._in_step = True
        given, self._given = self._given, None
        own = self.actions.in_env_units(actions) if given is None else np.array(given)
        for env, rows in self._with_rows():
            done = not env.playing.any() or env.step(actions[rows], own[rows]) is not None
            while not done:  # the env was replaced, and has begun new episodes
                assert self.playing is not None
                self.playing[rows] = env.playing
                actions[rows] = start_over(rows, env.current)
                done = env.step(actions[rows], self.actions.in_env_units(actions[rows])) is not None
        self._join()
        self._in_step = False
        return self._gather()

    def unfinished_step(self) -> UnfinishedStep | None:
        if not self._in_step or all(env.stepped is None for env in self._envs):
            return None
        none = np.zeros(self._rows, bool)
        return UnfinishedStep(
            np.concatenate([none if env.stepped is None else env.stepped for env in self._envs]),
            concatenate([env.current for env in self._envs]),
            self._gather(),
        )

    def _gather(self) -> list[Ending]:
        """Set `duration` from the envs' latest step, and return that step's endings."""
        endings: list[Ending] = []
        self.duration = None
        for index, (env, rows) in enumerate(self._with_rows()):
            if env.stepped is None:
                continue
            if env.duration is not None:
                if self.duration is None:
                    self.duration = np.ones(len(self._envs) * self._rows, np.float32)
                self.duration[rows] = env.duration
            first = index * self.copies
            endings += [
                x._replace(row=rows.start + x.row, position=first + x.position) if index else x
                for x in env.endings
            ]
        return endings

    def driven_rows(self) -> list[int]:
        return np.concatenate([env.driven for env in self._envs]).nonzero()[0].tolist()

    def _with_rows(self) -> Iterator[tuple[MultiRowAdapter, slice]]:
        for index, env in enumerate(self._envs):
            yield env, slice(index * self._rows, (index + 1) * self._rows)

    def observations(self) -> list[Any]:
        return [observation for env in self._envs for observation in env.observations()]

    def episode_steps(self) -> list[int]:
        return [steps for env in self._envs for steps in env.episode_steps.tolist()]

    def excess_of(self, row: int) -> Array:
        measures = self._envs[row // self._rows].measures
        return np.zeros(0) if measures is None else measures.excess[row % self._rows]

    def initial_action(self, row: int) -> Array | None:
        return self._envs[row // self._rows].initial_action(row % self._rows)

    def info_of(self, row: int) -> dict[str, float]:
        copy = row % self._rows * self.copies // self._rows
        numbers = ((key, float(x[copy])) for key, x in self._envs[row // self._rows].info.items())
        return {key: number for key, number in numbers if abs(number) < info.LARGEST}
