"""Writes a run's logs as it goes, and keeps its display up to date."""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, pstdev

from exarl_lite.agents.averages import Averages
from exarl_lite.models.layout import Snapshot
from exarl_lite.run import folder
from exarl_lite.run.progress import Display
from exarl_lite.workflows.learner_loop import Candidate, Counters
from exarl_lite.workflows.messages import Episode

_STEPS_PER_METRICS_ROW = 1000
_METRICS = (
    *("loss", "gradient_norm", "policy_lag"),
    *("q_value", "epsilon"),
    *("entropy", "value_loss", "behaviour_log_ratio", "clip_fraction"),
)


class _Table:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.file = path.open("w", newline="", encoding="utf-8")
        self.write = csv.writer(self.file, lineterminator="\n").writerow
        self.write(columns)


class Recorder:
    def __init__(
        self,
        run_dir: Path,
        take_metrics: Callable[[], dict[str, float]],
        save_policy: Callable[[Snapshot], None],
        display: Display,
    ) -> None:
        self._take_metrics, self._save_policy, self._display = take_metrics, save_policy, display
        self._episodes = _Table(
            run_dir / folder.EPISODES, ("env_steps", "actor", "return", "length", "seconds")
        )
        self._evaluations = _Table(
            run_dir / folder.EVALUATIONS,
            ("env_steps", "updates", "episodes", "return", "return_std", "seconds"),
        )
        self._metrics = _Table(
            run_dir / folder.METRICS, ("env_steps", "updates", "seconds", *_METRICS)
        )
        self._lag = Averages()
        self._last_metrics_at = 0

    def on_episode(self, actor: int, episode: Episode, counters: Counters) -> None:
        at = counters.env_steps + episode.block_steps
        seconds = round(counters.seconds, 3)
        self._episodes.write((at, actor, episode.episode_return, episode.length, seconds))
        self._display.add_episode(episode.episode_return)

    def on_block(self, policy_lag: int, counters: Counters) -> None:
        self._episodes.file.flush()
        self._lag.add({"policy_lag": policy_lag})
        if counters.env_steps - self._last_metrics_at >= _STEPS_PER_METRICS_ROW:
            self._write_metrics(counters)
        self._display.update(counters)

    def on_evaluation(self, candidate: Candidate, returns: tuple[float, ...]) -> None:
        pinned = candidate.env_steps, candidate.snapshot.version
        scores = len(returns), fmean(returns), pstdev(returns)
        self._evaluations.write((*pinned, *scores, round(candidate.seconds, 3)))
        self._evaluations.file.flush()
        self._display.add_evaluation(fmean(returns))

    def on_best(self, candidate: Candidate) -> None:
        self._save_policy(candidate.snapshot)

    def close(self, counters: Counters) -> None:
        self._display.update(counters, final=True)
        if counters.env_steps > self._last_metrics_at:
            self._write_metrics(counters)
        for table in (self._episodes, self._evaluations, self._metrics):
            table.file.close()

    def _write_metrics(self, counters: Counters) -> None:
        self._last_metrics_at = counters.env_steps
        means = self._take_metrics() | self._lag.take()
        cells = (f"{means[name]:.6g}" if name in means else "" for name in _METRICS)
        self._metrics.write(
            (counters.env_steps, counters.updates, round(counters.seconds, 3), *cells)
        )
        self._metrics.file.flush()
