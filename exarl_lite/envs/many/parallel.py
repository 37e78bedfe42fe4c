"""PettingZoo's `ParallelEnv`. Each of its possible agents has a row, and so its own memory."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from exarl_lite.config.settings import EnvLayout
from exarl_lite.envs.info import DURATION, INITIAL_ACTION, numbers_in
from exarl_lite.envs.many.rows import MultiRowAdapter, Observed, StepResult
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array


class ParallelEnvAdapter(MultiRowAdapter):
    """An agent that leaves without a flag counts as truncated. One that comes back starts anew."""

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        if hasattr(env, "agent_iter"):
            raise UsageError(
                "The env is PettingZoo's AECEnv, whose agents take turns. Only agents that act at "
                "once are supported: name its parallel_env, or wrap it in aec_to_parallel."
            )
        if not (names := list(getattr(env, "possible_agents", None) or ())):
            raise UsageError("The PettingZoo env needs possible_agents, a list of all it may have.")
        self._row_of = {name: row for row, name in enumerate(names)}
        for kind in ("observation_space", "action_space"):
            first, *others = map(getattr(env, kind), names)
            for name, space in zip(names[1:], others, strict=True):
                if space != first:
                    raise UsageError(
                        f"The agents share one policy, so they need the same {kind}, but "
                        f"{names[0]!r} has {first} and {name!r} has {space}. Pad them to one "
                        "space in a wrapper."
                    )
        layout = EnvLayout(len(self._row_of), 1, one_per_actor=True)
        return env.observation_space(names[0]), env.action_space(names[0]), layout

    def _reset(self, seed: int | None) -> None:
        count = self.layout.rows
        self._raw: list[Any] = [None] * count
        observations, info = self._reset_env(seed)
        info = info if isinstance(info, Mapping) else {}
        if isinstance(observations, Mapping):
            self._learn_precision(next(iter(observations.values()), None))
        blank = [np.full((count, *x.shape), (x.starts or [0])[0], x.dtype) for x in self.parts]
        self.observed = Observed(blank, np.tile(self.actions.all_legal, (count, 1)))
        live = self._present()
        if not live.any():
            raise self._fault("it has no agents after its reset")
        self.observed, self.live = self._read(observations, info, live, live), live

    def _step(self, actions: Array) -> StepResult:
        is_discrete = self.actions.spec.kind == "discrete"
        own = actions.tolist() if is_discrete else actions
        given = {name: self.actions.nested(own[self._row_of[name]]) for name in self._agents}
        observations, *by_agent, info = self._call("step", given)
        for name, values in zip(("rewards", "terminations", "truncations"), by_agent, strict=True):
            if not isinstance(values, Mapping):
                raise self._fault(f"{name} should be a dict by agent, not {reprlib.repr(values)}")
        rewards, terminations, truncations = by_agent
        info = info if isinstance(info, Mapping) else {}
        present, reward = self._present(), np.zeros(len(actions))
        terminated, flagged = np.zeros((2, len(actions)), bool)
        for name, row in self._row_of.items():
            terminated[row] = self._flag("terminated", terminations.get(name, False))
            flagged[row] = terminated[row] or self._flag("truncated", truncations.get(name, False))
            if self.live[row]:
                paid = rewards.get(name, None if present[row] else 0.0)
                reward[row] = self._reward(paid, f"agent {name}'s")
        duration = self._step_durations(info)
        before, live = self.live, present & ~flagged
        last = self.observed = self._read(observations, info, live, live | before)
        self.live, ended, joined = live, before & ~live, bool((live & ~before).any())
        over, numbers = np.array([not live.any()]), self._numbers(info)
        return StepResult(last, reward, terminated, ended, over, numbers, duration, joined)

    def _step_durations(self, info: Any) -> Array | None:
        """An agent that reports no duration gets the whole env's, or else the others' mean."""
        own = {
            row: self._duration(x[DURATION], f"agent {name}'s ")
            for name, row in self._row_of.items()
            if isinstance(x := info.get(name), (dict, Mapping)) and DURATION in x
        }
        if DURATION in info:
            usual = self._duration(info[DURATION])
        elif own:
            usual = fmean(own.values())
        else:
            return None
        return np.array([own.get(row, usual) for row in range(self.layout.rows)])

    def observations(self) -> list[Any]:
        return self._raw

    def initial_action(self, row: int) -> Array | None:
        own = self._info.get(list(self._row_of)[row])
        return self._read_initial_action(
            own.get(INITIAL_ACTION) if isinstance(own, Mapping) else None
        )

    def _numbers_by_row(self, result: StepResult) -> Mapping[str, Array]:
        """An agent has its own numbers, and those of the whole env."""
        blank, found = np.full(self.layout.rows, np.nan), dict[str, Array]()
        for name, own in self._info.items():
            row = self._row_of.get(name, slice(None))
            given = own if name in self._row_of else {name: own}
            for key, number in numbers_in(given, huge_too=True):
                found.setdefault(key, blank.copy())[row] = number
        return found

    def _present(self) -> Array:
        self._agents, present = list(self.env.agents), np.zeros(self.layout.rows, bool)
        for name in self._agents:
            if name not in self._row_of:
                raise self._fault(f"its agent {name!r} is not among its possible_agents")
            present[self._row_of[name]] = True
        return present

    def _read(self, observations: Any, info: Any, needed: Array, wanted: Array) -> Observed:
        """An agent that has left without a last observation keeps the one before."""
        if not isinstance(observations, Mapping):
            given = reprlib.repr(observations)
            raise self._fault(f"observations should be a dict by agent, not {given}")
        observed, self._info = self.observed.copy(), info
        for name, row in self._row_of.items():
            if not (needed[row] or (wanted[row] and name in observations)):
                continue
            if name not in observations:
                raise self._fault(f"agent {name} is among its agents, but has no observation")
            self._raw[row] = own = observations[name]
            ended, whose = not needed[row], f"for agent {name}, "
            observed.set_row(row, *self._read_row(own, info.get(name), ended, None, whose))
        return observed

    def _numbers(self, info: Any) -> dict[str, Array]:
        """Return the mean of each key over the agents that have it."""
        found: dict[str, list[float]] = {}
        for name, own in info.items():
            for key, number in numbers_in(own if name in self._row_of else {name: own}):
                found.setdefault(key, []).append(number)
        return {key: np.array([fmean(numbers)]) for key, numbers in found.items()}
