"""One episode of an FMU, through FMPy. Only the worker process imports this.

The calls and their order are those of `fmpy.simulate_fmu`, which cannot be used itself because it
needs all the inputs beforehand.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fmpy import fmi2, fmi3
from fmpy.fmi1 import FMICallException
from fmpy.simulation import Input

from exarl_lite.envs.fmu.messages import Experiment, Values

# The first two are as in `fmpy.simulate_fmu`.
_USUAL_TOLERANCE, _FEWEST_SOLVER_STEPS = 1e-5, 50
_MOST_SOLVER_STEPS = 100_000  # in one step of the env
_STATUSES = dict(enumerate(("OK", "WARNING", "DISCARD", "ERROR", "FATAL")))
_CLASSES = {
    (2, True): fmi2.FMU2Slave,
    (2, False): fmi2.FMU2Model,
    (3, True): fmi3.FMU3Slave,
    (3, False): fmi3.FMU3Model,
}


def _log(*arguments: Any) -> None:
    """FMPy's own logger loses a message that is not UTF-8, as many from older tools are not."""
    status, _, message = arguments[-3:]
    print(f"[{_STATUSES.get(status, status)}] {(message or b'').decode(errors='replace')}")


def _callbacks() -> Any:
    usual, logger = fmi2.defaultCallbacks, fmi2.fmi2CallbackLoggerTYPE(_log)
    callbacks = fmi2.fmi2CallbackFunctions(logger, usual.allocateMemory, usual.freeMemory)
    with contextlib.suppress(OSError):  # FMPy has no build of it for some platforms
        from fmpy.logging import addLoggerProxy

        addLoggerProxy(ctypes.byref(callbacks))  # it fills in the message's printf arguments
    return callbacks


class Simulation:
    """`folder` holds the unpacked FMU."""

    def __init__(self, folder: Path, experiment: Experiment) -> None:
        self._experiment, self._steps, self.time = experiment, 0, experiment.start
        binary = self._binary = experiment.binary
        self._fmu = _CLASSES[binary.version, binary.is_cosimulation](
            guid=binary.guid,
            modelIdentifier=binary.identifier,
            unzipDirectory=str(folder),
            libraryPath=str(folder / binary.file),
        )
        log = {"callbacks": _callbacks()} if binary.version == 2 else {"logMessage": _log}
        self._fmu.instantiate(**log)

    def initialize(self) -> None:
        fmu, experiment = self._fmu, self._experiment
        if experiment.structural_parameters:
            fmu.enterConfigurationMode()
            self._set(experiment.structural_parameters)
            fmu.exitConfigurationMode()
        times = {
            "tolerance": experiment.tolerance if self._binary.is_cosimulation else None,
            "startTime": experiment.start,
            "stopTime": experiment.time_after(experiment.steps),
        }
        if self._binary.version == 2:
            fmu.setupExperiment(**times)
        self._set(experiment.start_values)
        fmu.enterInitializationMode(**times if self._binary.version == 3 else {})
        self._set(experiment.first_inputs)
        fmu.exitInitializationMode()

    def step(self, inputs: Values) -> bool:
        """Returns whether the model has asked to terminate."""
        self._steps += 1
        return self._advance(inputs, self._experiment.time_after(self._steps))

    def _advance(self, inputs: Values, end: float) -> bool:
        raise NotImplementedError

    def _set(self, values: Values) -> None:
        for variable, entries in values:
            getattr(self._fmu, f"set{variable.type}")([variable.reference], entries)

    def read(self) -> list[float]:
        values: list[float] = []
        for variable in self._experiment.read:
            size = [variable.size] * (self._binary.version == 3)
            read = getattr(self._fmu, f"get{variable.type}")([variable.reference], *size)
            values += map(bool, read) if variable.type == "Boolean" else read
        return values

    def end(self) -> None:
        self._fmu.terminate()
        self._fmu.freeInstance()


class CoSimulation(Simulation):
    def _advance(self, inputs: Values, end: float) -> bool:
        self._set(inputs)
        try:
            flags = self._fmu.doStep(self.time, end - self.time)
        except FMICallException as error:
            is_discarded = self._binary.version == 2 and error.status == fmi2.fmi2Discard
            if is_discarded and self._has_terminated():
                return True
            raise
        self.time = end
        return self._binary.version == 3 and flags[1]

    def _has_terminated(self) -> bool:
        try:
            return self._fmu.getBooleanStatus(fmi2.fmi2Terminated)
        except FMICallException:  # the discarded step is the failure to report
            return False


