"""Runs a user's controller, such as a teacher or a baseline, in place of a network."""

from __future__ import annotations

import copy
import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exarl_lite import references
from exarl_lite.agents.teaching.clipping import ClippingCheck
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.envs.control.batched import BaseAction
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.distributions import first_legal
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.trajectory import Array, Timesteps
from exarl_lite.workflows.stepping import Episodes


class _Instance:
    def __init__(self, found: Any, setting: str) -> None:
        self.reset = getattr(found, "reset", lambda: None)
        self.act: Callable[[Any, float], Any] = lambda observation, _: found(observation)
        if hasattr(found, "act"):
            references.check_call(found.act, setting, "observation", "reward")
            self.act = found.act
        else:
            references.check_call(found, setting, "observation")


class Controller:
    """A function of the observation, or a class or object with `act` and perhaps `reset`.

    It may keep a state, so each row of the envs gets its own instance. `setting` names it in
    errors. With `always_copy`, the object that was given is left for another user.
    """

    def __init__(self, reference: Any, setting: str, *, always_copy: bool = False) -> None:
        self._always_copy = always_copy
        self._found, self._setting = references.load(reference, setting), setting
        if inspect.isclass(self._found):
            references.check_call(self._found, setting)
        self._instances: list[_Instance] = []
        self._ensure_instances(1)
        self._is_new = True
        self.clipping: ClippingCheck | None = None
        self._watched_row: int | None = None  # the row that `clipping` checks

    def _ensure_instances(self, rows: int) -> None:
        while len(self._instances) < rows:
            found = self._found
            if inspect.isclass(found):
                found = found()
            elif self._instances or self._always_copy:
                try:
                    found = copy.deepcopy(found)
                except Exception as error:
                    raise UsageError(
                        f"Each env or agent needs a {self._setting} of its own, but this one "
                        f"cannot be copied: {error}. Give its class."
                    ) from None
            self._instances.append(_Instance(found, self._setting))

    def on(self, envs: BatchedEnv, *, checks_clipping: bool = True) -> Controller:
        self._envs = envs
        if self._is_new and envs.actions.spec.low:
            self.clipping = ClippingCheck(*envs.actions.bounds)
        if not checks_clipping:
            self.clipping = None
        self._is_new = False
        return self

    def check_clipping(self, *, episode_ended: bool = True) -> None:
        """Raises an error if its actions so far seem to be in other units than the env's."""
        if self.clipping and (fault := self.clipping.fault(episode_ended=episode_ended)):
            raise UsageError(
                f"The {self._setting} seems to work in other units than the env. {fault} Convert "
                "it to the env's units. If it is meant to saturate that much, clip its action "
                "yourself, with numpy.clip."
            )

    def end_clipping_check(self, *, episode_ended: bool = False) -> None:
        self.check_clipping(episode_ended=episode_ended)
        self.clipping = None

    def try_on(self, envs: BatchedEnv) -> None:
        """Asks for its first action, without taking a step."""
        self.on(envs).actions_at(envs.current, slice(1))

    def initial_state(self, batch: int) -> Array:
        return np.zeros((batch, 0), np.float32)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        self._envs.act_as_given(self.actions_at(steps))
        return {}, state

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return first_legal(self._envs.actions, action_mask)

    def actions_at(self, steps: Timesteps, asked: slice = slice(None)) -> list[Any]:
        """Its actions in the env's units. Idle rows and rows not `asked` get any legal action."""
        envs = self._envs
        actions = envs.actions.to_env(self.best_action({}, steps.action_mask))
        rows = range(len(actions))[asked]
        observations = envs.observations()
        for row in filter(rows.__contains__, envs.driven_rows()):
            reward, starts = float(steps.previous_reward[row]), bool(steps.episode_start[row])
            actions[row] = self.action_for(row, observations[row], reward, starts)
        return actions

    def action_for(self, row: int, observation: Any, reward: float, starts: bool) -> Any:
        """The action of the instance for `row`, in the env's units."""
        self._ensure_instances(row + 1)
        if self._watched_row is None:
            self._watched_row = row
        elif row == self._watched_row and starts:
            self.check_clipping()
        instance, seen = self._instances[row], copy.deepcopy(observation)  # it may keep that
        try:
            if starts:
                instance.reset()
            action = instance.act(seen, reward)
        except Exception as error:
            error.add_note(f"Raised by the {self._setting}.")
            raise
        return self._checked(action, self._envs.actions, row)

    def advice_at(self, steps: Timesteps, asked: slice = slice(None)) -> Array:
        """The same as a network's actions, (rows, dimensions)."""
        actions, given = self._envs.actions, self.actions_at(steps, asked)
        advice = actions.from_env(np.array(given))
        for row in np.flatnonzero(~actions.are_legal(advice, steps.action_mask)):
            raise self._refusal(given[row], "which the env's action_mask forbids")
        return advice

    def _refusal(self, action: Any, reason: str) -> UsageError:
        return UsageError(f"The {self._setting} gave the action {reprlib.repr(action)}, {reason}.")

    def _checked(self, action: Any, actions: Actions, row: int) -> Any:
        """Returns it as a member of the action space. A Box action is clipped to its bounds."""
        spec = actions.spec
        try:
            values = actions.read(action)
        except ValueError as wanted:
            raise self._refusal(action, f"but the env takes {wanted}") from None
        if spec.low:
            if row == self._watched_row and self.clipping and self.clipping.add(values):
                self.check_clipping(episode_ended=False)
            values = values.clip(*actions.bounds)
        values = np.where(actions.whole, values.round(), values)
        return (
            int(values[0])
            if spec.kind == "discrete"
            else values.astype(spec.dtype).reshape(spec.shape)
        )


def clipping_trial(
    controller: Controller, env: EnvAdapter, envs: BatchedEnv, seeds: Sequence[int]
) -> Episodes:
    """An episode that ends once the controller has shown that it is not always clipped."""

    def watch() -> None:
        if controller.clipping and controller.clipping.is_cleared:
            env.max_steps = 1

    return Episodes(controller, envs, seeds, one_at_a_time=True, watch=watch)


def base_action_of(teacher: Any, envs: BatchedEnv) -> BaseAction:
    """For scoring a residual policy. It uses copies, so a teacher in training keeps its state."""
    controller = Controller(teacher, "teacher", always_copy=True).on(envs)
    controller.clipping = None
    return controller.action_for
