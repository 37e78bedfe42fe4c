"""The work of rank 0 alone: it keeps the run's folder, and decides how the run ends."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from exarl_lite import migration, storage
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE, stored, survives_json, write_config
from exarl_lite.config.settings import KEYWORDS, STOP_RULES
from exarl_lite.console import tell
from exarl_lite.errors import RunError
from exarl_lite.models import layout
from exarl_lite.models.numpy.distributions import DISTRIBUTIONS
from exarl_lite.models.spec import ACTING_DISCOUNT
from exarl_lite.models.summary import summarize
from exarl_lite.run import checkpoints, recovery
from exarl_lite.run.assembly import Learning
from exarl_lite.run.best_policy import SCORING_KEYS, BestPolicy
from exarl_lite.run.checkpoints import ArrayChecksums, Manifest, Saver
from exarl_lite.run.journal import RunJournal
from exarl_lite.run.offline.closing import OfflineClosing
from exarl_lite.run.output import folder, hints, logs, scores, summary_file
from exarl_lite.run.output.callbacks import Callback
from exarl_lite.run.output.closing import Closing
from exarl_lite.run.output.display import Display
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.run.output.recorder import Recorder
from exarl_lite.run.output.spent_file import SpentFile
from exarl_lite.run.plan import Plan
from exarl_lite.workflows.context import Monitor
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import Candidate, FinalEpisodes
from exarl_lite.workflows.coordination.coordinator import Coordinator
from exarl_lite.workflows.coordination.selection import Selection
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.links import Link
from exarl_lite.workflows.messages import Hello, Progress

_SECONDS_BETWEEN_CHECKS = 1.0  # of the folder, which may be on a slow file system
_STEPS_PER_METRICS_ROW = {False: 1000, True: 100}  # by whether the agent learns a model
_LONGEST_VALUE = 2000  # characters of a setting in `events.csv`


class Leader:
    def __init__(
        self,
        plan: Plan,
        hello: Hello,  # the first actor's
        learning: Learning,
        run_folder: RunFolder,
        callbacks: Sequence[Callback],
    ) -> None:
        self.run_folder, self._plan, self._learning = run_folder, plan, learning
        self._hello = hello
        self._describe()
        self.recovery = recovery.restore(run_folder.path, plan.manifest, plan.settings.env_layout)
        counters = self._counters = self.recovery.counters
        counters.reached_target &= not (
            plan.has_changed(*STOP_RULES, *SCORING_KEYS) or plan.changed_files
        )
        counters.budget_is_spent &= not plan.has_changed(
            "step_budget", "eval_share", "eval_episodes", "eval_max_steps"
        )
        self._spent_before = counters.simulator_steps
        self._spent = SpentFile(counters.simulator_steps, counters.eval_steps)
        self._display = Display(
            plan.settings, plan.ranks, run_folder.path, counters, self.recovery.env_steps
        )
        self._recorder = Recorder(
            run_folder.path,
            counters,
            learning.learner.take_metrics,
            self._on_round,
            self._display,
            callbacks,
            _STEPS_PER_METRICS_ROW[schedule_of(plan.settings).learns_model],
        )
        self._note = self._recorder.note
        self._policy = BestPolicy(plan, hello.files, learning, run_folder, self._note)
        self._offline = learning.logs and OfflineClosing(plan.settings, learning, learning.logs)
        self._next_check, self._save_failed = 0.0, False

    def open(self, link: Link, monitor: Monitor, saver: Saver) -> Coordinator:
        """Call this after the first checkpoint, so that a run with logs can always resume."""
        plan, learner, recorder = self._plan, self._learning.learner, self._recorder
        s, counters = plan.as_run, self._counters
        recorder.open(
            self.recovery.env_steps, self.recovery.last_episode_at, tensorboard=s.tensorboard
        )
        self._note_changes()
        self._spent.open(self.run_folder.path)
        self._spent.sync()  # the journal that has held this count is about to be replaced
        budget = Budget(
            s,
            counters,
            schedule_of(s).rollout_length,
            self._hello.max_episode_steps,
            self._spent.write,
        )
        epsilons = DISTRIBUTIONS[self._learning.blueprint.spec.acting].epsilons
        selection = Selection(
            s,
            counters,
            budget,
            learner,
            recorder,
            self._on_best,
            self._policy.start(),
            plan.settings.seed,
            epsilons,
        )
        # A teacher's actions are checked while it drives, so it needs no trial.
        drives = s.baseline_controller == s.teacher and counters.env_steps < s.driven_steps
        selection.tries_baseline = self._hello.baseline_is_clipped and not drives
        self._coordinator = Coordinator(
            s, link, monitor.incidents, learner, selection, budget, recorder, counters
        )

        def update_manifest() -> None:
            self.ensure_folder()
            saver.update_manifest(self.run_folder.path)

        self._closing = Closing(
            self._coordinator,
            self._policy.scoring,
            self._hello.baseline,
            update_manifest,
            baseline_changed=plan.has_changed("baseline"),
        )
        self._monitor, monitor.on_progress = monitor, self._on_progress
        return self._coordinator

    def _note_changes(self) -> None:
        plan = self._plan
        if plan.manifest is not None:
            self._note("resumed", f"on {plan.ranks.size} ranks", aloud=False)
        for key, values in plan.changes().items():
            before, now = (json.dumps(x, ensure_ascii=False)[:_LONGEST_VALUE] for x in values)
            self._note("setting changed", f"{key} from {before} to {now}", aloud=False)
        for path in plan.changed_files:
            self._note("env changed", str(path), aloud=False)
        if (steps := self.recovery.env_steps - self._counters.env_steps) > 0:
            self._note("recovered", f"{steps} steps from the journal", aloud=False)
        if plan.manifest and (caveat := migration.step_count_caveat(plan.manifest.format_version)):
            self._note("simulator_steps", caveat, aloud=plan.settings.step_budget is not None)

    def close(self) -> None:
        self._recorder.close()
        self._spent.close()

    def manifest(self, number: int, parts: dict[str, ArrayChecksums]) -> Manifest:
        self._counters.updates = self._learning.learner.updates
        settings, (sizes, lines) = self._plan.settings, logs.lengths(self.run_folder.path)
        return Manifest(
            number=number,
            counters=self._counters,
            log_sizes=sizes,
            log_lines=lines,
            parts=parts,
            settings=stored(settings),
            blueprint=self._learning.blueprint,
            other_networks=self._learning.other_blueprints,
            lossy=[key for key in KEYWORDS if not survives_json(getattr(settings, key))],
        )

    def ensure_folder(self) -> None:
        """Follow a folder that has moved, and restore any lost file except the checkpoint."""
        with contextlib.suppress(OSError):  # the write will fail too, and say why
            happened = self.run_folder.follow()
            self._recorder.follow(self.run_folder.path)
            if happened:
                self._note("folder moved", happened)
            if happened or not (self.run_folder.path / RUN_FILE).exists():
                self._describe()
            self._policy.ensure_saved()
            self._spent.open(self.run_folder.path)

    def on_checkpoint(self, problem: str | None, *, drifted: bool) -> None:
        self._save_failed = problem is not None
        if drifted:
            self._note("drift", "the learners' weights differed, and were set to rank 0's")
        if problem is None:
            self._recorder.on_checkpoint()
        else:
            self._note("checkpoint failed", f"the one before it is kept. {problem}")

    def run(
        self, loop: LearnerLoop, link: Link, journal: RunJournal, save: Callable[[], str | None]
    ) -> dict[str, Any]:
        counters, coordinator = self._counters, self._coordinator
        start = counters.env_steps, counters.updates
        reason = "error"
        final: FinalEpisodes | None = None
        is_saved = False
        with self._display:
            try:
                stopped_by = journal.train(loop, save)
                coordinator.read_clock()
                self._monitor.on_progress = self._display.add_progress  # the clock has stopped
                self._recorder.write_metrics()
                problem = save()  # before the closing evaluations, for which time may be short
                is_saved = problem is None and coordinator.budget.is_settled
                if stopped_by == "error" and link.failure is not None:
                    raise link.failure
                if link.failure is not None:
                    self._note("failed while stopping", str(link.failure), aloud=False)
                if problem is not None:
                    raise RunError(f"The last checkpoint could not be written: {problem}")
                if self._offline is not None:
                    if stopped_by != "signal" and not self._learning.learner.is_preparing:
                        self._offline.choose(coordinator.selection)
                elif stopped_by != "signal" and link.failure is None and not self._recorder.failure:
                    uses_up = stopped_by == "step_budget"
                    final, cut_short_by = self._closing.run(loop, uses_up=uses_up)
                    stopped_by = cut_short_by or stopped_by
                    if cut_short_by == "error" and link.failure is not None:
                        raise link.failure
                if self._recorder.failure is not None:
                    raise self._recorder.failure
                reason = stopped_by
            finally:
                # After a failure, keep what can be kept without hiding its cause.
                with contextlib.suppress(*[OSError] * (reason == "error")):
                    coordinator.log_incidents()
                    self._display.update(final=True)
                    self._recorder.sum_up_incidents()
                    summary = self._conclude(reason)
                    if is_saved and coordinator.budget.is_settled:
                        journal.remove()  # the last checkpoint holds and counts every step
                    if reason == "error":
                        for line in scores.score_lines(summary, learns=True) if final else ():
                            tell(line)
        s, replays = self._plan.settings, bool(self._learning.learner.replay_bytes)
        was_over = bool(self._plan.manifest) and (counters.env_steps, counters.updates) == start
        for line in hints.on_the_ending(s, counters, reason, was_over=was_over, replays=replays):
            tell(line)
        on_the_score = hints.on_the_score(s, summary) if final and reason != "signal" else ()
        if self._offline is not None:
            self._offline.conclude(summary, self._display)
        else:
            self._display.conclude(summary, on_the_score)
        return summary | {"spent_before": self._spent_before}

    def emergency_save(self, reason: str, save: Callable[[], str | None]) -> bool:
        """Called from another thread while the env blocks. Returns whether it saved."""
        self._coordinator.read_clock()
        with contextlib.suppress(OSError):
            is_saved = save() is None
            self._conclude(reason if is_saved else "error")
            if is_saved:
                tell(f"The run is saved in {self.run_folder.path}. It waits for its env to return.")
            return is_saved
        return False

    def _conclude(self, reason: str) -> dict[str, Any]:
        self.ensure_folder()
        self._coordinator.budget.record(at_the_end=True)
        self._spent.sync()
        kept = self._coordinator.selection.keep_latest_if_none()
        figures = self._closing.figures(kept, only_new=reason in ("signal", "error"))
        run_dir, plan = self.run_folder.path, self._plan
        if self._policy.problem is not None:
            reason = "error"
        limits: dict[str, Any] = {"violations": self._learning.learner.violations()}
        limits |= {"limit_share": plan.settings.limit_share}
        if self._offline is not None:
            figures |= self._offline.figures
        summary = summary_file.write(
            run_dir,
            plan.ranks.size,
            self._counters,
            self._coordinator.budget.most_spent(),
            kept,
            reason,
            figures | limits | {"chosen": self._chosen(kept)},
            learns=plan.settings.learns,
        )
        if self._offline is not None:
            self._offline.draw(run_dir)
        else:
            summary_file.draw_curve(run_dir)
        if self._policy.problem is not None:
            raise self._policy.problem
        if reason != "error":
            (run_dir / folder.UNFINISHED).unlink(missing_ok=True)
        return {"run_dir": str(run_dir), **summary}

    def _chosen(self, policy: Candidate) -> dict[str, float]:
        chosen, spec = self._learning.learner.chosen(), self._learning.blueprint.spec
        if spec.discounts:
            statistics = layout.views(spec.statistics_layout(), policy.snapshot.statistics)
            chosen["gamma"] = spec.discounts[int(statistics[ACTING_DISCOUNT])]
        return chosen

    def _describe(self) -> None:
        """The run is marked as unfinished now, as a kill leaves no time for that."""
        run_dir, settings, learning = self.run_folder.path, self._plan.settings, self._learning
        with storage.replacing(run_dir / folder.UNFINISHED) as draft:
            draft.write_text("This run is still going, or it failed or was killed.\n")
        (run_dir / folder.SUMMARY).unlink(missing_ok=True)  # it is from an earlier start
        (run_dir / folder.ESTIMATE_PLOT).unlink(missing_ok=True)
        write_config(run_dir / RUN_FILE, settings)
        origin.write(run_dir, settings, self._hello.files)
        text = "No model: the actions are random."
        if learning.blueprint.weights:
            text = summarize(learning.blueprint, learning.other_blueprints)
        with storage.replacing(run_dir / "model.txt") as draft:
            draft.write_text(text + "\n", encoding="utf-8")

    def _on_round(self) -> bool:
        """Return whether the checkpoint has been deleted, so that a new one is due."""
        self._display.update()
        self._closing.on_round(now := time.monotonic())
        if now < self._next_check:
            return False
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        self.ensure_folder()
        if self._plan.settings.step_budget is not None:
            self._spent.sync()
        return not self._save_failed and not checkpoints.exists(self.run_folder.path)

    def _on_progress(self, progress: Progress) -> None:
        self._coordinator.read_clock()
        if self._coordinator.is_out_of_time and self._plan.ranks.size == 1:
            self._monitor.halted = True  # the learner's loop is waiting for this very actor
        self._display.add_progress(progress)

    def _on_best(self, candidate: Candidate) -> None:
        self.ensure_folder()
        self._policy.save(candidate)
