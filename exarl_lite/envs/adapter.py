"""What the adapters of all kinds of env share: calling the env, checking its output, restarts."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exarl_lite import paths
from exarl_lite.config.settings import EnvLayout, Settings
from exarl_lite.envs import interface, spaces
from exarl_lite.envs.actions import Actions, find_mask
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.envs.control.measures import Measures
from exarl_lite.envs.control.spec import control_spec
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.info import DURATION, INITIAL_ACTION
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.names import read_names, with_names_of_logs
from exarl_lite.envs.observations import LARGEST_FLOAT32, Part, read_observation, with_precision_of
from exarl_lite.envs.restarts import Restarts, cause_of
from exarl_lite.errors import EnvOutputError
from exarl_lite.trajectory import Array

if TYPE_CHECKING:
    from exarl_lite.envs.sharing.factory import EnvFactory


class EnvAdapter:
    """Wraps one env object. Its spaces are those of a single copy or agent.

    A step of the adapter is one decision, which is held for `action_repeat` simulator steps.
    Without `restarts`, a failure of the env is raised.
    """

    def __init__(
        self,
        env: Any,
        settings: Settings,
        label: str,
        max_steps: int | None,
        restarts: Restarts | None = None,
    ) -> None:
        self.env, self._label, self._restarts = env, label, restarts
        self.observation_space, self.action_space, self.layout = self._spaces_of(env)
        bins = settings.action_bins if settings.convert_action_type == "Discrete" else None
        self._use_parts(spaces.observation_parts(self.observation_space))
        self.actions = Actions(spaces.action_spec(self.action_space, bins))
        readings = sum(part.size for part in self.parts)
        layers = list(interface.layers(env))
        names, self.notices = read_names(layers, readings, self.actions.dimensions)
        self.names = with_names_of_logs(names, readings, self.actions.dimensions, settings)
        self.control = control_spec(settings, self.parts, self.actions, self.names)
        self._settings = settings
        self.measures: Measures | None = None
        if settings.limits:
            self.measure(scores=False)
        self.repeat, self.max_steps = settings.action_repeat, max_steps or math.inf
        self.crash: str | None = None  # the env's failure, until the next reset
        self.crashed: list[Episode] = []  # see `BatchedEnv.crashed`
        self.meter = Meter()
        self.gave_mask = self._knows_precision = False
        self.before_reset: Callable[[], None] = lambda: None
        self.before_step: Callable[[], None] = lambda: None
        self.draws = False  # each reset draws from `env_ranges`
        self.watcher: EnvFactory | None = None  # set while it looks for shared state
        self._penalty = None if restarts is None else restarts.penalty
        self._mask_method: interface.MaskMethod | None = None
        self._searched_env: Any = None  # the instance that `_mask_method` belongs to

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        raise NotImplementedError

    def _reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def _where(self) -> str:
        raise NotImplementedError

    def _find_mask_method(self) -> interface.MaskMethod | None:
        return interface.mask_method(self.env)

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts

    def measure(self, *, scores: bool = True) -> None:
        """From now on, episodes have the measures that a score reports."""
        given = self._settings, self.parts, self.actions, self.names, self.layout.rows
        self.measures = Measures(*given, scores=scores)

    def _read_initial_action(self, given: Any) -> Array | None:
        try:
            return None if given is None else self.actions.read(given)
        except ValueError as wanted:
            shown = reprlib.repr(given)
            raise self._fault(f"info[{INITIAL_ACTION!r}] is {shown}, and not {wanted}") from None

    def _learn_precision(self, observation: Any) -> None:
        if not self._knows_precision:
            self._use_parts(with_precision_of(observation, self.parts))
            self._knows_precision = True

    def match_model(self, model: EnvDescription) -> None:
        """Use the precision of observations and the scale of actions that a model was built for."""
        self._use_parts(model.own_parts)
        self._knows_precision = True
        if model.actions.as_stated() == self.actions.spec.as_stated():  # else the precision differs
            self.actions.scale_as(model.actions)
        self.control = model.control

    @property
    def max_episode_steps(self) -> int | None:
        own = self._from_spec("max_episode_steps")
        limit = min(math.ceil(own / self.repeat) if own else math.inf, self.max_steps)
        return None if math.isinf(limit) else int(limit)

    def describe(self) -> EnvDescription:
        """Call this after a reset, which shows whether the env masks its actions."""
        threshold = self._from_spec("reward_threshold")
        added = [Control(self.control, self.actions).part] if self.control.is_used else []
        return EnvDescription(
            (*self.parts, *added),
            self.actions.spec,
            spaces.describe(self.observation_space),
            self.gave_mask and not self.actions.continuous,
            None if threshold is None else float(threshold),
            self.repeat,
            self.names,
            self.control,
        )

    def _from_spec(self, name: str) -> Any:
        return getattr(getattr(self.env, "spec", None), name, None)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            try:
                self.env.close()
            finally:
                paths.ensure_current_folder()

    def _reset_with_restarts(self, seed: int | None) -> None:
        """The env is rebuilt first if it has crashed, and again whenever its reset fails."""
        if (restarts := self._restarts) is not None:
            if seed is not None:
                restarts.first_seed = seed
            if self.crash is not None:
                self._rebuild(restarts)
                seed = restarts.new_seed() if seed is None else seed
        while True:
            self.crash, self._seed, watcher = None, seed, self.watcher
            try:
                return watcher.reset(self, self._reset, seed) if watcher else self._reset(seed)
            except (Exception, SystemExit) as error:
                if restarts is None or not restarts.use_one(error):
                    raise
                self._rebuild(restarts)
                seed = restarts.new_seed()

    def _rebuild(self, restarts: Restarts) -> None:
        with contextlib.suppress(Exception, SystemExit):  # a broken env may fail to close
            self.close()
        self.env = None  # so that it does not count as open while the next is built
        self.env = restarts.build()

    def _survives(self, error: BaseException) -> bool:
        """Record that a step has failed, and return whether play can continue on a new env."""
        self.crash = cause_of(error)
        return self._restarts is not None and self._restarts.survives_step(error)

    def _reset_env(self, seed: int | None) -> Any:
        if self._searched_env is not self.env:
            self._searched_env = self.env
            self._mask_method = None if self.actions.continuous else self._find_mask_method()
        self.before_reset()
        arguments = {} if seed is None else {"seed": seed}
        if not self.draws:
            return self._call("reset", **arguments)
        output = self._call("reset", draw=True, **arguments)
        self._mask_method = self._mask_method and self._find_mask_method()  # of the new instance
        return output

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the env's `reset` or `step`, and check how many values it returns."""
        try:
            output = getattr(self.env, method)(*args, **kwargs)
        except Exception as error:
            self._explain(error, method)
            raise
        if method == "step" and not (isinstance(output, (tuple, list)) and len(output) == 5):
            raise interface.old_interface(interface.OLD_STEP)
        if method == "reset" and not (isinstance(output, tuple) and len(output) == 2):
            raise interface.old_interface(interface.OLD_RESET)
        return output

    def _explain(self, error: Exception, method: str) -> None:
        interface.refuse_if_old(error, self.env, method)
        error.add_note(f"Raised by {self._where()}.")

    def _fault(self, problem: str, kind: str = "refused") -> EnvOutputError:
        return EnvOutputError(f"{self._where()}: {problem}.", kind)

    def _read_row(
        self,
        observation: Any,
        info: Any,
        ended: bool,
        mask_method: interface.MaskMethod | None = None,
        whose: str = "",
    ) -> tuple[list[Array], Array]:
        """Return the observation's parts and the action mask of one env, copy or agent."""
        mask = find_mask(info, observation)
        if mask is None and mask_method is not None:
            mask = mask_method()
        self.gave_mask |= mask is not None
        try:
            arrays = read_observation(self.parts, observation)
            return arrays, self.actions.read_mask(mask, must_allow=not ended)
        except EnvOutputError as error:
            raise self._fault(f"{whose}{error}", error.kind) from None

    def _still_legal(self, held: Array, mask: Array) -> Array:
        """`held` has an action for each row, in the env's units."""
        return self.actions.are_legal(self.actions.from_env(held), mask)

    def _reward(self, reward: Any, whose: str = "the") -> float:
        try:
            number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise self._fault(f"{whose} reward should be one number, but is {reward!r}") from None
        if not -LARGEST_FLOAT32 <= number <= LARGEST_FLOAT32:
            raise self._fault(f"{whose} reward is {number}, not a finite float32", "nan")
        return number

    def _duration(self, value: Any, whose: str = "") -> float:
        number = value if type(value) is float else interface.read_number(value)
        if number is None or not 0 <= number <= LARGEST_FLOAT32:
            raise self._fault(
                f"{whose}info[{DURATION!r}] is {reprlib.repr(value)}. It should be "
                "one finite number, 0 or more: the step's length in units of the usual one",
                "nan" if number is not None and math.isnan(number) else "refused",
            )
        return number

    def _flag(self, name: str, value: Any) -> bool:
        flag = bool(value) if type(value) in (bool, np.bool_) else interface.read_flag(value)
        if flag is None:
            raise self._fault(
                f"{name} should be True or False, but is {reprlib.repr(value)}. step returns "
                "(observation, reward, terminated, truncated, info)"
            )
        return flag
