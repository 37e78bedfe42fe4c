"""`FMU`: an exported model as a Gymnasium env."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from exarl_lite import paths, references
from exarl_lite.envs import interface
from exarl_lite.envs.fmu.archive import Model, read_model
from exarl_lite.envs.fmu.messages import Experiment
from exarl_lite.envs.fmu.parameters import Parameters
from exarl_lite.envs.fmu.process import FMUProcess, spare_process
from exarl_lite.envs.fmu.signals import REWARD, Inputs, Readings
from exarl_lite.envs.fmu.variables import is_number
from exarl_lite.envs.observations import LARGEST_FLOAT32
from exarl_lite.errors import UsageError
from exarl_lite.trajectory import Array

_SHARE_OF_ACTOR_TIMEOUT = 0.8  # so that the FMU is found stuck before its actor is


class RunDefaults(NamedTuple):
    logs: str = "solvers"
    actor_timeout: float | None = None
    home: str | None = None  # searched for files, before the folder where the command began
    reward_function: references.Reference | None = None


_defaults: ContextVar[RunDefaults | None] = ContextVar("fmus", default=None)


@contextlib.contextmanager
def fmu_defaults(defaults: RunDefaults) -> Iterator[None]:
    """Set the defaults of every `FMU` that is built inside `with`, even by the user's code."""
    token = _defaults.set(defaults)
    try:
        yield
    finally:
        _defaults.reset(token)


class FMU(gymnasium.Env[Any, Any]):
    """A Gymnasium env that runs the FMU in the file `path`, in a process of its own.

    The action sets the `inputs`, which are given as `{name: [low, high]}`, and holds them for one
    `step` of the model's time. The observation is the variables named in `outputs`, and `info`
    names more variables to log or limit. An episode is truncated after `duration`.
    `parameters` gives start values by name. For a `[low, high]`, each episode draws one from its
    seed.
    The reward is `reward_function(observation, action, next_observation)`. Without that function
    it is the model's variable `reward`, or else 0.
    The model's output goes to a file in the folder `logs`. A model that does not answer within
    `timeout` seconds counts as hung.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        step: float,
        duration: float,
        *,
        parameters: Mapping[str, Any] | None = None,
        info: Sequence[str] | None = None,
        reward_function: str | Callable[..., Any] | None = None,
        logs: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        usual = _defaults.get() or RunDefaults()
        folders = list(dict.fromkeys([paths.absolute(usual.home or ""), paths.start_folder()]))
        self.path, self._logs = _find(path, folders), paths.absolute(logs or usual.logs)
        self._timeout = usual.actor_timeout and _SHARE_OF_ACTOR_TIMEOUT * usual.actor_timeout
        if timeout is not None:
            self._timeout = _positive("timeout", timeout)
        self._reward_function = _load(reward_function or usual.reward_function, folders)
        self._process = spare_process(self.path, self._logs, self._timeout)
        self._observation: Array | None = None  # None between episodes
        try:
            model = self._model = self._process.model if self._process else read_model(self.path)
            self._parameters = Parameters(model, parameters or {}, folders)
            self._inputs = Inputs(inputs, self._parameters)
            own_reward = self._reward_function is None and _has_reward(model)
            self._readings = Readings(outputs, info or (), self._parameters, reward=own_reward)
            self._experiment = _experiment(model, step, duration, self._readings)
            self._running_process()
        except BaseException:
            self.close()
            raise
        self.has_reward = own_reward or self._reward_function is not None
        names = self._readings.names
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(names),), np.float64)
        low, high = self._inputs.low, self._inputs.high
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        self.metadata = {
            "render_modes": [],
            "observation_names": names,
            "action_names": self._inputs.names,
            "own_process": False,  # the model has one already
        }

    def _running_process(self) -> FMUProcess:
        if self._process is None or not self._process.is_ready:
            self.close()
            self._process = FMUProcess(self._model, self._logs, self._timeout)
        return self._process

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._observation, self._steps = None, 0
        self._start, drawn = self._parameters.draw(self.np_random)
        experiment = self._parameters.applied_to(self._experiment, self._start)
        process = self._running_process()
        observation, info = self._read(process, process.begin(experiment))
        self._observation = observation.copy()
        return observation, drawn | info

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        before, process = self._observation, self._process
        if before is None or process is None:
            raise gymnasium.error.ResetNeeded("The FMU's episode is over. Call reset.")
        given = np.asarray(action, np.float64).ravel()
        if given.shape != self.action_space.shape or np.isnan(given).any():
            raise UsageError(f"The FMU takes actions of {self.action_space}, not {action!r}.")
        inputs, applied = self._inputs.values(given, self._start)
        self._observation, self._steps = None, self._steps + 1
        values, terminated = process.step(inputs)
        observation, info = self._read(process, values)
        truncated = not terminated and self._steps == self._experiment.steps
        if not (terminated or truncated):
            self._observation = observation.copy()
        if self._readings.reward is not None:
            reward = float(values[self._readings.reward])
            self._check(process, REWARD, reward)
        else:
            reward = self._computed_reward(before, applied, observation.copy())
        return observation, reward, terminated, truncated, info

    def _read(self, process: FMUProcess, values: Array) -> tuple[Array, dict[str, Any]]:
        observation = values[self._readings.observation]
        if not np.abs(observation).max() <= LARGEST_FLOAT32:
            for name, value in zip(self._readings.names, observation, strict=True):
                self._check(process, name, value)
        return observation, {name: float(values[i]) for name, i in self._readings.info.items()}

    def _check(self, process: FMUProcess, name: str, value: float) -> None:
        if not abs(value) <= LARGEST_FLOAT32:
            self._observation, time = None, self._experiment.time_after(self._steps)
            raise process.fault(f"gave {value:g} as {name} at time {time:g}", "nan")

    def _computed_reward(self, *step: Array) -> float:
        if self._reward_function is None:
            return 0.0
        if (reward := interface.read_number(given := self._reward_function(*step))) is None:
            raise UsageError(f"reward_function must return one number, not {reprlib.repr(given)}.")
        return reward

    def close(self) -> None:
        process, self._process, self._observation = self._process, None, None
        if process is not None:
            process.release()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # it may be half built, or Python may be ending
            if self._process is not None and self._process.owner == os.getpid():
                self._process.end()


def files_of(layers: Iterable[object]) -> Iterator[Path]:
    """Yield the files of the FMUs among an env's layers."""
    return (layer.path for layer in layers if isinstance(layer, FMU))


