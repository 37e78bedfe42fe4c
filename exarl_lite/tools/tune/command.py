"""The `tune` command. Every rank runs trials of its own, and they share one study on disk."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from exarl_lite.agents.configure import configure
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE
from exarl_lite.config.sections import OutputSettings
from exarl_lite.errors import UsageError, describe_failure
from exarl_lite.paths import for_display
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.tools.tune.search import Search, SearchPlan, format_values, plan_search
from exarl_lite.tools.tune.space import values_of
from exarl_lite.tools.tune.study import Study, repair_journal
from exarl_lite.tools.tune.trials import HORIZON_FILE, NoScoreError, Trainer, spent_by
from exarl_lite.tools.tune.validation import conclude, fresh_outcome, fresh_runs
from exarl_lite.workflows.mpi.world import World
from exarl_lite.workflows.watchdog import Signalled

_FEWEST_STEPS = 100  # of a run


def tune(request: Callable[[], Search], world: World, interrupted: Callable[[], bool]) -> None:
    with contextlib.ExitStack() as resources:
        with _together(world):
            plan = plan_search(request(), is_leader=world.rank == 0)
            each = _open_study(plan, resources) if world.rank == 0 else None
        trainer = Trainer(plan.folder, world, interrupted, world.from_rank_0(each))
        with _together(world):
            study = Study(plan.folder, plan.space, plan.seed)
            _run_trials(plan, study, trainer)
        if not world.on_any_rank(interrupted()):
            with _together(world), contextlib.suppress(Signalled):
                for run in list(fresh_runs(plan, study, trainer))[world.rank :: world.size]:
                    fresh_outcome(trainer, run, retry=True)
        if world.on_any_rank(interrupted()):
            done = len(study.trials())
            if world.rank == 0:
                plan.show(
                    f"Stopped by a signal after {done} trials and {spent_by(plan.folder):,} "
                    "simulator steps. The same command goes on."
                )
        elif world.rank == 0:
            conclude(plan, study, trainer)


@contextlib.contextmanager
def _together(world: World) -> Iterator[None]:
    """All ranks leave `with` together, and an error on one ends them all."""
    usage_error = None
    try:
        yield
    except UsageError as error:
        usage_error = error
    except BaseException as error:
        if world.size == 1:
            raise
        print(describe_failure(error, world.rank), file=sys.stderr)
        world.abort(1)
    leader_failed = world.on_any_rank(usage_error is not None and world.rank == 0)
    if world.on_any_rank(usage_error is not None):
        if usage_error is not None and not leader_failed:
            print(f"Error on rank {world.rank}: {usage_error}", file=sys.stderr)
        raise usage_error or UsageError("tune could not start on every rank.")


def _open_study(plan: SearchPlan, resources: contextlib.ExitStack) -> int | None:
    """Returns the `step_budget` of each run."""
    search, folder = plan.search, plan.folder
    if (folder / RUN_FILE).exists():
        raise UsageError(f"{folder} is a run's folder. Give another --run_id.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    resources.enter_context(RunFolder(folder))
    repair_journal(folder)
    study = Study(folder, plan.space, plan.seed)
    common = {
        key: value for key, value in plan.start.items() if key not in OutputSettings.model_fields
    }
    common |= {
        "seed": plan.seed,
        "--seeds": search.seeds,
        "space": repr(sorted(plan.space.items())),
    }
    study.prepare(common, for_display(folder))
    _refuse_another_env(plan, study)
    done = len(study.trials())
    plan.show(
        f"Tuning {', '.join(plan.space)} in {for_display(folder)}: {search.trials} trials of "
        f"{search.seeds} seeds" + (f", of which {done} are done" if done else "")
    )
    scored = len(list(folder.glob("runs/*/score-*.json"))) if done >= search.trials else 0
    runs = max(1, search.runs - done * search.seeds - scored)
    if plan.step_budget is None:
        plan.show(f"{_cost(plan, runs)} --step_budget caps it.")
        return None
    # Only the steps that earlier runs have left can be shared.
    usual = study.steps_of_a_run(plan.step_budget // search.runs)
    each = max(0, min(usual, (plan.step_budget - spent_by(folder)) // runs))
    if each < _FEWEST_STEPS and done < search.trials:
        raise UsageError(
            f"step_budget is for the whole search, and leaves {each:,} steps for each of its "
            f"{runs} runs. Raise it, or give fewer --trials, --seeds or --fresh_seeds."
        )
    plan.show(f"This will take at most {each * runs:,} simulator steps: {runs} runs of {each:,}.")
    return each


def _refuse_another_env(plan: SearchPlan, study: Study) -> None:
    """New scores could not be compared with those that the study holds."""
    scored = [trial["number"] for trial in study.trials() if trial["score"] is not None]
    if not scored:
        (plan.folder / HORIZON_FILE).unlink(missing_ok=True)
    for number in scored:
        for run_dir in plan.folder.glob(f"runs/TRIAL{number:03d}/RUN*"):
            for path in origin.changed_files(run_dir):
                raise UsageError(
                    f"The env's file {for_display(path)} has changed since trial {number} of "
                    f"{for_display(plan.folder)} was scored. To go on with that study, put the "
                    "file back. For a new study, give another --run_id."
                )


def _cost(plan: SearchPlan, runs: int) -> str:
    s = configure(None, plan.start).settings
    if s.total_steps is None:
        return f"This will take up to {runs} runs, whose steps no total_steps limits."
    episodes = runs * s.eval_episodes * (s.total_steps // s.eval_interval + 2)
    return (
        f"This will take up to {runs * s.total_steps:,} simulator steps of training in {runs} "
        f"runs, and about {episodes:,} episodes of evaluation."
    )


def _run_trials(plan: SearchPlan, study: Study, trainer: Trainer) -> None:
    seeds = plan.seeds(0, plan.search.seeds)
    identity = functools.partial(plan.search.identity, step_budget=plan.step_budget)
    while not trainer.interrupted() and (trial := study.next_trial(plan.search.trials, identity)):
        values = values_of(trial.params)
        try:
            state, score = trainer.run_trial(study, trial, plan.search.settings_with(values), seeds)
        except (Exception, SystemExit, Signalled) as error:
            if trainer.interrupted():  # the signal may have killed its simulator too
                study.note_signal(trial)
                return
            study.finish(trial, "failed", None, outcome := f"{type(error).__name__}: {error}")
            if isinstance(error, NoScoreError) and all(x["score"] is None for x in study.trials()):
                return  # the others would spend their steps in the same way
            outcome = f"failed ({' '.join(outcome.split())[:200]})"
        else:
            study.finish(trial, state, score, None)
            outcome = f"{score:.4g}" + " (pruned)" * (state == "pruned")
            if crashed := trial.user_attrs.get("crashed"):
                outcome += f" ({crashed:.0%} crashed)"
        plan.show(f"trial {trial.number}: {outcome} with {format_values(values)}")
