"""What the leader alone does: it keeps the run's folder, and settles how the run ends."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from exarl_lite.config.files import plain, survives_json
from exarl_lite.config.settings import STOP_RULES
from exarl_lite.errors import RunError, UsageError
from exarl_lite.policy import policy_files
from exarl_lite.run.assembly import Learning, save_policy
from exarl_lite.run.checkpoints import Checksums, Manifest
from exarl_lite.run.output import folder, logs, summary_file
from exarl_lite.run.output.callbacks import Callback
from exarl_lite.run.output.display import Display, tell
from exarl_lite.run.output.recorder import Recorder
from exarl_lite.run.plan import Plan
from exarl_lite.workflows.coordinator import Coordinator
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Incident
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.selection import Candidate, Counters, Selection

_DECIDE_SCORES = ("env", "env_kwargs", "env_wrappers", "n_steps", "eval_max_steps")
_KEYWORDS = ("env_kwargs", "env_wrappers", "custom_model_config")


class Leader:
    def __init__(
        self, plan: Plan, learning: Learning, run_dir: Path, callbacks: Sequence[Callback]
    ) -> None:
        self.run_dir, self._plan, self._learning = run_dir, plan, learning
        resumed = plan.manifest
        self._counters = Counters() if resumed is None else dataclasses.replace(resumed.counters)
        self._counters.reached_target &= not plan.has_changed(*STOP_RULES)
        folder.describe(run_dir, plan.settings, learning.blueprint, learning.other_blueprints)
        (run_dir / folder.SUMMARY).unlink(missing_ok=True)  # it told of an end that is past
        logs.rewind(
            run_dir, *(({}, {}) if resumed is None else (resumed.log_sizes, resumed.log_lines))
        )
        self._display = Display(plan.settings, plan.ranks, run_dir, self._counters)
        self._recorder = Recorder(
            run_dir, learning.learner.take_metrics, self._save_policy, self._display, callbacks
        )

    def make_coordinator(self, link: Link, incidents: list[Incident]) -> Coordinator:
        settings, learner = self._plan.settings, self._learning.learner
        selection = Selection(settings, learner.policy, self._recorder, self._saved_best())
        self._coordinator = Coordinator(
            settings, link, incidents, learner, selection, self._recorder, self._counters
        )
        return self._coordinator

    def manifest(self, number: int, parts: dict[str, Checksums]) -> Manifest:
        self._counters.updates = self._learning.learner.updates
        settings = self._plan.settings
        return Manifest(
            number=number,
            counters=self._counters,
            log_sizes=logs.sizes(self.run_dir),
            log_lines=logs.line_counts(self.run_dir),
            parts=parts,
            settings=plain(dict(settings)),
            blueprint=self._learning.blueprint,
            other_networks=self._learning.other_blueprints,
            lossy=[key for key in _KEYWORDS if not survives_json(getattr(settings, key))],
        )

    def on_checkpoint(self, problem: str | None, *, drifted: bool) -> None:
        if drifted:
            self._note("drift", "the learners' weights had parted, and were set to rank 0's")
        if problem is None:
            self._recorder.on_checkpoint(self._counters)
        else:
            with contextlib.suppress(OSError):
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
        with contextlib.closing(self._recorder), self._display:
            self._recorder.open(counters, tensorboard=self._plan.settings.tensorboard)
            if self._plan.manifest is not None:
                self._note("resumed", f"on {self._plan.ranks.size} ranks", aloud=False)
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
                    amend()
                reason = stopped_by
            finally:
                # After a failure, keep what can be kept without hiding its cause.
                with (
                    contextlib.suppress(OSError) if reason == "error" else contextlib.nullcontext()
                ):
                    self._coordinator.log_incidents()
                    self._display.update(counters, final=True)
                    kept = selection.keep_latest_if_none(counters)
                    summary = summary_file.write(
                        self.run_dir,
                        self._plan.ranks.size,
                        counters,
                        kept,
                        reason,
                        returns,
                        learns=self._plan.settings.learns,
                    )
        self._remark_on_ending(reason, idle=counters.env_steps == started_at)
        self._display.conclude(summary)
        return {"run_dir": str(self.run_dir), **summary}

    def _remark_on_ending(self, reason: str, *, idle: bool) -> None:
        if idle and reason in STOP_RULES and self._plan.manifest is not None:
            tell(f"The run had reached its {reason} already. To go on, give resume a higher one.")
        elif not self._counters.updates and self._plan.settings.learns:
            state = "unchanged" if self._plan.settings.warm_start else "untrained"
            tell(
                f"The run ended after {self._counters.env_steps:,} env steps, before learning "
                f"began, so its policy is {state}. Run for longer."
            )

    def _note(self, kind: str, detail: str, *, aloud: bool = True) -> None:
        self._recorder.on_incident(Incident(LEADER, kind, detail), self._counters, aloud=aloud)

    def _save_policy(self, candidate: Candidate) -> None:
        if self._learning.network is None:
            return
        snapshot, env_steps, seconds, score = candidate
        notes = (
            {} if score is None else {"score": score, "env_steps": env_steps, "seconds": seconds}
        )
        save_policy(self.run_dir / policy_files.FOLDER, self._learning.network, snapshot, **notes)

    def _saved_best(self) -> Candidate | None:
        """`policy/` may be newer than the checkpoint. If evaluated, it is the one to beat."""
        plan, path = self._plan, self.run_dir / policy_files.FOLDER
        if (
            plan.manifest is None
            or plan.has_changed(*_DECIDE_SCORES)
            or not plan.settings.eval_episodes
        ):
            return None
        try:
            (_, snapshot), notes = policy_files.load_policy(path), policy_files.load_notes(path)
        except UsageError:
            return None
        if "score" not in notes:
            return None
        return Candidate(snapshot, int(notes["env_steps"]), notes["seconds"], notes["score"])
