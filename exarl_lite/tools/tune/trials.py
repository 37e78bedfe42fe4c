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
from exarl_lite.run import checkpoints, roles
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.workflows.mpi.world import World

_STAGES = 4  # the points in each run at which a trial may be pruned


class SignalledError(Exception):
    pass


class Trainer(NamedTuple):
    folder: Path
    world: World
    interrupted: Callable[[], bool]

    def score(
        self, values: Mapping[str, Any], seed: int, name: str, callbacks: Sequence[Callback] = ()
    ) -> float | None:
        """The run's `eval_return`, or None if a callback stopped it."""
        place = self.folder / "runs"
        (place / name).mkdir(parents=True, exist_ok=True)
        own = {"seed": seed, "output_dir": str(place), "experiment_id": name, "run_id": None}
        own |= {"quiet": True, "checkpoint_interval": 0}
        request = Request(None, {**values, **own})
        alone = self.world._replace(rank=0, size=1, comm=None)
        with (place / name / "notices.txt").open("a") as log, contextlib.redirect_stderr(log):
            summary = roles.run(lambda: request, callbacks, alone, self.interrupted)
        shutil.rmtree(Path(summary["run_dir"]) / checkpoints.FOLDER)  # replay would fill the disk
        gc.collect()  # the run's compiled functions hold each other
        if self.interrupted():
            raise SignalledError
        return None if summary["stop_reason"] == "callbacks" else summary["eval_return"]

    def try_out(
        self, trial: Any, values: Mapping[str, Any], seeds: Sequence[int]
    ) -> tuple[str, float]:
        """Returns "complete" or "pruned", and the mean score as far as it got."""
        scores: list[float] = []
        for seed in seeds:
            watch = _Watch(trial, scores, values.get("total_steps"))
            score = self.score(values, seed, f"TRIAL{trial.number:03d}", [watch])
            if score is None:
                return "pruned", fmean([*scores, watch.best])
            scores.append(score)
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
