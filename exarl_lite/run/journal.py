"""The learners' side of the journal: they learn from an old one, and then begin a new one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from exarl_lite.errors import RunError, UsageError
from exarl_lite.run.plan import Plan
from exarl_lite.run.recovery import Recovery
from exarl_lite.workflows.journal import files, reading
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import OpenJournal
from exarl_lite.workflows.mpi.learner_group import LearnerGroup


class RunJournal:
    """All learners call each method together, except `remove`. Only the leader has `recovery`."""

    def __init__(
        self,
        plan: Plan,
        link: Link,
        group: LearnerGroup,
        run_dir: Callable[[], Path],  # a function, as the user may rename the folder
        recovery: Recovery | None,
    ) -> None:
        self._plan, self._link, self._group = plan, link, group
        self._run_dir, self._recovery = run_dir, recovery
        self._start: files.Start | None = None  # set when the leader begins a journal

    def train(self, loop: LearnerLoop, save: Callable[[], str | None]) -> str:
        """Learn from the old journal, and then train with a new one. Return the stop reason."""
        if (stop := self._recover(loop, save)) is not None:
            return stop
        self._begin()
        return loop.train()

    def _recover(self, loop: LearnerLoop, save: Callable[[], str | None]) -> str | None:
        """Learn from the old journal. If the run must stop, keep it and return the reason."""
        known = self._recovery.positions.items() if self._recovery else ()
        positions = self._group.broadcast([(actor, tuple(position)) for actor, position in known])
        if not positions:
            return None
        learner, ranks = self._group.replicas.position, self._plan.ranks
        own = {x: reading.Position(*y) for x, y in positions if ranks.learner_of(x) == learner}
        try:
            stop = loop.recover(reading.rounds(self._run_dir(), own))
        except (RunError, UsageError) as error:
            kind = UsageError if isinstance(error, UsageError) else RunError
            raise kind(
                f"{error} The run was learning from the steps in {self._run_dir() / files.FOLDER}. "
                "If they are the cause, move that folder away to go on without them."
            ) from error
        if stop is None and (problem := save()) is not None:
            raise RunError(f"The checkpoint with the journal's steps cannot be written: {problem}")
        return stop

    def _begin(self) -> None:
        """Replace the old journal. Its steps must be in the checkpoint and `spent.json`."""
        if self._recovery is not None:
            counters = self._recovery.counters
            counters.start, counters.journal = counters.start + 1, {}
            self._start = files.Start(
                counters.start,
                self._plan.ranks.actors,
                counters.simulator_steps,
                counters.eval_steps,
                self._plan.settings.step_budget,
            )
            files.create(self._run_dir(), self._start)
        self._open(is_due=True)

    def on_checkpoint(self, *, is_saved: bool) -> None:
        if is_saved and self._recovery is not None and self._start is not None:
            saved = self._recovery.counters.journal.items()
            files.prune(self._run_dir(), {actor: rollouts for actor, (rollouts, _) in saved})
            if not files.exists(self._run_dir()):  # the run's folder was deleted
                with contextlib.suppress(OSError):
                    files.create(self._run_dir(), self._start)
        self._open(is_due=is_saved and self._start is not None)

    def remove(self) -> None:
        """Call this only if the last checkpoint holds every step."""
        if self._start is not None:
            files.remove(self._run_dir())

    def _open(self, *, is_due: bool) -> None:
        """Have the actors open new files, if the leader's `is_due` is true."""
        if run_dir := self._group.broadcast(is_due and str(self._run_dir())):
            budget = self._plan.settings.step_budget
            order = OpenJournal(run_dir, budget and budget / self._plan.ranks.actors)
            self._link.send(self._link.actors, order)
