"""All that ranks say to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from exarl_lite.envs.description import EnvDescription
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Trajectory

# A learner orders, and its actors report.


class Hello(NamedTuple):
    """An actor's first report, made unasked."""

    env: EnvDescription
    files: dict[str, int]  # the checksums of the user's files that it came from
    notices: tuple[str, ...]


class Setup(NamedTuple):
    """The first order. It gets no report."""

    blueprint: Blueprint


class Collect(NamedTuple):
    snapshot: Snapshot
    env_steps: int  # over all actors


class Episode(NamedTuple):
    rollout_steps: int  # env steps of its rollout, up to its end
    episode_return: float
    length: int


class Experience(NamedTuple):
    trajectory: Trajectory
    episodes: tuple[Episode, ...]


class Evaluate(NamedTuple):
    snapshot: Snapshot
    target: float | None  # a batch that reaches it is followed by a second, to confirm


class Evaluation(NamedTuple):
    returns: tuple[float, ...]
    reached_target: bool


class Interrupted(NamedTuple):
    """In place of any report: a signal has reached the actor."""


Order = Setup | Collect | Evaluate
Report = Hello | Experience | Evaluation | Interrupted

# Each round, every learner tells the leader what has arrived, and all follow its decision.


class Arrival(NamedTuple):
    actor: int
    env_steps: int
    policy_lag: int
    episodes: tuple[Episode, ...]


class RoundReport(NamedTuple):
    arrivals: tuple[Arrival, ...]
    complete: bool  # every actor of this learner has sent its rollout
    interrupted: bool


class RoundDecision(NamedTuple):
    take: bool  # the rollouts that have arrived are counted, and are to be learned from
    save: bool
    stop: str | None  # the stop reason
    env_steps: int


# An actor calls its env on the other ranks that share it.


class EnvCall(NamedTuple):
    number: int
    method: str  # "build", "reset", "step", "close", or "leave" for the last call of all
    env: int
    argument: Any


class EnvAnswer(NamedTuple):
    number: int
    failure: str | None


# Any rank may tell the leader of these, at any time.


class Incident(NamedTuple):
    """Something that went wrong, and that the run survives."""

    rank: int
    kind: str
    detail: str


class Failure(NamedTuple):
    text: str
    is_usage_error: bool
    may_save: bool  # the learners are sound, so they save before the run ends


# The end of a run, however it ends.


class Stop(NamedTuple):
    """From the leader to every rank."""


class StopConfirmed(NamedTuple):
    usage: dict[str, Any]  # of the rank's time and memory


class Release(NamedTuple):
    """The last message: the run's result, or the usage error that ended it, or neither."""

    result: dict[str, Any] | None
    usage_error: str | None = None
