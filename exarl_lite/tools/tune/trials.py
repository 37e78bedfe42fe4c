"""Trains one set of settings for `tune`, in this process alone."""

from __future__ import annotations

import contextlib
import gc
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from exarl_lite.config.resolve import Request
from exarl_lite.errors import RunError
from exarl_lite.run import checkpoints, roles
from exarl_lite.run.output import spent_file
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.workflows.mpi.world import World

_STAGES = 4  # the points in each run at which a trial may be pruned


class SignalledError(Exception):
    pass


class NoScoreError(RunError):
    pass


class Score(NamedTuple):
    mean: float
    crashed: float  # the share of its episodes


def spent_by(folder: Path) -> int:
    """The simulator steps of all the runs of a search."""
    return sum(spent_file.read(run_dir)[0] for run_dir in folder.glob("runs/*/RUN*"))


class Trainer(NamedTuple):
    folder: Path
    world: World
    interrupted: Callable[[], bool]
    step_budget: int | None  # of each run

    def score(
        self, values: Mapping[str, Any], seed: int, name: str, callbacks: Sequence[Callback] = ()
    ) -> Score | None:
        """None if a callback stopped the run."""
        place = self.folder / "runs"
        (place / name).mkdir(parents=True, exist_ok=True)
        own = {"seed": seed, "output_dir": str(place), "experiment_id": name, "run_id": None}
        own |= {"quiet": True, "checkpoint_interval": 0, "step_budget": self.step_budget}
        own["baseline"] = None  # which would cost steps, and score the same each time
        request = Request(None, {**values, **own})
        alone = self.world._replace(rank=0, size=1, comm=None, sharing=())
        with (place / name / "notices.txt").open("a") as log, contextlib.redirect_stderr(log):
            summary = roles.run(lambda: request, callbacks, alone, self.interrupted)
        shutil.rmtree(Path(summary["run_dir"]) / checkpoints.FOLDER)  # replay would fill the disk
        gc.collect()  # the run's compiled functions hold each other
        if self.interrupted():
            raise SignalledError
        if summary["stop_reason"] == "callbacks":
            return None
        if summary["eval_return"] is None:
            raise NoScoreError(
                "no whole episode fits in a run's share of step_budget. Raise it or eval_share, or "
                "give fewer --trials."
            )
        return Score(summary["eval_return"], summary["eval_crashes"] / summary["eval_episodes"])

    def try_out(
        self, trial: Any, values: Mapping[str, Any], seeds: Sequence[int]
    ) -> tuple[str, float]:
        """Returns "complete" or "pruned", and the mean score as far as it got."""
        scores: list[float] = []
        crashed: list[float] = []
        steps = min(filter(None, (values.get("total_steps"), self.step_budget)), default=None)
        for seed in seeds:
            watch = _Watch(trial, scores, steps)
            score = self.score(values, seed, f"TRIAL{trial.number:03d}", [watch])
            if score is None:
                return "pruned", fmean([*scores, watch.best])
            scores.append(score.mean)
            crashed.append(score.crashed)
            trial.set_user_attr("crashed", fmean(crashed))
            trial.report(fmean(scores), _STAGES * len(scores))
            if len(scores) < len(seeds) and trial.should_prune():
                return "pruned", fmean(scores)
        return "complete", fmean(scores)


class _Watch:
    """Reports a run's best evaluation so far, at each quarter of its steps."""

    def __init__(self, trial: Any, scores: Sequence[float], total_steps: int | None) -> None:
        self.best = -math.inf
        self._trial, self._scores, self._total_steps = trial, scores, total_steps or math.inf
        self._stage = 0

    def __call__(self, event: Event) -> None:
        if event.kind != "evaluation":
            return
        self.best = max(self.best, event.values["return"])
        stage = int(_STAGES * event.env_steps / self._total_steps)
        if self._stage < stage < _STAGES:
            self._stage = stage
            step = _STAGES * len(self._scores) + stage
            self._trial.report(fmean([*self._scores, self.best]), step)
            if step > 1 and self._trial.should_prune():  # a quarter of one run says too little
                event.stop()
