"""Trains one set of settings for `tune`, in this process alone."""

from __future__ import annotations

import contextlib
import gc
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import storage
from exarl_lite.config.resolve import Request
from exarl_lite.config.sections import LIMIT_SHARE
from exarl_lite.envs.control.measures import VIOLATIONS
from exarl_lite.errors import RunError
from exarl_lite.run import checkpoints, roles
from exarl_lite.run.output import spent_file
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.tools.tune.scores import Score, beside_each_other, mean_of, score_of
from exarl_lite.tools.tune.study import Stage, Study
from exarl_lite.workflows.coordination.candidates import beyond_limits
from exarl_lite.workflows.mpi.world import World
from exarl_lite.workflows.watchdog import Signalled

_STAGES = 4  # the points in each run at which a trial may be pruned
HORIZON_FILE = "horizon.json"


class NoScoreError(RunError):
    pass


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
        """Trains one run. Returns None if a callback stopped it."""
        place = self.folder / "runs"
        (place / name).mkdir(parents=True, exist_ok=True)
        own = {"seed": seed, "output_dir": str(place), "experiment_id": name, "run_id": None}
        own |= {"quiet": True, "checkpoint_interval": 0, "step_budget": self.step_budget}
        own["baseline"] = None  # it would cost steps, and score the same each time
        if horizon := self._horizon():
            own["eval_max_steps"] = horizon
        request = Request(None, {**values, **own})
        alone = self.world._replace(rank=0, size=1, comm=None, sharing=())
        with (place / name / "notices.txt").open("a") as log, contextlib.redirect_stderr(log):
            summary = roles.run(lambda: request, callbacks, alone, self.interrupted)
        shutil.rmtree(Path(summary["run_dir"]) / checkpoints.FOLDER)  # replay would fill the disk
        gc.collect()  # the run's compiled functions hold each other
        if self.interrupted():
            raise Signalled
        if summary["stop_reason"] == "callbacks":
            return None
        if summary["eval_return"] is None:
            raise NoScoreError(
                "no whole episode fits in a run's share of step_budget. Raise it or eval_share, or "
                "give fewer --trials."
            )
        self._keep_to_one_horizon(summary["eval_horizon"] or horizon)
        episodes = [(x["return"], x["crashed"], x["terminated"]) for x in summary["eval_each"]]
        return score_of(episodes, beyond_limits(summary["eval_violations"], summary["limit_share"]))

    def _horizon(self) -> int | None:
        """If no episode ends, the first run decides on how many steps all runs are scored."""
        path = self.folder / HORIZON_FILE
        return storage.read_json(path)["steps"] if path.exists() else None

    def _keep_to_one_horizon(self, steps: int | None) -> None:
        if not (path := self.folder / HORIZON_FILE).exists():
            storage.write_json(path, {"steps": steps})
        if steps != (usual := self._horizon()):
            one, other = (f"{x:,} steps" if x else "the whole" for x in (steps, usual))
            raise RunError(
                f"it was scored on {one} of each episode, and the search's first run on {other}. "
                "Give eval_max_steps, so that they can be compared."
            )

    def run_trial(
        self, study: Study, trial: Any, values: Mapping[str, Any], seeds: Sequence[int]
    ) -> tuple[str, float]:
        """Returns "complete" or "pruned", and the mean score as far as it got."""
        runs: list[Score] = []
        steps = min(filter(None, (values.get("total_steps"), self.step_budget)), default=None)
        if values.get("target_return") is not None and self.step_budget is None:
            steps = None  # evaluations add fresh episodes, so only whole runs can be compared
        for seed in seeds:
            watch = _PruningCallback(study, trial, runs, steps, values.get("limit_share"))
            score = self.score(values, seed, f"TRIAL{trial.number:03d}", [watch])
            if score is None:
                return "pruned", mean_of([*runs, watch.best]).mean
            runs.append(score)
            study.report(trial, _STAGES * len(runs), runs)
            if len(runs) < len(seeds) and study.is_behind(runs):
                return "pruned", mean_of(runs).mean
        return "complete", mean_of(runs).mean


class _PruningCallback:
    """Reports a run's best evaluation so far, at each quarter of its steps."""

    def __init__(
        self,
        study: Study,
        trial: Any,
        runs: Sequence[Score],
        total_steps: int | None,
        limit_share: Any,
    ) -> None:
        self.best = Score(-math.inf, 1.0)
        self._study, self._trial, self._runs = study, trial, runs
        self._total_steps = total_steps or math.inf
        self._quarter = self._episodes = 0
        self._limit_share = LIMIT_SHARE if limit_share is None else float(limit_share)

    def __call__(self, event: Event) -> None:
        if event.kind != "evaluation":
            return
        broken = {x: y for x, y in event.values.items() if x.startswith(VIOLATIONS)}
        beyond = beyond_limits(broken, self._limit_share)
        score = Score(event.values["return"], event.values["crashed"], (), beyond)
        score = score._replace(terminated=event.values["terminated"])
        new, best = beside_each_other(score, self.best)
        if event.values["episodes"] != self._episodes or new.sort_key > best.sort_key:
            self.best, self._episodes = score, int(event.values["episodes"])
        quarter = int(_STAGES * event.env_steps / self._total_steps)
        if self._quarter < quarter < _STAGES:
            self._quarter = quarter
            stage = Stage(_STAGES * len(self._runs) + quarter, self._episodes, self.best)
            self._study.report_stage(self._trial, self._runs, stage)
            # A quarter of one run says too little.
            if stage.step > 1 and self._study.is_behind(self._runs, stage):
                event.stop()
