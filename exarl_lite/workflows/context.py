"""What every part of a run may need of the rank on which it runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from exarl_lite.envs.meter import Meter
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.mpi.channel import Channel
from exarl_lite.workflows.mpi.world import World
from exarl_lite.workflows.watchdog import Watchdog

Monitor = Watchdog | Channel  # notices a stuck rank, in a lone process or under MPI


@dataclass(frozen=True)
class Context:
    """The defaults are those of a lone process that nothing watches."""

    world: World = field(default_factory=lambda: World(0, 1, 1))
    interrupted: Callable[[], bool] = lambda: False  # whether a signal has asked the run to stop
    monitor: Monitor = field(default_factory=Watchdog)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    meter: Meter = field(default_factory=Meter)  # counts this rank's simulator steps
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the run has ended
