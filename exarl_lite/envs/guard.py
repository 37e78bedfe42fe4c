"""One env, with its answers copied and checked, and every fault traced to an env and a step."""

from __future__ import annotations

import copy
import functools
import math
import random
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from exarl_lite import paths, references
from exarl_lite.config.settings import EnvLayout, EnvSettings
from exarl_lite.envs import info as info_numbers
from exarl_lite.envs import interface, spaces
from exarl_lite.envs.actions import Actions, BadMaskError, find_mask
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.meter import Meter, OutOfSteps
from exarl_lite.envs.observations import (
    BadObservationError,
    Part,
    as_precise_as_given,
    batch_observations,
    is_short_vector,
    read_observation,
)
from exarl_lite.envs.solver.env import Solver
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array, Timesteps

LARGEST_REWARD = float(np.finfo(np.float32).max)
T = TypeVar("T")


class Outcome(NamedTuple):
    """What an env gave for a reset or a step."""

    observation: list[Array]
    action_mask: Array
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    episode_start: bool = False


_new_outcome = functools.partial(tuple.__new__, Outcome)  # which skips a call in Python


def cause_of(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


class Watcher(Protocol):
    """Looks for state that instances share, around their first calls. See `sharing/`."""

    def before(self, guard: Guard, call: str) -> Any: ...

    def after(self, guard: Guard, call: str, before: Any) -> None: ...

    def after_failed_reset(self, guard: Guard, error: BaseException) -> bool: ...

    def must_move(self, guard: Guard) -> bool: ...

    def move(self, guard: Guard) -> None: ...


class Guard:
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

    def serve(self, model: EnvDescription) -> None:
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
        if not -LARGEST_REWARD <= number <= LARGEST_REWARD:
            raise self.fault(f"{whose} reward is {number}, not a finite float32", "nan")
        return number

    def _duration(self, value: Any, whose: str = "") -> float:
        number = value if type(value) is float else interface.read_number(value)
        if number is None or not 0 <= number <= LARGEST_REWARD:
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


class GuardedEnv(Guard):
    def __init__(self, env: Any, settings: EnvSettings, label: str, max_steps: int | None) -> None:
        super().__init__(env, settings, label, max_steps)
        self.episode_steps = 0
        self.episode_return = 0.0
        self.episode_info: info_numbers.Totals = {}
        self.observation: Any = None  # the latest, as the env gave it
        self.info: Any = {}  # of the latest step
        self.duration: float | None = None  # of the latest decision, if the env reported any
        self._episode = 0
        self._looked_at: Any = None
        self._mask_method: Callable[[], Any] | None = None
        self._nests = self.actions.spec.form is not None

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self._short_vector = parts[0].shape if is_short_vector(parts) else None
        self._short_dtype = np.dtype(parts[0].dtype)

    def reset(self, seed: int | None = None) -> Outcome:
        self._episode += 1
        return self._watched_reset(self._reset, seed)

    def _reset(self, seed: int | None) -> Outcome:
        self.episode_steps, self.episode_return = 0, 0.0
        self.episode_info, self.crash = {}, None
        if seed is not None and not references.takes_keyword(self.env.reset, "seed"):
            raise interface.old_interface("reset takes no seed")
        if self._looked_at is not self.env:
            self._looked_at = self.env
            self._mask_method = None if self.actions.continuous else interface.mask_method(self.env)
        self.before_reset()
        try:
            answer = self.env.reset() if seed is None else self.env.reset(seed=seed)
        except Exception as error:
            self._explain(error, "reset")
            raise
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            raise interface.old_interface("reset returns no (observation, info) pair")
        self.observation = answer[0]
        self._learn_precision(self.observation)
        return Outcome(*self._read(*answer, False, False), episode_start=True)

    def step(self, action: Any) -> Outcome:
        """An env that has had to move to another process gives a new episode's first outcome."""
        decisions = self.episode_steps
        if (watcher := self.watcher) is not None:
            if watcher.must_move(self):
                return self.reset(self._seed)
            before = watcher.before(self, "step")
        try:
            outcome = self._step(action, self.max_steps) if self.repeat == 1 else self._hold(action)
        except (Exception, SystemExit) as error:
            if self.episode_steps > decisions:  # or else the env was never called
                so_far = self.episode_return, decisions
                self.crashed.append(Episode(*so_far, False, cause_of(error), self.episode_info))
            raise
        if watcher is not None:
            watcher.after(self, "step", before)
        return outcome

    def _hold(self, action: Any) -> Outcome:
        decisions, total = self.episode_steps, 0.0
        durations: list[float | None] = []
        for left in reversed(range(self.repeat)):
            self.episode_steps = decisions
            outcome = self._step(copy.copy(action), math.inf if left else self.max_steps)
            total, mask = total + outcome.reward, outcome.action_mask
            durations.append(self.duration)
            if outcome.terminated or outcome.truncated:
                break
            if self.gave_mask and not self.still_legal(np.array([action]), mask[None])[0]:
                outcome = outcome._replace(truncated=self.episode_steps >= self.max_steps)
                break
        if any(x is not None for x in durations):
            self.duration = sum(1.0 if x is None else x for x in durations) / self.repeat
        return outcome._replace(reward=self._reward(total))

    def _step(self, action: Any, max_steps: float) -> Outcome:
        self.before_step()
        meter = self.meter
        if meter.steps >= meter.limit:
            raise OutOfSteps
        meter.steps += 1
        self.episode_steps += 1
        try:
            answer = self.env.step(self.actions.nested(action) if self._nests else action)
        except Exception as error:
            self._explain(error, "step")
            raise
        if not isinstance(answer, (tuple, list)) or len(answer) != 5:
            raise interface.old_interface("step does not return five values")
        observation, reward, terminated, truncated, info = answer
        if type(reward) is not float or not -LARGEST_REWARD <= reward <= LARGEST_REWARD:
            reward = self._reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = (
                self._flag("terminated", terminated),
                self._flag("truncated", truncated),
            )
        truncated = not terminated and (truncated or self.episode_steps >= max_steps)
        if (  # the commonest case, in which a fast env costs less than reading it the long way
            type(observation) is np.ndarray
            and observation.shape == self._short_vector
            and observation.dtype is self._short_dtype
            and type(info) is dict
            and "action_mask" not in info
            and self._mask_method is None
            and math.hypot(*observation.tolist()) <= LARGEST_REWARD
        ):
            arrays, mask = [observation.copy()], self.actions.all_legal
        else:
            arrays, mask = self._read(observation, info, terminated, truncated)
        self.duration = None
        if type(info) is not dict or info:
            if isinstance(info, (dict, Mapping)) and info_numbers.DURATION in info:
                self.duration = self._duration(info[info_numbers.DURATION])
            for key, value in info_numbers.numbers_in(info):
                info_numbers.add(self.episode_info, key, value, 1, value)
                info_numbers.add(meter.info, key, value, 1, value)
        self.episode_return += reward
        self.observation, self.info = observation, info
        return _new_outcome((arrays, mask, reward, terminated, truncated, False))

    def _where(self) -> str:
        return f"{self._label}, step {self.episode_steps} of episode {self._episode}"

    def _read(
        self, observation: Any, info: Any, terminated: bool, truncated: bool
    ) -> tuple[list[Array], Array]:
        mask, ended = find_mask(info, observation), terminated or truncated
        if mask is None and self._mask_method is not None and not terminated:
            mask = self._mask_method()
        self.gave_mask |= mask is not None
        try:
            arrays = read_observation(self.parts, observation)
            return arrays, self.actions.read_mask(mask, must_allow=not ended)
        except (BadObservationError, BadMaskError) as error:
            raise self.fault(str(error), error.kind) from None


def as_timesteps(outcomes: Sequence[Outcome], previous_action: Array) -> Timesteps:
    """The outcomes of several envs as one batch, (envs, ...)."""
    observations, masks, rewards, _, _, starts = zip(*outcomes, strict=True)
    return Timesteps(
        batch_observations(observations),
        previous_action,
        np.array(rewards, np.float32),
        np.array(starts),
        np.array(masks),
    )
