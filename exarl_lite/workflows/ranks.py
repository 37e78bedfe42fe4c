"""Which rank does what: the first learn, and the rest form one group per actor."""

from __future__ import annotations

from typing import NamedTuple

from exarl_lite.errors import UsageError

LEADER = 0  # the learner that also counts, logs and decides


class Ranks(NamedTuple):
    """A lone process is both the leader and the one actor."""

    size: int
    learners: int = 1
    per_env: int = 1

    @property
    def actors(self) -> int:
        return max(1, (self.size - self.learners) // self.per_env)

    def check(self) -> None:
        learners, per_env = self.learners, self.per_env
        spare = self.size - learners
        if self == (1, 1, 1) or (spare >= learners * per_env and spare % per_env == 0):
            return
        groups = {max(learners, count) for count in (spare // per_env, -(-spare // per_env))}
        nearest = " or ".join(str(learners + count * per_env) for count in sorted(groups))
        have = "is just one process" if self.size == 1 else f"are {self.size} ranks"
        raise UsageError(
            f"There {have}, but with learner_procs {learners} and process_per_env {per_env} a run "
            f"needs {learners} to learn and {per_env} for each actor, with an actor or more for "
            f"each learner. Use mpiexec -n {nearest}."
        )

    def role(self, rank: int) -> str:
        if self.size == 1:
            return "learner and actor"
        if rank < self.learners:
            return "learner"
        return "actor" if rank == self.rank_of(self.actor_of(rank)) else "env"

    def rank_of(self, actor: int) -> int:
        return 0 if self.size == 1 else self.learners + actor * self.per_env

    def actor_of(self, rank: int) -> int:
        return (rank - self.learners) // self.per_env

    def group_of(self, actor: int) -> range:
        return range(self.rank_of(actor), self.rank_of(actor) + self.per_env)

    def learner_of(self, actor: int) -> int:
        return actor % self.learners

    def actors_of(self, learner: int) -> range:
        return range(learner, self.actors, self.learners)
