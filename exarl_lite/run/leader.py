"""What the leader alone does: it keeps the run's folder, and settles how the run ends."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from exarl_lite.agents.settings import agent_settings, target_notices
from exarl_lite.config.files import RUN_FILE, stored, survives_json
from exarl_lite.config.settings import KEYWORDS, STOP_RULES
from exarl_lite.console import tell
from exarl_lite.errors import RunError
from exarl_lite.run import checkpoints
from exarl_lite.run.assembly import Learning
from exarl_lite.run.best_policy import BestPolicy
from exarl_lite.run.checkpoints import Checksums, Manifest
from exarl_lite.run.output import folder, logs, summary_file
from exarl_lite.run.output.callbacks import Callback
from exarl_lite.run.output.display import Display
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.run.output.recorder import Recorder
from exarl_lite.run.plan import Plan
from exarl_lite.workflows.coordinator import Coordinator
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Incident
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.selection import Candidate, Counters, Selection

_SECONDS_BETWEEN_LOOKS = 1.0  # at the folder, which may be on a slow file system
_LONGEST_VALUE = 2000  # in an event


class Leader:
    def __init__(
        self, plan: Plan, learning: Learning, held: RunFolder, callbacks: Sequence[Callback]
    ) -> None:
        self.held, self._plan, self._learning = held, plan, learning
        resumed = plan.manifest
        self._counters = Counters() if resumed is None else dataclasses.replace(resumed.counters)
        self._counters.reached_target &= not plan.has_changed(*STOP_RULES)
        self._describe()
        ends = ({}, {}) if resumed is None else (resumed.log_sizes, resumed.log_lines)
        logs.rewind(held.path, self._counters.env_steps, *ends)
        self._display = Display(plan.settings, plan.ranks, held.path, self._counters)
        self._recorder = Recorder(
            held.path, learning.learner.take_metrics, self._on_round, self._display, callbacks
        )
        self._policy = BestPolicy(plan, learning, held, self._note)
        self._next_look, self._save_failed = 0.0, False

    def open(self, link: Link, incidents: list[Incident]) -> Coordinator:
        """After the first checkpoint, so that a folder with logs can always be resumed."""
        plan, learner, recorder = self._plan, self._learning.learner, self._recorder
        recorder.open(self._counters, tensorboard=plan.settings.tensorboard)
        if plan.manifest is not None:
            self._note("resumed", f"on {plan.ranks.size} ranks", aloud=False)
        for key, values in plan.changes().items():
            before, now = (json.dumps(x, ensure_ascii=False)[:_LONGEST_VALUE] for x in values)
            self._note("setting changed", f"{key} from {before} to {now}", aloud=False)
        for path in plan.changed_files:
            self._note("env changed", str(path), aloud=False)
        start = self._policy.start()
        selection = Selection(plan.settings, learner.policy, recorder, self._on_best, start)
        self._coordinator = Coordinator(
            plan.settings, link, incidents, learner, selection, recorder, self._counters
        )
        return self._coordinator

    def close(self) -> None:
        self._recorder.close()

    def manifest(self, number: int, parts: dict[str, Checksums]) -> Manifest:
        self._counters.updates = self._learning.learner.updates
        settings = self._plan.settings
        return Manifest(
            number=number,
            counters=self._counters,
            log_sizes=logs.sizes(self.held.path),
            log_lines=logs.line_counts(self.held.path),
            parts=parts,
            settings=stored(settings),
            blueprint=self._learning.blueprint,
            other_networks=self._learning.other_blueprints,
            lossy=[key for key in KEYWORDS if not survives_json(getattr(settings, key))],
        )

    def mend_folder(self) -> None:
        """Before a write: follow the folder, and put back what it has lost, but the checkpoint."""
        with contextlib.suppress(OSError):  # the write will fail too, and say why
            happened = self.held.follow()
            self._recorder.follow(self.held.path)
            if happened:
                self._note("folder moved", happened)
            if happened or not (self.held.path / RUN_FILE).exists():
                self._describe()
            self._policy.ensure_saved()

    def on_checkpoint(self, problem: str | None, *, drifted: bool) -> None:
        self._save_failed = problem is not None
        if drifted:
            self._note("drift", "the learners' weights had parted, and were set to rank 0's")
        if problem is None:
            self._recorder.on_checkpoint(self._counters)
        else:
            self._note("checkpoint failed", f"the one before it is kept. {problem}")

    def run(
        self,
        loop: LearnerLoop,
        link: Link,
        save: Callable[[], str | None],
        amend: Callable[[], None],
    ) -> dict[str, Any]:
        """Returns the summary, with `run_dir` added."""
        counters, selection = self._counters, self._coordinator.selection
        started_at = counters.env_steps
        reason = "error"
        returns: tuple[float, ...] = ()
        with self._display:
            try:
                stopped_by = loop.train()
                self._coordinator.read_clock()
                self._recorder.write_metrics(counters)
                problem = save()  # before the closing evaluations, for which time may be short
                if stopped_by == "error" and link.failure is not None:
                    raise link.failure
                if link.failure is not None:
                    self._note("failed while stopping", str(link.failure), aloud=False)
                if problem is not None:
                    raise RunError(f"The last checkpoint could not be written: {problem}")
                if stopped_by != "signal" and link.failure is None:
                    loop.settle()
                    returns = selection.conclude(loop.ask, counters)
                    self.mend_folder()
                    amend()
                reason = stopped_by
            finally:
                # After a failure, keep what can be kept without hiding its cause.
                with contextlib.suppress(*[OSError] * (reason == "error")):
                    self._coordinator.log_incidents()
                    self._display.update(counters, final=True)
                    summary = self._conclude(reason, returns)
        self._remark_on_ending(reason, idle=counters.env_steps == started_at)
        self._display.conclude(summary)
        return summary

    def rescue(self, reason: str, save: Callable[[], object]) -> None:
        """From another thread, while the main one is inside an env that may never return."""
        self._coordinator.read_clock()
        with contextlib.suppress(OSError):
            save()
            self._conclude(reason, ())
            tell(f"The run is saved in {self.held.path}. It waits for its env to return.")

    def _conclude(self, reason: str, returns: Sequence[float]) -> dict[str, Any]:
        self.mend_folder()
        kept = self._coordinator.selection.keep_latest_if_none(self._counters)
        run_dir, plan = self.held.path, self._plan
        if self._policy.problem is not None:
            reason = "error"
        summary = summary_file.write(
            run_dir,
            plan.ranks.size,
            self._counters,
            kept,
            reason,
            returns,
            learns=plan.settings.learns,
        )
        if self._policy.problem is not None:
            raise self._policy.problem
        if reason != "error":
            (run_dir / folder.UNFINISHED).unlink(missing_ok=True)
        return {"run_dir": str(run_dir), **summary}

    def _describe(self) -> None:
        plan, learning = self._plan, self._learning
        models = learning.blueprint, learning.other_blueprints
        folder.describe(self.held.path, plan.settings, plan.env_files, *models)

    def _on_round(self) -> bool:
        """Whether the checkpoint has gone."""
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        self.mend_folder()
        return not self._save_failed and not checkpoints.exists(self.held.path)

    def _on_best(self, candidate: Candidate) -> None:
        self.mend_folder()
        self._policy.save(candidate)

    def _remark_on_ending(self, reason: str, *, idle: bool) -> None:
        if idle and reason in STOP_RULES and self._plan.manifest is not None:
            tell(f"The run had reached its {reason} already. To go on, give resume a higher one.")
        elif not self._counters.updates and self._plan.settings.learns:
            state = "unchanged" if self._plan.settings.warm_start else "untrained"
            tell(
                f"The run ended after {self._counters.env_steps:,} env steps, before learning "
                f"began, so its policy is {state}. Run for longer."
            )
        elif self._learning.learner.replay_bytes and self._plan.settings.total_steps is None:
            # With total_steps, it was said at the start.
            for notice in target_notices(
                agent_settings(self._plan.settings), self._counters.updates
            ):
                tell(notice)

    def _note(self, kind: str, detail: str, *, aloud: bool = True) -> None:
        self._recorder.on_incident(Incident(LEADER, kind, detail), self._counters, aloud=aloud)
