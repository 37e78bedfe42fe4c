"""What the stepping loop needs of any kind of simulator: copies that step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.info import Totals
from exarl_lite.envs.meter import Meter
from exarl_lite.trajectory import Array, Timesteps

# An env was rebuilt in place of taking a step: its rows and their first steps -> their actions.
StartOver = Callable[[slice, Timesteps], Array]


class Episode(NamedTuple):
    episode_return: float
    length: int
    terminated: bool = True
    crash: str | None = None  # the env's failure, if that is what ended it
    info: Totals = {}  # noqa: RUF012


class Ending(NamedTuple):
    """Of one row. Where agents share an episode, only the last to end has that."""

    row: int  # of the actions that ended it
    final_step: Timesteps  # (1, ...)
    terminated: bool
    episode: Episode | None
    position: int  # of the episode's seed, among those of the reset


class UnfinishedStep(NamedTuple):
    """What a call of `step` has done so far, while it is under way or after it has raised.

    A row whose episode ended, and whose next one has not begun, is marked as an episode's start.
    """

    stepped: Array  # (rows,): true where the row's step was completed
    steps: Timesteps  # (rows, ...) after it. A row that did not step is as it was
    endings: list[Ending]


class BatchedEnv(Protocol):
    size: int  # the episodes that it plays at once
    copies: int  # of those, how many are in one env object, and so cannot be played apart
    actions: Actions
    meter: Meter
    current: Timesteps  # (rows, ...), a row for each copy or agent
    playing: Array | None  # the rows of `current` that await an action. None: all, always
    duration: Array | None  # (rows,) of the latest step, in usual steps. None: no env reported one
    crashed: list[Episode]  # that a crash cut off with no `Ending`. The caller empties it

    @property
    def step_cost(self) -> int:
        """The most simulator steps that the next step takes, unless it fails."""

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        """Start an episode per seed. At its end another starts or, with `once`, none does."""

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        """Move `current` on by one step. Returns the rows that this ended, in their order."""

    def unfinished_step(self) -> UnfinishedStep | None:
        """None if the latest `step` has returned, or no row has stepped in it. `duration` fits."""

    def driven_rows(self) -> Sequence[int]:
        """Those whose action the env will take: the rows that play, and any that it steps along."""

    def observations(self) -> list[Any]:
        """Those of `current`, as the env gave them."""

    def act_as_given(self, actions: list[Any]) -> None:
        """The next step takes these, which are in the env's own units, in place of its own."""

    def episode_steps(self) -> list[int]:
        """How many steps each row's episode has taken."""

    def info_of(self, row: int) -> dict[str, float]:
        """The numbers of the latest step. Rows count as they did at the reset."""
