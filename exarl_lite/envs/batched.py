"""What the stepping loop needs of any kind of simulator: copies that step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.info import Totals
from exarl_lite.envs.meter import Meter
from exarl_lite.trajectory import Array, Timesteps

# A copy was rebuilt in place of taking a step: its row and its first step -> the action for that.
StartOver = Callable[[int, Timesteps], Array]


class Episode(NamedTuple):
    episode_return: float
    length: int
    terminated: bool = True
    crash: str | None = None  # the env's failure, if that is what ended it
    info: Totals = {}  # noqa: RUF012


class Ending(NamedTuple):
    row: int  # of the actions that ended it
    final_step: Timesteps  # (1, ...)
    episode: Episode


class BatchedEnv(Protocol):
    size: int  # the number of copies
    actions: Actions
    meter: Meter
    current: Timesteps  # (rows, ...), a row for each copy that is playing

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        """Start a copy per seed. At an episode's end it starts over or, with `once`, drops out."""

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        """Move `current` on by one step. Returns the episodes that this ended, in row order."""

    def observations(self) -> list[Any]:
        """Those of `current`, as the env gave them."""

    def act_as_given(self, actions: list[Any]) -> None:
        """The next step takes these, which are in the env's own units, in place of its own."""

    def episode_steps(self) -> list[int]:
        """How many steps each row's episode has taken."""