def refuse_without_reward(env: Any) -> None:
    """A wrapper may give the reward, unless it is one of Gymnasium's that leave it alone."""
    *wrappers, model = interface.layers(env)
    if not isinstance(model, FMU) or model.has_reward:
        return
    if not any(
        isinstance(x, gymnasium.RewardWrapper) or not type(x).__module__.startswith("gymnasium.")
        for x in wrappers
    ):
        env.close()
        raise UsageError(
            f"The FMU {model.path.name} has no reward, so no policy is better than another. Set "
            "reward_function to file.py:name, a function of (observation, action, "
            f"next_observation) that returns minus a step's cost. Or give the model an output "
            f"named {REWARD}."
        )


def _find(path: Any, folders: Sequence[Path]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"The FMU's path must be that of a file, not {reprlib.repr(path)}.")
    found = paths.absolute(paths.resolve_path(os.fspath(path), *folders))
    if found.is_dir():
        raise UsageError(f"The FMU's path, {found}, is a folder. Name the .fmu file.")
    if not found.is_file():
        where = "" if Path(path).is_absolute() else f" in {' or '.join(map(str, folders))}"
        raise UsageError(f"The FMU {os.fspath(path)} does not exist{where}. Is it built?")
    return found


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and 0 < float(value) < math.inf
    ):
        raise UsageError(f"The FMU's {name} must be a number above 0, not {reprlib.repr(value)}.")
    return float(value)


def _load(reference: Any, folders: Sequence[Path]) -> Callable[..., Any] | None:
    if reference is None:
        return None
    function = references.load(paths.resolve_reference(reference, *folders), "reward_function")
    references.check_call(function, "reward_function", "observation", "action", "next_observation")
    return function


def _has_reward(model: Model) -> bool:
    declared = model.variables.get(REWARD)
    is_computed = declared is not None and declared.causality in ("output", "local")
    return is_computed and is_number(declared) and not model.variables[REWARD].dimensions


def _experiment(model: Model, step: Any, duration: Any, readings: Readings) -> Experiment:
    step, duration = _positive("step", step), _positive("duration", duration)
    if not 1 - 1e-9 <= duration / step < 2**53:
        raise UsageError(f"The FMU's duration, {duration:g}, must be some steps of {step:g}.")
    steps = math.ceil(round(duration / step, 6))  # in floats, 2.1 / 0.3 is a little over 7
    return Experiment(model.binary, model.start, step, steps, model.tolerance, readings.variables)
