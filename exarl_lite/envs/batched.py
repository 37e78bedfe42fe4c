"""The interface through which the stepping loop sees envs of any kind.

A row is one env, one copy of a vector env, or one agent. `SerialEnvs` steps single envs with
Python numbers, and `JoinedEnvs` steps multi-row envs with arrays. Each way is faster for its kind.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.info import Totals
from exarl_lite.envs.meter import Meter
from exarl_lite.trajectory import Array, Timesteps

if TYPE_CHECKING:
    from exarl_lite.envs.adapter import EnvAdapter

# Chooses actions for rows whose env was rebuilt during a step, given their new first steps.
StartOver = Callable[[slice, Timesteps], Array]


class Episode(NamedTuple):
    episode_return: float
    length: int
    terminated: bool = True
    crash: str | None = None  # the env's failure, if that ended the episode
    info: Totals = {}  # noqa: RUF012
    measures: dict[str, list[float]] = {}  # see `Measures`  # noqa: RUF012


class Ending(NamedTuple):
    """The end of one row's episode. Of several agents, only the last to end has an `episode`."""

    row: int
    final_step: Timesteps  # (1, ...)
    terminated: bool
    episode: Episode | None
    position: int  # the index of the episode's seed in the latest `reset`


class UnfinishedStep(NamedTuple):
    """What a call of `step` has done so far, while it is under way or after it has raised.

    A row whose episode ended, and whose next one has not begun, is marked as an episode's start.
    """

    stepped: Array  # (rows,): true where the row's step was completed
    steps: Timesteps  # (rows, ...). A row that did not step is unchanged
    endings: list[Ending]


class BatchedEnv(Protocol):
    size: int  # how many episodes it plays at once
    copies: int  # how many of those are in one env object, and so always step together
    actions: Actions
    meter: Meter
    current: Timesteps  # (rows, ...)
    playing: Array | None = None  # (rows,): true where an action is needed. None means all rows
    duration: Array | None = None  # (rows,) of the latest step. None if no env reported one
    crashed: list[Episode]  # episodes that crashed with no `Ending`. The caller clears it in place
    _given: list[Any] | None = None

    def __init__(self, envs: Sequence[EnvAdapter]) -> None:
        self.actions, self.meter, self.crashed = envs[0].actions, envs[0].meter, []
        self.copies = envs[0].layout.copies
        self.size = len(envs) * self.copies
        for env in envs:
            env.crashed = self.crashed

    def act_as_given(self, actions: list[Any]) -> None:
        """Make the next `step` take these actions, in the env's units, and ignore its argument."""
        self._given = actions

    @property
    def step_cost(self) -> int:
        """The most simulator steps that the next step takes, unless it fails."""

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        """Start an episode for each seed. Unless `once` is set, another follows when it ends."""

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        """Advance `current` by one step, and return the endings in the order of their rows."""

    def unfinished_step(self) -> UnfinishedStep | None:
        """Return None if the latest `step` has returned, or if no row has stepped in it."""

    def driven_rows(self) -> Sequence[int]:
        """The rows whose action reaches the env. They include copies that are not being scored."""

    def observations(self) -> list[Any]:
        """The observations of `current`, in the form that the env gave them."""

    def episode_steps(self) -> list[int]:
        """How many steps each row's episode has taken."""

    def info_of(self, row: int) -> dict[str, float]:
        """The numbers in the `info` of a row's latest step. Rows count as they did at the reset."""

    def excess_of(self, row: int) -> Array:
        """Likewise, how far that step went beyond each bound of the limits. See `Measures`."""

    def initial_action(self, row: int) -> Array | None:
        """Likewise, where the actuators stood when a row's episode began, if the env has said."""
