"""The end of a search: compares its best trial with the starting settings, on fresh seeds."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from exarl_lite import intervals, storage
from exarl_lite.console import program
from exarl_lite.errors import RunError
from exarl_lite.paths import for_display
from exarl_lite.tools.tune.scores import Score, mean_of, on_same_episodes
from exarl_lite.tools.tune.search import SearchPlan, format_values
from exarl_lite.tools.tune.study import Study, sort_key_of
from exarl_lite.tools.tune.trials import NoScoreError, Trainer, spent_by
from exarl_lite.workflows.watchdog import Signalled


class FreshRun(NamedTuple):
    name: str  # of its folder
    values: dict[str, Any]
    seed: int


class Outcome(NamedTuple):
    score: Score | None
    failed: bool = False  # False if it has no score only because no episode fitted its budget


class Verdict(NamedTuple):
    scores: list[list[Score | None]]  # of the best and of the start, by seed
    best_wins: bool
    remark: str


def _best(study: Study) -> dict[str, Any] | None:
    complete = [trial for trial in study.trials() if trial["state"] == "complete"]
    return max(complete, key=sort_key_of, default=None)


def _sides(plan: SearchPlan, tuned: dict[str, Any], trainer: Trainer) -> list[list[FreshRun]]:
    """The runs of the best and of the start. If they have the same settings, they share them."""
    search, budget = plan.search, trainer.step_budget
    seeds = plan.seeds(search.seeds, search.fresh_seeds)
    start = [FreshRun("START", plan.start, seed) for seed in seeds]
    if search.identity(tuned, budget) == search.identity({}, budget):
        return [start, start]
    return [[FreshRun("BEST", search.settings_with(tuned), seed) for seed in seeds], start]


def fresh_runs(plan: SearchPlan, study: Study, trainer: Trainer) -> Iterator[FreshRun]:
    """The best trial was partly picked for its luck, so it is scored again beside the start."""
    if (best := _best(study)) is not None:
        for one, other in zip(*_sides(plan, best["parameters"], trainer), strict=True):
            yield from [one] if one is other else [one, other]


def fresh_outcome(trainer: Trainer, run: FreshRun, *, retry: bool = False) -> Outcome:
    """Trains the run unless its result is on disk, as from another rank or before a stop."""
    name, values, seed = run
    digest = hashlib.sha256(json.dumps([values, seed], sort_keys=True).encode()).hexdigest()
    path = trainer.folder / "runs" / name / f"score-{digest[:12]}.json"
    if retry and path.exists() and storage.read_json(path)["score"] is None:
        path.unlink()
    if not path.exists():
        try:
            score = trainer.score(values, seed, name)
            assert score is not None
            result = {"score": score.mean, "crashed": score.crashed, "episodes": score.episodes}
            result["beyond_limits"] = score.beyond_limits
        except (Exception, SystemExit) as error:
            if trainer.interrupted():
                raise Signalled from None
            result = {"score": None, "error": f"{type(error).__name__}: {error}"}
        storage.write_json(path, {"seed": seed, **result})
    kept = storage.read_json(path)
    if kept["score"] is None:
        return Outcome(None, failed=not kept["error"].startswith(NoScoreError.__name__))
    return Outcome(
        Score(kept["score"], kept["crashed"], kept["episodes"], kept.get("beyond_limits", 0))
    )


def judge(best: Sequence[Outcome], start: Sequence[Outcome]) -> Verdict:
    """Fewer failed runs win, and then the better `sort_key`. A tie goes to the start."""
    sides = [[x.score for x in side] for side in (best, start)]
    pairs = []
    for seed, (one, other) in enumerate(zip(*sides, strict=True)):
        if one is not None and other is not None:
            (one,), (other,) = on_same_episodes([[one], [other]])
            sides[0][seed], sides[1][seed] = one, other
            pairs.append((one, other))
    nothing = "The search found nothing better than the start"
    if more := sum(x.failed for x in best) - sum(x.failed for x in start):
        remark = f"{nothing}, whose runs fail less often." if more > 0 else ""
        return Verdict(sides, more < 0, remark)
    if not pairs:
        remark = "No fresh seed gave both a score, so nothing is known to be better than the start."
        return Verdict(sides, False, remark)
    ours, theirs = zip(*pairs, strict=True)
    if mean_of(ours).sort_key <= mean_of(theirs).sort_key:
        return Verdict(sides, False, f"{nothing}.")
    gain = intervals.paired_difference([x.mean for x in ours], [x.mean for x in theirs])
    remark = f"The paired difference is {gain}"
    if mean_of(ours).crashed < mean_of(theirs).crashed:
        remark += ", and the best crashes less often"
    elif mean_of(ours).beyond_limits < mean_of(theirs).beyond_limits:
        remark += ", and the best breaks the limits less often"
    elif gain.mean <= gain.margin:
        remark += ", so the lead may be chance. More --fresh_seeds would tell"
    return Verdict(sides, True, f"{remark}.")


def conclude(plan: SearchPlan, study: Study, trainer: Trainer) -> None:
    if (best := _best(study)) is None:
        _write_report(plan, study, {})
        raise RunError(f"No trial finished. The first failed with {study.trials()[0]['error']}")
    tuned, config = best["parameters"], plan.folder / "best.json"
    plan.show(f"Best: trial {best['number']}, {format_values(tuned)}")
    plan.show(f"It scores {best['score']:.4g} on the episodes that every finished trial played.")
    runs = _sides(plan, tuned, trainer)
    verdict = judge(*([fresh_outcome(trainer, run) for run in side] for side in runs))
    own, other = verdict.scores
    seeds = {"seeds": [run.seed for run in runs[0]]}
    fresh: dict[str, Any] = {
        "best": _report_side(plan, "the best", own, other) | seeds,
        "start": _report_side(plan, "the start", other, own) | seeds,
        "chosen": "best" if verdict.best_wins else "start",
    }
    fresh["best"] |= {"trial": best["number"], "parameters": tuned}
    storage.write_json(config, runs[0][0].values if verdict.best_wins else plan.start)
    if verdict.remark:
        plan.show(verdict.remark + " best.json holds the start." * (not verdict.best_wins))
    _write_report(plan, study, fresh)
    plan.show(f"Wrote {for_display(plan.folder / 'tune.json')}")
    label = "Use it:" if verdict.best_wins else "Keep the start:"
    plan.show(f"{label}  {program()} --config {shlex.quote(str(for_display(config)))}")


def _write_report(plan: SearchPlan, study: Study, fresh: dict[str, Any]) -> None:
    spent = spent_by(plan.folder)
    report = fresh | {"trials": study.trials(), "simulator_steps": spent}
    storage.write_json(plan.folder / "tune.json", report)
    plan.show(f"Spent {spent:,} simulator steps.")


def _report_side(
    plan: SearchPlan, label: str, own: Sequence[Score | None], other: Sequence[Score | None]
) -> dict[str, Any]:
    """Prints one side's score: its mean over the seeds that both sides have, if there are any."""
    shared = [x for x, y in zip(own, other, strict=True) if x and y] or [x for x in own if x]
    score = mean_of(shared) if shared else None
    crashed = score.crashed if score else 0.0
    each = ", ".join(f"{x.mean:.4g}" if x else "failed" for x in own)
    plan.show(
        f"On fresh seeds {label} scores {f'{score.mean:.4g}' if score else 'nothing'} ({each})"
        + f", and crashes in {crashed:.0%} of episodes" * bool(crashed)
        + ", but does not keep the limits" * bool(score and score.beyond_limits)
    )
    scores = [x.mean if x else None for x in own]
    return {"score": score.mean if score else None, "scores": scores, "crashed": crashed}
