"""One env, with its answers copied and checked, and every fault traced to an env and a step."""

from __future__ import annotations

import math
import random
import reprlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from exarl_lite import paths
from exarl_lite.config.settings import EnvLayout, EnvSettings
from exarl_lite.envs import info as info_numbers
from exarl_lite.envs import interface, spaces
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.observations import (
    LARGEST_FLOAT32,
    Part,
    as_precise_as_given,
)
from exarl_lite.envs.solver.env import Solver
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array

T = TypeVar("T")


def cause_of(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Watcher(Protocol):
    """Looks for state that instances share, around their first calls. See `sharing/`."""

    def before(self, guard: EnvAdapter, call: str) -> Any: ...

    def after(self, guard: EnvAdapter, call: str, before: Any) -> None: ...

    def after_failed_reset(self, guard: EnvAdapter, error: BaseException) -> bool: ...

    def must_move(self, guard: EnvAdapter) -> bool: ...

    def move(self, guard: EnvAdapter) -> None: ...


class EnvAdapter:
    """What is known of an env object of any kind. Its spaces are those of one copy or agent.

    Its steps are decisions, each of which is held for `action_repeat` of the simulator's.
    """

    def __init__(self, env: Any, settings: EnvSettings, label: str, max_steps: int | None) -> None:
        self.env, self._label = env, label
        self.observation_space, self.action_space, self.layout = self._spaces_of(env)
        bins = settings.action_bins if settings.convert_action_type == "Discrete" else None
        self._use_parts(spaces.observation_parts(self.observation_space))
        self._knows_precision = False
        self.actions = Actions(spaces.action_spec(self.action_space, bins))
        self.repeat, self.max_steps = settings.action_repeat, max_steps or math.inf
        self.crash: str | None = None  # what ended the episode, if the env failed
        self.crashed: list[Episode] = []  # cut off by such a failure, until the batch takes them
        self.meter = Meter()
        self.gave_mask = False
        self.before_reset: Callable[[], None] = lambda: None
        self.before_step: Callable[[], None] = lambda: None
        self.watcher: Watcher | None = None
        self._seed: int | None = None  # of the latest reset

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        is_solver = any(isinstance(layer, Solver) for layer in interface.layers(env))
        layout = EnvLayout(one_per_actor=is_solver, is_solver=is_solver)
        return env.observation_space, env.action_space, layout

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts

    def _learn_precision(self, observation: Any) -> None:
        """From the env's first observation, unless a model has decided it."""
        if not self._knows_precision:
            self._use_parts(as_precise_as_given(self.parts, observation))
            self._knows_precision = True

    def match_model(self, model: EnvDescription) -> None:
        """Take the precision and the scale of actions of a model that has the same spaces.

        So they are alike in all envs of a run, and stay as a stored policy was trained.
        """
        self._use_parts(model.parts)
        self._knows_precision = True
        self.actions.scale_as(model.actions)

    @property
    def max_episode_steps(self) -> int | None:
        """The most steps of an episode, if the env or `n_steps` says."""
        own = getattr(getattr(self.env, "spec", None), "max_episode_steps", None)
        limit = min(math.ceil(own / self.repeat) if own else math.inf, self.max_steps)
        return None if math.isinf(limit) else int(limit)

    def describe(self) -> EnvDescription:
        """Call after a reset, which shows whether the env masks its actions."""
        threshold = getattr(getattr(self.env, "spec", None), "reward_threshold", None)
        return EnvDescription(
            self.parts,
            self.actions.spec,
            spaces.describe(self.observation_space),
            self.gave_mask and not self.actions.continuous,
            None if threshold is None else float(threshold),
            self.repeat,
        )

    def still_legal(self, held: Array, mask: Array) -> Array:
        """Of actions in the env's units, a row each. A hold ends when its action is not."""
        return self.actions.are_legal(self.actions.from_env(held), mask)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            try:
                self.env.close()
            finally:
                paths.ensure_current_folder()

    def fault(self, problem: str, kind: str = "refused") -> EnvOutputError:
        return EnvOutputError(f"{self._where()}: {problem}.", kind)

    def _where(self) -> str:
        raise NotImplementedError

    def _watched_reset(self, reset: Callable[[int | None], T], seed: int | None) -> T:
        self._seed = seed
        if (watcher := self.watcher) is None:
            return reset(seed)
        if watcher.must_move(self):
            watcher.move(self)
            return reset(random.getrandbits(31) if seed is None else seed)
        before = watcher.before(self, "reset")
        try:
            result = reset(seed)
        except (Exception, SystemExit) as error:
            if not watcher.after_failed_reset(self, error):
                raise
            return reset(seed)
        watcher.after(self, "reset", before)
        return result

    def _explain(self, error: Exception, method: str) -> None:
        """For an error from the env's own `method`, which the caller then raises again."""
        interface.refuse_if_old(error, self.env, method)
        error.add_note(f"Raised by {self._where()}.")

    def _reward(self, reward: Any, whose: str = "the") -> float:
        try:
            number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise self.fault(f"{whose} reward should be one number, but is {reward!r}") from None
        if not -LARGEST_FLOAT32 <= number <= LARGEST_FLOAT32:
            raise self.fault(f"{whose} reward is {number}, not a finite float32", "nan")
        return number

    def _duration(self, value: Any, whose: str = "") -> float:
        number = value if type(value) is float else interface.read_number(value)
        if number is None or not 0 <= number <= LARGEST_FLOAT32:
            raise self.fault(
                f"{whose}info[{info_numbers.DURATION!r}] is {reprlib.repr(value)}. It should be "
                "one finite number, 0 or more: the step's length in units of the usual one",
                "nan" if number is not None and math.isnan(number) else "refused",
            )
        return number

    def _flag(self, name: str, value: Any) -> bool:
        flag = bool(value) if type(value) in (bool, np.bool_) else interface.read_flag(value)
        if flag is None:
            raise self.fault(
                f"{name} should be True or False, but is {reprlib.repr(value)}. step returns "
                "(observation, reward, terminated, truncated, info)"
            )
        return flag
