"""`exarl_lite:Surrogate`: a run's learned model, as a Gymnasium env."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from exarl_lite import paths
from exarl_lite.envs import info
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.spaces import rebuild
from exarl_lite.errors import UsageError
from exarl_lite.run.output.folder import find_run
from exarl_lite.tools.surrogate.learned_model import LearnedModel
from exarl_lite.trajectory import Array


class Surrogate(gymnasium.Env[Any, Any]):
    """The model that the run in the folder `run` has learned of its env, in that env's units.

    An episode begins where one of the real episodes began, and follows one member of the ensemble,
    with noise. It ends where the model predicts an end, or after as many steps as the real ones.
    """

    def __init__(self, run: str | os.PathLike[str]) -> None:
        self._model = model = LearnedModel(find_run(paths.absolute(Path(run))))
        self._first_steps, self._actions = model.first_steps(), Actions(model.env.actions)
        self.observation_space = rebuild(model.env.observation_space)
        self.action_space = _box_of(self._actions, model.env.actions.form, ())
        named = {f"{x}_names": list(y) for x, y in model.env.names._asdict().items() if y}
        self.metadata = {**self.metadata, **named}
        self._count: int | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = self._first_steps[self.np_random.integers(len(self._first_steps))]
        self._member = self.np_random.integers(self._model.members, size=1)
        self._state, self._count = self._model.initial_state(1), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._count is None:
            raise UsageError("Call the Surrogate's reset before its first step.")
        scaled = self._actions.from_env(np.array([self._actions.flat(action)])).clip(-1, 1)
        if (control := self._model.known.control).spec.moves_actions:
            scaled = control.own(scaled, control.split(self._steps.observation[-1])).clip(-1, 1)
        self._steps, self._state, terminated, duration = self._model.step(
            self._steps, self._state, scaled, self._member, self.np_random
        )
        self._count += 1
        ends, reward = bool(terminated[0]), float(self._steps.previous_reward[0])
        is_over = not ends and self._count >= (self._model.episode_steps or np.inf)
        details = {info.DURATION: float(duration[0])} if self._model.scales.duration_spread else {}
        return self._observation(), reward, ends, is_over, details

    def _observation(self) -> Any:
        pairs = zip(self._model.env.parts, self._steps.observation, strict=True)
        return _member_of(self.observation_space, {part.path: x[0] for part, x in pairs}, ())


def _member_of(space: Any, parts: Mapping[tuple[Any, ...], Array], path: tuple[Any, ...]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _member_of(item, parts, (*path, key)) for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_member_of(item, parts, (*path, i)) for i, item in enumerate(space))
    value = parts.get(path, np.zeros(space.shape))  # an empty Box is not among the parts
    if isinstance(space, spaces.Box):
        return np.asarray(value.clip(space.low, space.high), space.dtype)
    return value.astype(space.dtype)[()]


def _box_of(actions: Actions, form: Any, path: tuple[Any, ...]) -> spaces.Space[Any]:
    """The action space, from `ActionSpec.form`. Every leaf of it is a Box."""
    if form is not None and form["type"] == "Dict":
        return spaces.Dict([(key, _box_of(actions, x, (*path, key))) for key, x in form["items"]])
    if form is not None and form["type"] == "Tuple":
        return spaces.Tuple([_box_of(actions, x, (*path, i)) for i, x in enumerate(form["items"])])
    (leaf,) = (x for x in actions.leaves if x.path == path)
    low, high = map(leaf.taken_from, actions.bounds)
    return spaces.Box(low, high, leaf.shape, np.dtype(leaf.dtype).type)
