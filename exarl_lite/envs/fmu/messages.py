"""What an `FMU` and its worker process send to each other.

A request is a pickle: an `Experiment` to begin an episode, the values of its inputs to take a step,
or None to end it. A reply is a status with doubles or a text. It is no pickle, because it comes
from a process whose memory the FMU may have overwritten.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

REQUEST = struct.Struct("=I")  # the bytes that follow
REPLY = struct.Struct("=II")  # the status, and the bytes that follow
STARTING, RUNNING, TERMINATED, FAILED = range(4)


class Variable(NamedTuple):
    reference: int
    type: str  # as in the names of FMI's functions, such as Real or Int64
    size: int


Values = Sequence[tuple[Variable, Sequence[Any]]]


class Binary(NamedTuple):
    """What FMPy needs to load a model."""

    version: int
    is_cosimulation: bool
    identifier: str
    guid: str
    file: str  # inside the FMU
    states: int
    event_indicators: int
    reports_steps: bool  # model exchange: it wants to be told of each completed step


class Experiment(NamedTuple):
    """One episode."""

    binary: Binary
    start: float
    step: float
    steps: int
    tolerance: float | None
    read: Sequence[Variable]
    structural_parameters: Values = ()
    start_values: Values = ()
    first_inputs: Values = ()

    def time_after(self, steps: int) -> float:
        return self.start + steps * self.step
