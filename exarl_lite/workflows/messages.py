"""The messages between ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

from exarl_lite.config.settings import EnvLayout
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.info import Totals
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import Blueprint
from exarl_lite.trajectory import Array, Trajectory

# A learner orders, and its actors report.


class Hello(NamedTuple):
    """An actor's first report, made unasked."""

    env: EnvDescription
    files: dict[str, int]  # checksums of the env's source files
    notices: tuple[str, ...]
    max_episode_steps: int | None
    layout: EnvLayout
    baseline: int | None = None  # a checksum of the baseline's name and code
    seen: tuple[Array, ...] = ()  # first observations, to check demonstrations against
    baseline_is_clipped: bool = False  # its first action was outside the bounds


class Setup(NamedTuple):
    """The first order. It gets no report."""

    blueprint: Blueprint


class OpenJournal(NamedTuple):
    """Sent before the first step, and after each checkpoint. It gets no report."""

    run_dir: str
    own_budget: float | None  # an actor's share of `step_budget`


class Grant(NamedTuple):
    length: int  # steps per env
    limit: int | None  # simulator steps, failed ones included


class Collect(NamedTuple):
    snapshot: Snapshot
    env_steps: int  # over all actors
    grant: Grant | None = None  # None: a whole rollout


class Experience(NamedTuple):
    """An order that was cut short gives a shorter rollout or none, and may add a last step."""

    rollouts: tuple[Trajectory, ...] = ()
    episodes: tuple[tuple[int, Episode], ...] = ()  # each with the rollout's steps up to its end
    spent: int = 0  # simulator steps
    info: Totals = {}  # noqa: RUF012
    interrupted: bool = False  # a signal has reached the actor
    number: int = 0  # counts the actor's non-empty reports since the run last started
    journal_bytes: int = 0  # that the actor has written since its last report

    @property
    def trajectory(self) -> Trajectory | None:
        return self.rollouts[0] if self.rollouts else None


class Assignment(NamedTuple):
    """An actor's share of an evaluation."""

    mode: str  # "greedy", "sample", "baseline" or "baseline trial"
    snapshot: Snapshot | None
    seeds: tuple[int, ...]
    max_steps: int  # of an episode
    one_at_a_time: bool
    epsilon: float = 0.0  # of a Q-learner that samples
    is_learned: bool = False  # the learner gets its episodes too


class Evaluate(NamedTuple):
    """One chunk of an evaluation. It is at most a rollout long, so the leader can count it."""

    assignment: Assignment | None  # None continues the last assignment
    limit: int  # simulator steps


class Evaluation(NamedTuple):
    episodes: tuple[tuple[int, Episode], ...]  # those that have just ended, by their seeds
    spent: int = 0
    interrupted: bool = False
    experience: Experience | None = None  # those episodes, if they are learned from


Order = Setup | OpenJournal | Collect | Evaluate
Report = Hello | Experience | Evaluation


class Halt(NamedTuple):
    """Overtakes the orders. Training is over, so the actor reports what it has collected."""


# Each round, every learner tells the leader what has arrived, and all follow its decision.


class Arrival(NamedTuple):
    actor: int
    env_steps: int
    policy_lag: int
    episodes: tuple[tuple[int, Episode], ...]
    info: Totals
    longest_under_way: int  # the length of the longest unfinished episode
    number: int = 0  # see `Experience` for this and `journal_bytes`
    journal_bytes: int = 0
    eval_steps: int = 0  # of evaluation's episodes, which `env_steps` leaves out


class RoundReport(NamedTuple):
    arrivals: tuple[Arrival, ...]
    spent: tuple[tuple[int, int], ...]  # by actor: the simulator steps of its new report
    actors: tuple[int, ...]  # those that are alive
    interrupted: bool


class RoundDecision(NamedTuple):
    take: bool  # whether to learn from the rollouts that have arrived
    save: bool
    stop: str | None  # the stop reason
    env_steps: int
    grants: tuple[tuple[int, Grant], ...] = ()  # by actor: its next rollout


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


class Progress(NamedTuple):
    """An actor sends this for the display, during a long order."""

    actor: int
    spent: int  # simulator steps since the run last started
    collected: int  # the steps of its unfinished rollout


class Failure(NamedTuple):
    text: str
    is_usage_error: bool
    may_save: bool  # the learners are sound, so they save before the run ends


# The end of a run, however it ends.


class Stop(NamedTuple):
    """The leader sends this to every rank."""


class StopConfirmed(NamedTuple):
    usage: dict[str, Any]  # of the rank's time and memory


class Release(NamedTuple):
    """The last message: the run's result, or the usage error that ended it, or neither."""

    result: dict[str, Any] | None
    usage_error: str | None = None