class ModelExchange(Simulation):
    """CVode integrates the model. A change of the inputs is an event."""

    def initialize(self) -> None:
        fmu, binary, experiment = self._fmu, self._binary, self._experiment
        super().initialize()
        states, indicators = binary.states, binary.event_indicators
        if experiment.structural_parameters:
            states, indicators = fmu.getNumberOfContinuousStates(), fmu.getNumberOfEventIndicators()
        if self._settle():
            raise RuntimeError("It asked to terminate before its first step")
        self._inputs: Values = ()
        self._solver = _cvode()(
            nx=states,
            nz=indicators,
            get_x=fmu.getContinuousStates,
            set_x=fmu.setContinuousStates,
            get_dx=fmu.getDerivatives if binary.version == 2 else fmu.getContinuousStateDerivatives,
            get_z=fmu.getEventIndicators,
            get_nominals=fmu.getNominalsOfContinuousStates,
            set_time=fmu.setTime,
            input=Input(fmu, None, None),
            startTime=self.time,
            maxStep=experiment.steps * experiment.step / _FEWEST_SOLVER_STEPS,
            relativeTolerance=experiment.tolerance or _USUAL_TOLERANCE,
            maxNumSteps=_MOST_SOLVER_STEPS,
        )

    def _advance(self, inputs: Values, end: float) -> bool:
        has_changed, self._inputs = inputs != self._inputs, inputs
        if has_changed and self._event(inputs):
            return True
        while not self._is_at(end, self.time):
            until = end if self._is_at(end, self._next_event) else min(end, self._next_event)
            is_event, _, self.time = self._solver.step(self.time, until)
            self._fmu.setTime(self.time)
            if self._binary.reports_steps:
                wants_event, terminates = self._fmu.completedIntegratorStep()
                if terminates:
                    return True
                is_event |= wants_event
            if (is_event or self._is_at(self._next_event, self.time)) and self._event(()):
                return True
        return False

    def _is_at(self, time: float, other: float) -> bool:
        """CVode refuses to integrate over a rounding error."""
        return math.isclose(time, other, rel_tol=1e-14, abs_tol=1e-9 * self._experiment.step)

    def _event(self, inputs: Values) -> bool:
        self._fmu.enterEventMode()
        self._set(inputs)
        if self._settle():
            return True
        self._solver.reset(self.time)
        return False

    def _settle(self) -> bool:
        """Update the discrete states until they stay. Returns whether the model terminates."""
        fmu, goes_on = self._fmu, True
        update = fmu.newDiscreteStates if self._binary.version == 2 else fmu.updateDiscreteStates
        while goes_on:
            goes_on, terminates, _, _, has_next, next_time = update()
            if terminates:
                return True
        is_ahead = has_next and next_time > self.time and not self._is_at(next_time, self.time)
        self._next_event = next_time if is_ahead else math.inf
        fmu.enterContinuousTimeMode()
        return False


def _cvode() -> Any:
    """SUNDIALS is imported late, because FMPy has no build of it for some platforms."""
    from fmpy.sundials import CVodeSolver

    class CVode(CVodeSolver):
        """An exception cannot pass through CVode, so FMPy's own class ignores the FMU's errors."""

        failure: FMICallException | None = None

        def f(self, *arguments: Any) -> int:
            return self._status(super().f, arguments)

        def g(self, *arguments: Any) -> int:
            return self._status(super().g, arguments)

        def _status(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
            try:
                return function(*arguments)
            except FMICallException as error:
                self.failure = error
                return 1 if error.status == fmi2.fmi2Discard else -1  # 1 asks for a shorter step

        def step(self, start: float, end: float) -> Any:
            self.failure = None
            try:
                return super().step(start, end)
            except RuntimeError as error:
                raise self.failure or error from None

    return CVode


def simulation_of(folder: Path, experiment: Experiment) -> Simulation:
    kind = CoSimulation if experiment.binary.is_cosimulation else ModelExchange
    simulation = kind(folder, experiment)
    simulation.initialize()
    return simulation
