"""The end of a search: its best trial against the start, on seeds that neither has seen."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from exarl_lite import storage
from exarl_lite.console import program
from exarl_lite.errors import RunError
from exarl_lite.paths import as_typed
from exarl_lite.tools.tune.search import SearchPlan, shown
from exarl_lite.tools.tune.space import values_of
from exarl_lite.tools.tune.study import Study
from exarl_lite.tools.tune.trials import SignalledError, Trainer, spent_by


def _best(study: Study) -> dict[str, Any] | None:
    complete = [trial for trial in study.trials() if trial["state"] == "complete"]
    return max(complete, key=lambda x: (-x["crashed"], x["score"]), default=None)


def fresh_runs(plan: SearchPlan, study: Study) -> Iterator[tuple[str, dict[str, Any], int]]:
    """The best trial was picked for its luck too, so it is scored anew, beside the start."""
    if (best := _best(study)) is not None:
        for seed in plan.seeds(plan.search.seeds, plan.search.fresh_seeds):
            yield "BEST", plan.search.settings_with(values_of(best["parameters"])), seed
            yield "START", plan.start, seed


def fresh_score(
    plan: SearchPlan,
    trainer: Trainer,
    name: str,
    values: dict[str, Any],
    seed: int,
    retry: bool = False,
) -> tuple[float | None, float]:
    """With the share of its episodes that crashed. None if the run fails.

    The result is kept, for rank 0 and for after a stop."""
    digest = hashlib.sha256(json.dumps([values, seed], sort_keys=True).encode()).hexdigest()
    path = plan.folder / "runs" / name / f"score-{digest[:12]}.json"
    if retry and path.exists() and storage.read_json(path)["score"] is None:
        path.unlink()
    if not path.exists():
        try:
            score = trainer.score(values, seed, name)
            assert score is not None
            result: dict[str, Any] = {"score": score.mean, "crashed": score.crashed}
        except (Exception, SystemExit) as error:
            if trainer.interrupted():
                raise SignalledError from None
            result = {"score": None, "error": f"{type(error).__name__}: {error}"}
        storage.write_json(path, {"seed": seed, **result})
    result = storage.read_json(path)
    return result["score"], result.get("crashed", 0.0)


def conclude(plan: SearchPlan, study: Study, trainer: Trainer) -> None:
    trials = [{**trial, "parameters": values_of(trial["parameters"])} for trial in study.trials()]
    report: dict[str, Any] = {"trials": trials, "simulator_steps": (spent := spent_by(plan.folder))}
    if (best := _best(study)) is None:
        storage.write_json(plan.folder / "tune.json", report)
        plan.say(f"Spent {spent:,} simulator steps.")
        raise RunError(f"No trial finished. The first failed with {trials[0]['error']}")
    tuned, config = values_of(best["parameters"]), plan.folder / "best.json"
    storage.write_json(config, plan.search.settings_with(tuned))
    plan.say(f"Best: trial {best['number']}, {shown(tuned)}")
    fresh: dict[str, dict[str, Any]] = {}
    for side, label in (("BEST", "the best"), ("START", "the start")):
        runs = [run for run in fresh_runs(plan, study) if run[0] == side]
        scores, crashed = zip(*(fresh_score(plan, trainer, *run) for run in runs), strict=True)
        finished = [score for score in scores if score is not None]
        mean = fmean(finished) if finished else None
        fresh[side.lower()] = {"score": mean, "scores": scores, "seeds": [run[2] for run in runs]}
        fresh[side.lower()]["crashed"] = share = fmean(crashed)
        each = ", ".join("failed" if score is None else f"{score:.4g}" for score in scores)
        plan.say(
            f"On fresh seeds {label} scores {'nothing' if mean is None else f'{mean:.4g}'} ({each})"
            + f", and crashes in {share:.0%} of episodes" * bool(share)
        )
    fresh["best"] |= {"trial": best["number"], "parameters": tuned}
    report["simulator_steps"] = spent = spent_by(plan.folder)
    storage.write_json(plan.folder / "tune.json", fresh | report)
    keys = [(-x["crashed"], x["score"]) for x in fresh.values() if x["score"] is not None]
    if len(keys) == 2 and keys[0] <= keys[1]:
        plan.say("The search found nothing better than the start.")
    plan.say(f"Spent {spent:,} simulator steps.")
    plan.say(f"Wrote {as_typed(plan.folder / 'tune.json')}")
    plan.say(f"Use it:  {program()} --config {shlex.quote(str(as_typed(config)))}")
