"""What takes the place of the closing evaluations, in a run that has no env."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exarl_lite.agents.offline.logs import Logs
from exarl_lite.config.settings import Settings
from exarl_lite.console import program, tell
from exarl_lite.errors import UsageError
from exarl_lite.paths import for_display
from exarl_lite.run.assembly import Learning
from exarl_lite.run.offline import estimate, report
from exarl_lite.run.output.display import Display
from exarl_lite.run.output.folder import ESTIMATE_PLOT
from exarl_lite.workflows.coordination import early_ends
from exarl_lite.workflows.coordination.selection import Selection


class OfflineClosing:
    def __init__(self, settings: Settings, learning: Learning, logs: Logs) -> None:
        self._settings, self._learning, self._logs = settings, learning, logs
        self._verdict: estimate.Verdict | None = None
        self.figures = estimate.unfinished_figures(settings, logs)  # for `summary.json`
        steps = logs.recorded.reward, logs.recorded.terminated, logs.recorded.ended
        if warning := early_ends.from_log(*steps, settings.discounts[0]):
            tell(warning)

    def choose(self, selection: Selection) -> None:
        """Call this once training is complete."""
        self._verdict = verdict = estimate.judge(self._settings, self._learning, self._logs)
        self.figures = verdict.figures
        selection.keep_estimated(verdict.policy, imitates=verdict.imitates)

    def draw(self, run_dir: Path) -> None:
        verdict, env = self._verdict, self._learning.blueprint.spec.env
        try:
            if verdict is not None:
                report.plot(run_dir, self._settings, env, verdict.log, verdict.played)
        except (OSError, UsageError) as error:
            tell(f"The estimate is not drawn. {error}")

    def conclude(self, summary: Mapping[str, Any], display: Display) -> None:
        run_dir, is_whole = for_display(Path(summary["run_dir"])), self._verdict is not None
        first = (
            f"{'Learned' if is_whole else 'Stopped learning'} from {summary['log_steps']:,} logged "
            f"steps after {summary['updates']:,} updates, with no simulator step."
        )
        last = [f"Files:   {run_dir}" + f" (the picture is {ESTIMATE_PLOT})" * is_whole]
        if report.is_worth_trying(summary):
            last.append(f"Use it:  exarl_lite.Policy.load({str(run_dir)!r})")
        more = " (with more logs as --demonstrations, or with --env)" * is_whole
        last.append(f"Go on:   {program()} resume {shlex.quote(str(run_dir))}{more}")
        lines = first, *report.estimate_lines(summary)
        display.conclude_with(lines, report.hints(summary, self._logs.excitation), last)
