"""What every part of a run may need of the rank on which it runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from exarl_lite.envs.meter import Meter
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.messages import Incident, Progress
from exarl_lite.workflows.mpi.world import World
from exarl_lite.workflows.watchdog import Watchdog


class Monitor(Protocol):
    """Notices a stuck rank. It is the `Watchdog` in a lone process, and the `Channel` under MPI."""

    incidents: list[Incident]  # on the leader: incidents that are not yet logged
    on_progress: Callable[[Progress], None]  # the leader sets it
    halted: bool  # on an actor: whether its learner has said `Halt`

    def poll(self) -> None:
        """Send a heartbeat if one is due, and check for failures. Cheap enough for every step."""

    def heartbeat(self, grace: float = 0.0) -> None:
        """Say that this rank is alive, and may now be silent for `grace` seconds more."""

    def report(self, message: Incident | Progress) -> None:
        """Tell the leader."""


@dataclass(frozen=True)
class Context:
    """The defaults are those of a lone process that nothing watches."""

    world: World = field(default_factory=lambda: World(0, 1, 1))
    interrupted: Callable[[], bool] = lambda: False  # whether a signal has asked the run to stop
    monitor: Monitor = field(default_factory=Watchdog)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    meter: Meter = field(default_factory=Meter)  # counts this rank's simulator steps
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the run has ended
