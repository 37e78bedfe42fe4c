"""What can play an episode besides a greedy network: one that samples, and a user's controller."""

from __future__ import annotations

import copy
import inspect
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from exarl_lite import references
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.trajectory import Array, Timesteps


class Sampled:
    """A network, or a stand-in for it, whose actions are drawn as by `Policy.act(sample=True)`."""

    def __init__(self, player: Any, network: NumpyNetwork, rng: np.random.Generator) -> None:
        self._player, self._draw, self._rng = player, network.distribution.draw, rng
        self.initial_state = player.initial_state

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        outputs, state = self._player(steps, state)
        return outputs, state

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return self._draw(outputs, action_mask, self._rng)


class Controller:
    """A function of the observation, or a class or object with `act` and perhaps `reset`.

    It may keep a state of its own, so it plays one episode at a time. `setting` names it in errors.
    """

    def __init__(self, reference: Any, setting: str) -> None:
        found = references.load(reference, setting)
        if inspect.isclass(found):
            references.check_call(found, setting)
            found = found()
        self._setting, self._reset = setting, getattr(found, "reset", lambda: None)
        self._act: Callable[[Any, float], Any] = lambda observation, _: found(observation)
        if hasattr(found, "act"):
            references.check_call(found.act, setting, "observation", "reward")
            self._act = found.act
        else:
            references.check_call(found, setting, "observation")

    def on(self, envs: BatchedEnv) -> Controller:
        self._envs = envs
        return self

    def try_on(self, envs: BatchedEnv) -> None:
        """Ask for one action, which is not taken."""
        self._reset()
        self._checked(self._act(copy.deepcopy(envs.observations()[0]), 0.0), envs.actions)

    def initial_state(self, batch: int) -> Array:
        assert batch == 1
        self._reset()
        return np.zeros((1, 0), np.float32)

    def __call__(self, steps: Timesteps, state: Array) -> tuple[Outputs, Array]:
        (observation,) = copy.deepcopy(self._envs.observations())  # which it may keep, or change
        try:
            action = self._act(observation, float(steps.previous_reward[0]))
        except Exception as error:
            error.add_note(f"Raised by the {self._setting}.")
            raise
        self._envs.act_as_given([self._checked(action, self._envs.actions)])
        return {}, state

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        return np.zeros((1, self._envs.actions.dimensions), self._envs.actions.dtype)

    def _checked(self, action: Any, actions: Actions) -> Any:
        """As a member of the action space. A Box's is clipped to its bounds, as a policy's is."""
        spec = actions.spec
        try:
            values = np.asarray(action, np.float64).reshape(actions.dimensions)
        except (TypeError, ValueError):
            values = np.full(actions.dimensions, np.nan)
        if spec.low:
            fits, wanted = np.isfinite(values).all(), f"finite numbers of shape {spec.shape}"
            values = values.clip(*actions.bounds)
        else:
            low, high = np.array(spec.starts), np.add(spec.starts, spec.sizes) - 1
            fits = (values == values.round().clip(low, high)).all()
            wanted = f"whole numbers of shape {spec.shape}, from {low.tolist()} to {high.tolist()}"
        if not fits:
            raise UsageError(
                f"The {self._setting} gave the action {reprlib.repr(action)}, but the env takes "
                f"{wanted}."
            )
        if np.dtype(spec.dtype).kind != "f":
            values = values.round()
        return (
            int(values[0])
            if spec.kind == "discrete"
            else values.astype(spec.dtype).reshape(spec.shape)
        )
