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

    def on(self, envs: BatchedEnv) -> Controller:
        self._envs = envs
        if self._is_new and envs.actions.spec.low:
            self.clipping = ClippingCheck(*envs.actions.bounds)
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
            self._ensure_instances(row + 1)
            instance = self._instances[row]
            if self._watched_row is None:
                self._watched_row = row
            elif row == self._watched_row and steps.episode_start[row]:
                self.check_clipping()
            seen = copy.deepcopy(observations[row])  # the controller may keep it
            try:
                if steps.episode_start[row]:
                    instance.reset()
                action = instance.act(seen, float(steps.previous_reward[row]))
            except Exception as error:
                error.add_note(f"Raised by the {self._setting}.")
                raise
            actions[row] = self._checked(action, envs.actions, row)
        return actions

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
            flat = actions.flat(action)
        except ValueError as form:
            raise self._refusal(action, f"but the env takes {form}") from None
        try:
            values = np.asarray(flat, np.float64).reshape(actions.dimensions)
        except (TypeError, ValueError):
            values = np.full(actions.dimensions, np.nan)
        if spec.low:
            fits, wanted = np.isfinite(values).all(), f"finite numbers of shape {spec.shape}"
            if fits and row == self._watched_row and self.clipping and self.clipping.add(values):
                self.check_clipping(episode_ended=False)
            values = values.clip(*actions.bounds)
        else:
            low, high = np.array(spec.starts), np.add(spec.starts, spec.sizes) - 1
            fits = (values == values.round().clip(low, high)).all()
            wanted = f"whole numbers of shape {spec.shape}, from {low.tolist()} to {high.tolist()}"
        if not fits:
            raise self._refusal(action, f"but the env takes {wanted}")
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
