"""All that a learner and an actor say to each other. The learner orders; the actor reports."""

from __future__ import annotations

from typing import Any, NamedTuple

from exarl_lite.envs.description import EnvDescription
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Trajectory


class Hello(NamedTuple):
    """An actor's first report, made unasked."""

    env: EnvDescription


class Setup(NamedTuple):
    """The first order. It gets no report."""

    blueprint: Blueprint


class Collect(NamedTuple):
    snapshot: Snapshot
    env_steps: int  # over all actors


class Episode(NamedTuple):
    block_steps: int  # env steps of its block, up to its end
    episode_return: float
    length: int


class Experience(NamedTuple):
    trajectory: Trajectory
    episodes: tuple[Episode, ...]


class Evaluate(NamedTuple):
    snapshot: Snapshot
    target: float | None  # a batch that reaches it is followed by a second, to confirm


class Evaluation(NamedTuple):
    returns: tuple[float, ...]  # none if a signal cut it short
    reached_target: bool


class Failure(NamedTuple):
    text: str
    is_usage_error: bool


class Stop(NamedTuple):
    """The last order: the run's result, or the usage error that ended it. A failure has neither."""

    result: dict[str, Any] | None
    usage_error: str | None = None


class Goodbye(NamedTuple):
    """The answer to `Stop`."""


Order = Setup | Collect | Evaluate | Stop
Report = Hello | Experience | Evaluation | Failure | Goodbye
