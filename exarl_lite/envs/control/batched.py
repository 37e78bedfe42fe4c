"""Envs as a policy with a `ControlSpec` sees them: with more inputs, and with its own actions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exarl_lite.envs.batched import BatchedEnv, Ending, StartOver, UnfinishedStep
from exarl_lite.envs.control.arithmetic import Control, Inputs
from exarl_lite.envs.control.spec import ControlSpec, errors_of
from exarl_lite.trajectory import Array, Timesteps

# A row's number at the reset, its observation, its reward, and whether its episode starts -> the
# teacher's action, in the env's units.
BaseAction = Callable[[int, Any, float, bool], Any]


def controlled(envs: Any, spec: ControlSpec, base_action: BaseAction | None = None) -> Any:
    """`envs` is a `BatchedEnv`, and so is the result."""
    return ControlledEnvs(envs, spec, base_action) if spec.is_used else envs


class ControlledEnvs:
    """Wraps a `BatchedEnv`. The last part of each observation has the `Inputs`.

    A controller that acts through `act_as_given` keeps the rate limit too. Without `base_action`,
    only such a controller can act on envs with a residual.
    """

    def __init__(self, envs: BatchedEnv, spec: ControlSpec, base_action: BaseAction | None) -> None:
        self._envs, self._base_action = envs, base_action
        self.control = Control(spec, envs.actions)
        self._given: list[Any] | None = None
        self._unfinished: UnfinishedStep | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        self._envs.reset(seeds, once=once)
        self.begin()

    def begin(self) -> None:
        """Follows a reset of the envs inside."""
        steps, self._unfinished = self._envs.current, None
        self._ids = np.arange(len(steps.episode_start))
        blank = np.zeros((len(self._ids), *self.control.part.shape), np.float32)
        self.current = self._extended(steps, blank, steps.previous_action, self._ids)
        self._ask_teacher(self.current, slice(None))

    def act_as_given(self, actions: list[Any]) -> None:
        self._given = actions

    def own_actions(self, applied: Array) -> Array:
        """The nearest that is allowed at the current step."""
        if not self.control.spec.moves_actions:
            return applied
        return self.control.own(applied, self._inputs).clip(-1, 1)

    @property
    def _inputs(self) -> Inputs:
        return self.control.split(self.current.observation[-1])

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        envs, control, given, self._given = self._envs, self.control, self._given, None
        self._unfinished, self._own = None, actions
        self._before = before = self.current.observation[-1].copy()
        self._applied = applied = control.applied(actions, self._inputs).copy()
        if given is not None and control.spec.rate:
            applied[:] = control.limited(envs.actions.from_env(np.array(given)), self._inputs)
        elif given is not None:
            envs.act_as_given(given)

        def choose_again(rows: slice, first: Timesteps) -> Array:
            first = self._extended(first, before[rows], applied[rows], self._ids[rows])
            self._ask_teacher(first, rows)
            before[rows] = first.observation[-1]
            self.current = self.current.map(np.copy)
            self.current.observation[-1][rows] = before[rows]
            actions[rows] = start_over(rows, first)
            return control.applied(actions[rows], control.split(before[rows]))

        acted = np.ones(len(actions), bool) if envs.playing is None else envs.playing.copy()
        endings = self._endings(envs.step(applied, choose_again))
        going = np.arange(len(actions))
        if len(envs.current.episode_start) < len(actions):
            going = np.delete(going, [ending.row for ending in endings])
        self._ids = self._ids[going]
        following = self._extended(envs.current, before[going], applied[going], self._ids)
        following = following._replace(previous_action=actions[going])
        self._unfinished = UnfinishedStep(acted, following, endings)  # in case the teacher fails
        self._ask_teacher(following, slice(None))
        self.current, self._unfinished = following, None
        return endings

    def unfinished_step(self) -> UnfinishedStep | None:
        if (step := self._envs.unfinished_step()) is None:
            return self._unfinished
        steps = self._extended(step.steps, self._before, self._applied, None)
        steps.observation[-1][~step.stepped] = self._before[~step.stepped]
        own = np.where(step.stepped[:, None], self._own, self.current.previous_action)
        return UnfinishedStep(
            step.stepped, steps._replace(previous_action=own), self._endings(step.endings)
        )

    def _endings(self, endings: Sequence[Ending]) -> list[Ending]:
        """The teacher is not asked about an episode's last observation. Its action stays."""

        def extended(row: int, final: Timesteps) -> Timesteps:
            final = self._extended(final, self._before[[row]], self._applied[[row]], None)
            return final._replace(previous_action=self._own[[row]])

        return [x._replace(final_step=extended(x.row, x.final_step)) for x in endings]

    def _extended(
        self, steps: Timesteps, before: Array, applied: Array, ids: Array | None
    ) -> Timesteps:
        """`before` has the inputs of the step before. `ids` are the rows' numbers at the reset."""
        control, starts = self.control, steps.episode_start
        old, errors = control.split(before), errors_of(control.spec.set_points, steps.observation)
        going = ~starts[:, None]
        integrals = control.integrated(old.integrals * going, errors)
        held, is_held = applied * going, going.astype(np.float32)
        for row in np.flatnonzero(starts) if control.spec.rate and ids is not None else ():
            assert ids is not None
            if (action := self._envs.initial_action(int(ids[row]))) is not None:
                held[row], is_held[row] = self._scaled(action), 1
        inputs = control.join(Inputs(errors, integrals, held, is_held, old.base))
        return steps._replace(observation=(*steps.observation, inputs.astype(np.float32)))

    def _ask_teacher(self, steps: Timesteps, asked: slice) -> None:
        """Writes its actions into `steps`, which has the `asked` rows."""
        if self._base_action is None or not self.control.spec.residual:
            return
        base, rows = self.control.split(steps.observation[-1]).base, range(len(self._ids))[asked]
        observations = self._envs.observations()
        for row in filter(rows.__contains__, self._envs.driven_rows()):
            own = row - rows.start
            seen = (
                observations[row],
                float(steps.previous_reward[own]),
                bool(steps.episode_start[own]),
            )
            base[own] = self._scaled(self._base_action(int(self._ids[row]), *seen))

    def _scaled(self, action: Any) -> Array:
        return self._envs.actions.from_env(np.array([action]))[0].clip(-1, 1)
